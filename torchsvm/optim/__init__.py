"""Minibatch steps on the hinge objective, with nothing to tune."""
