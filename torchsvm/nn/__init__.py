"""Kernels, feature maps, heads and losses as modules."""
