"""Readers that convert each annotation format to a list of ImageAnnotation."""
