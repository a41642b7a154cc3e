"""Training in Lightning: the module, its data and its callbacks."""
