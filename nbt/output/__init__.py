"""Caption output: text formats and annotated images."""
