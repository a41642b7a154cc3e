"""Importing large libraries quickly."""

import gc
from importlib import import_module
from types import ModuleType


def import_extra(name: str, extra: str, user: str) -> ModuleType:
    """A library that `user` needs, and that comes with one of the package's extras."""
    try:
        return import_quickly(name)
    except (ImportError, RuntimeError) as error:  # a torchvision for another torch raises that
        raise ImportError(
            f"{user} needs {name}, which cannot be imported ({error}). In the torchsvm folder: "
            f'pip install ".[{extra}]"'
        ) from error


def import_quickly(name: str) -> ModuleType:
    """With the garbage collector paused: it would spend a third of the time finding nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return import_module(name)
    finally:
        if was_enabled:
            gc.enable()
