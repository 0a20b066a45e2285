"""From an image to its detections and its grid of appearance features."""
