"""Annotated photos: reading them, storing their features, and making batches of them."""
