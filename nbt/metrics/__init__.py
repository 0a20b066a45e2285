"""Metrics for captions and their boxes. `registry` lists the scorers that make up a report."""
