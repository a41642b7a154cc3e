"""Columns of text and of image paths, whose cells are kept as strings until they are needed."""
