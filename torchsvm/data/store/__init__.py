"""Parsed rows on disk, read through memory maps."""
