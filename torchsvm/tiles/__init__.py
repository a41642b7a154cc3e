"""Kernel values without autograd, a cache-sized tile at a time."""
