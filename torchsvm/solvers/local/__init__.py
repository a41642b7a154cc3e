"""Local SVMs over overlapping cells, whose capacity grows with the data."""
