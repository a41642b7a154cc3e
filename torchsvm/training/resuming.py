"""A solver's state in Lightning's checkpoints, and whether a run may go on from one."""

import zlib
from collections.abc import Callable
from dataclasses import fields, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from torchsvm.data import Dataset
from torchsvm.model.fitted import Model
from torchsvm.model.packing import choices_behind
from torchsvm.nn.kernel_names import describe_kernel, kernel_in_words
from torchsvm.settings import Settings
from torchsvm.solvers import Solver

VERSION = 4  # 1 held the plan as a sentence, 2 knew only two solvers, and 3 only classes
# These leave the solution as it is. Class weights and the task are compared once they are settled.
MAY_CHANGE = ("max_iter", "probability", "memory_mb", "class_weight", "task")
CHECKED_TARGETS = 1 << 16  # evenly spaced; a new order changes nearly all of them


class CannotResumeError(ValueError):
    """The checkpoint is not one of this run."""


class Origin(NamedTuple):
    """What a checkpoint's run began with. `choices` are its plan's."""

    settings: Settings
    choices: dict[str, Any] | None


class SolverOptimizer(torch.optim.Optimizer):
    """A solver as a torch optimiser, so that Lightning counts its steps and checkpoints it."""

    def __init__(self, anchor: nn.Parameter, solver: Solver, data: Dataset) -> None:
        super().__init__([anchor], {})
        self.solver, self.shape = solver, [data.num_features, *data.stratum_sizes.tolist()]
        self.data = data

    @cached_property
    def targets(self) -> int:
        """A checksum that tells reordered rows. A user's loader may reorder them as it likes."""
        if self.solver.plan.feed == "loader":
            return 0
        rows = np.arange(0, len(self.data), 1 + len(self.data) // CHECKED_TARGETS)
        return zlib.crc32(np.ascontiguousarray(self.data.targets_of(rows)).data)

    def step(self, closure: Callable[[], Any]) -> Any:  # type: ignore[override]
        """The closure hands its batch to the solver, which needs no autograd."""
        return closure()

    def state_dict(self) -> dict[str, Any]:
        plan = self.solver.plan
        return {
            "version": VERSION,
            "data": self.shape,
            "targets": self.targets,
            "weights": plan.weights.tolist(),
            "plan": plan.choices(),
            "solver": self.solver.state_dict(),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        weights = self.solver.plan.weights.tolist()
        if state_dict["version"] == 1:
            if kernel_in_words(self.solver.plan.kernel) not in state_dict["fingerprint"][-1]:
                raise CannotResumeError("the checkpoint is of other data, which gave another gamma")
            state_dict = state_dict | {"data": state_dict["fingerprint"][:-1], "weights": weights}
        if (
            state_dict["data"] != self.shape
            or state_dict.get("targets", self.targets) != self.targets
        ):
            raise CannotResumeError("the checkpoint is of other data, or of rows in another order")
        if state_dict["weights"] != weights:
            raise CannotResumeError("the checkpoint has another class_weight")
        for name in (*self.solver.SAVED, *self.solver.COUNTERS):
            if not _is_alike(state_dict["solver"].get(name), getattr(self.solver, name)):
                raise CannotResumeError(f"the solver's {name} has the wrong shape or type")
        with torch.no_grad():
            self.solver.load_state_dict(state_dict["solver"])


def origin_of(checkpoint: dict[str, Any], model: Model) -> Origin:
    """`model` is the checkpoint's own."""
    stored = model.about["settings"]
    settings = Settings(**Settings.arguments_from_plain(stored))
    if "kernel" not in stored:  # it was given as a module
        settings = replace(settings, kernel=getattr(model.svm.basis, "kernel", "linear"))
    if not checkpoint.get("optimizer_states"):  # only the weights were saved
        return Origin(settings, None)
    state = checkpoint["optimizer_states"][0]
    if state["version"] > VERSION:
        raise CannotResumeError("the checkpoint is from a newer torchsvm; upgrade torchsvm")
    return Origin(settings, state["plan"] if state["version"] > 1 else choices_behind(model))


def refuse_other_settings(settings: Settings, stored: Settings) -> None:
    """A run goes on only as the model that it began as."""
    for name in (field.name for field in fields(Settings) if field.name not in MAY_CHANGE):
        now, then = (getattr(values, name) for values in (settings, stored))
        if isinstance(now, nn.Module) or isinstance(then, nn.Module):
            now, then = (k if isinstance(k, str) else _kernel_name(k) for k in (now, then))
        if now != then and now != "auto":
            raise CannotResumeError(f"the checkpoint has {name}={then!r}, not {now!r}")


def _kernel_name(kernel: nn.Module) -> str:
    return str(next(iter(describe_kernel(kernel).values())))


def _is_alike(saved: Any, fresh: Any) -> bool:
    """What is missing is left to the solver, which knows what older releases did not save."""
    if isinstance(fresh, torch.Tensor) and isinstance(saved, torch.Tensor):
        return saved.shape == fresh.shape
    return saved is None or (isinstance(saved, int | float) and not torch.is_tensor(fresh))
