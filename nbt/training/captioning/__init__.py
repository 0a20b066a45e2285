"""The captioning tasks, and fitting the postprocessors of a captioning model."""
