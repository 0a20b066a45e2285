"""Evaluation of captioning systems on a benchmark, and its reports."""
