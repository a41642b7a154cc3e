"""Stand-ins for the modules that pickles of release 0.2.0 name. See `estimators/old_pickles.py`."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

KEPT = {"SVC": "estimators.svc", "SearchResult": "estimators.tuning"}
OLD_MODULES = (
    *("estimator", "tuning", "classifier", "nn.tiles", "nn.scorer"),
    *("optim", "optim.primal", "optim.objective", "optim.whitening"),
)


class Remnant:
    """Takes the attributes of an object whose class has gone."""


class OldModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name in KEPT:
            return getattr(import_module(f"torchsvm.{KEPT[name]}"), name)
        if name in ("Classifier", "PrimalSolver", "Objective", "Whitening") or "Tiles" in name:
            return Remnant
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")


def register_old_modules() -> None:
    for name in OLD_MODULES:
        sys.modules[f"torchsvm.{name}"] = OldModule(f"torchsvm.{name}")
