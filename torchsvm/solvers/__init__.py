"""Minibatch steps on a task's objective, with nothing to tune."""
