"""One fit, from its plan to its probabilities. `fit` takes its steps, or else a Trainer does."""

import time
import warnings
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from torchsvm.data import Dataset, Schema
from torchsvm.devices import Device, as_current, solver_device
from torchsvm.linalg import full_precision
from torchsvm.model.fitted import Model
from torchsvm.settings import Settings
from torchsvm.solvers import Ranks, State, make_solver
from torchsvm.solvers.pilot import piloted
from torchsvm.solvers.plan import Feed, for_loader, make_plan
from torchsvm.tasks import Task
from torchsvm.tasks.unseen import Unseen
from torchsvm.training.calibrating import (
    BRIEF,
    THOROUGH,
    held_out_scores,
    own_scores,
    sample_scores,
    trial_scores,
)


class Fitting:
    """A solver on its rows, and the model as it stands.

    Args:
        schema: How the rows were encoded, if they came from files.
        dtype: With float32, the plan may still choose float64.
        start: A solver's `warm_start`, or its `memory` if `feed` is one pass.
        choices: The plan's choices, if an earlier fit has made them.
        calibrates: Whether `model` gets probabilities, if its task has any.
        loader_rows: In a batch, if `feed` is a loader.

    Attributes:
        current: The model as of the present step, once it has been asked for.
        unseen: The scores that calibrated `model`.
    """

    def __init__(
        self,
        settings: Settings,
        data: Dataset,
        task: Task,
        device: torch.device,
        *,
        schema: Schema | None = None,
        ranks: Ranks | None = None,
        dtype: torch.dtype = torch.float32,
        feed: Feed = "solver",
        start: State | None = None,
        choices: dict[str, Any] | None = None,
        calibrates: bool = True,
        loader_rows: int = 0,
    ) -> None:
        self.settings, self.data, self.schema, ranks = settings, data, schema, ranks or Ranks()
        with full_precision(device):
            plan = make_plan(settings, task, data, dtype, feed, choices)
            plan = piloted(plan, settings, data, device, ranks)
            plan = replace(plan, is_calibrated=calibrates and task.is_calibrated)
            plan = for_loader(plan, loader_rows) if feed == "loader" else plan
            self.solver = make_solver(plan, data, device, ranks, start)
        self.current: Model | None = None
        self.unseen: Unseen | None = None
        self._tried: tuple[int, Model] | None = None  # the step and the model of the last trials

    @property
    def model(self) -> Model:
        """The model as it stands, with probabilities."""
        model = self.snapshot()
        if model.calibration is None:
            self.calibrate(is_final=self.solver.should_stop)
        return model

    def step(self, batch: Any) -> None:
        """Call it inside `full_precision`."""
        before = self.solver.steps
        self.solver.step(batch)
        if self.solver.steps != before:
            self.current = None

    def snapshot(self) -> Model:
        """The model as it stands, perhaps without probabilities."""
        if self.current is not None:
            return self.current
        solver, data = self.solver, self.data
        with torch.inference_mode(False), full_precision(solver.like.device):
            svm, support, expansion = solver.machine()
        if not all(weights.sum().isfinite() for weights in svm.parameters(recurse=False)):
            raise ValueError(
                "training gave NaN or infinite weights: scale the features. With an indefinite "
                "kernel such as sigmoid, the squared hinge may have no minimum: use the hinge"
            )
        task = solver.task.aligned(partial(sample_scores, Model(solver.task, svm), data))
        svm.units = task.units
        model = Model(task, svm, None, self.schema, support, expansion, is_sparse=data.is_sparse)
        model.about = {
            "model": solver.outcome.describe(),
            "steps": solver.steps,
            "converged": solver.converged,
            "settings": self.settings.plain(),
        }
        if support is not None:
            strata = data.strata_of(support.numpy(force=True))
            model.about["support_sizes"] = np.bincount(strata, minlength=task.strata).tolist()
        self.current = model
        return model

    def calibrate(self, is_final: bool = True) -> None:
        """Fit the present model's probabilities."""
        model, solver = self.snapshot(), self.solver
        if not solver.plan.is_calibrated:
            return
        is_thorough = is_final and self.settings.probability
        with torch.inference_mode(False), full_precision(solver.like.device):
            unseen = held_out_scores(model, solver, self.data)
            # The solver's own scores are of rows whose group it has trained on.
            if unseen is None and not is_thorough and self.data.groups is None:
                unseen = own_scores(model, solver, self.data)
            if unseen is None:
                # Trials take time, so a run in progress repeats them when its steps have doubled.
                if not is_final and self._tried and solver.steps < 2 * self._tried[0]:
                    model.calibration = self._tried[1].calibration
                    return
                unseen = trial_scores(model, solver, self.data, THOROUGH if is_thorough else BRIEF)
                self._tried = solver.steps, model
            self.unseen = unseen
            model.calibration = model.task.calibrate(unseen, solver.plan.is_weighted)

    def finish(self, is_meant: bool = False) -> None:
        """Calibrate, and warn of a doubtful model. An early end that `is_meant` is none."""
        from sklearn.exceptions import ConvergenceWarning

        solver, message = self.solver, self.solver.caveat
        if self.snapshot().calibration is None or not solver.should_stop:
            self.calibrate()
        if not (solver.converged or is_meant or solver.plan.feed == "one pass"):
            advice = "raise max_iter or tol, lower C, or scale the features"
            if self.settings.nu is not None:
                advice = "raise nu, max_iter or tol. Overlapping classes allow no small nu"
            advice = advice if solver.should_stop else "one of the Trainer's limits ended it"
            message = f"training stopped after {solver.steps:,} steps, unconverged: {advice}"
        if message and not solver.ranks.rank:
            warnings.warn(message, ConvergenceWarning, stacklevel=1)


@torch.inference_mode(False)
def fit(
    settings: Settings,
    data: Dataset,
    task: Task,
    device: Device = None,
    *,
    progress: bool = False,
    is_trial: bool = False,
    **how: Any,
) -> Fitting:
    """Train to the end in this process. A Trainer takes the same steps, at a millisecond more each.

    Args:
        progress: Whether to show a bar on stderr.
        is_trial: Only its predictions matter: it does not warn, nor by default calibrate.
        how: Other arguments of `Fitting`.
    """
    with as_current(solver_device(device)) as device:
        how.setdefault("calibrates", not is_trial)
        fitting = Fitting(settings, data, task, device, **how)
        solver, shown = fitting.solver, time.monotonic()
        bar = tqdm(desc="Training", unit=" steps", delay=1, disable=not progress)
        with bar, full_precision(device):
            for batch in solver.batches():
                fitting.step(batch)
                if solver.should_stop:
                    break
                if progress and time.monotonic() - shown > 1:
                    bar.set_postfix(solver.progress, refresh=False)
                    shown = time.monotonic()
                bar.update()
        if not is_trial:
            fitting.finish()
    return fitting
