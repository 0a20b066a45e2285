"""Reading and writing files: text, tables, images, boxes and pretrained models."""
