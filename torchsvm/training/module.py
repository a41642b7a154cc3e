"""The LightningModule that every fit runs through."""

import inspect
import json
import os
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from torchsvm.data import Batch, Dataset
from torchsvm.data.collect import collect, split_batch
from torchsvm.devices import solver_device
from torchsvm.linalg import full_precision
from torchsvm.model.fitted import Model
from torchsvm.model.model_file import save_model
from torchsvm.model.packing import pack, prefixed, unpack
from torchsvm.settings import Settings
from torchsvm.solvers import Solver, State, make_solver
from torchsvm.solvers.pilot import piloted
from torchsvm.solvers.plan import Feed, for_loader, make_plan
from torchsvm.strata import strata_of
from torchsvm.tasks import OneClass, Task, task_of
from torchsvm.tasks.unseen import Unseen
from torchsvm.training import resuming
from torchsvm.training.calibrating import (
    BRIEF,
    THOROUGH,
    held_out_scores,
    own_scores,
    sample_scores,
    trial_scores,
)
from torchsvm.training.datamodule import SVMDataModule
from torchsvm.training.progress import log_mean, log_progress
from torchsvm.training.ranks import ranks_of
from torchsvm.training.resuming import SolverOptimizer

MODEL = "model."  # before the names of the model's tensors in a state dict


class SVMModule(LightningModule):
    """Fits an SVM by minibatch steps, and stops when it has converged.

    Give `Trainer.fit` an `SVMDataModule`, or a DataLoader of ``(x, y)`` batches. A loader is read
    once to set up a fixed-size model, and its own batches are then stepped on.

    Args:
        settings: Any fields of `torchsvm.settings.Settings`, which `SVC` takes too. A checkpoint
            supplies those that are not given.

    Attributes:
        start: A solver's `warm_start`, or its `memory` if `feed` is one pass.
        choices: The plan's choices, if an earlier fit has made them.
        is_trial: Only its predictions matter, so it does not warn.
        calibrates: Whether `model` gets probabilities, if its task has any.
        unseen: The scores that calibrated `model`.
    """

    solver: Solver
    unseen: Unseen | None = None

    def __init__(self, **settings: Any) -> None:
        super().__init__()
        self.settings, self.given = Settings(**settings), set(settings)
        # A frame that Lightning finds itself keeps all callers' variables in a reference cycle.
        self.save_hyperparameters(self.settings.arguments(), frame=inspect.currentframe())
        self.automatic_optimization = False
        # The model's shape depends on the data. This carries its device and dtype until then.
        self.anchor = nn.Parameter(torch.zeros(1))
        self.feed: Feed = "solver"
        self.start: State | None = None
        self.choices: dict[str, Any] | None = None
        self.is_trial, self.calibrates = False, True
        self._model: Model | None = None  # as of the present step
        self._tried: tuple[int, Model] | None = None  # the step and the model of the last trials
        self._resumed: resuming.Origin | None = None
        self._rows_id = 0  # of the dataset or loader that the solver was built on

    @property
    def model(self) -> Model:
        """The model as it stands, with probabilities. Its ``svm`` is the `nn.Module`."""
        model = self._snapshot()
        if model.calibration is None and hasattr(self, "solver"):
            self.calibrate(is_final=self.solver.should_stop)
        return model

    @property
    def progress(self) -> dict[str, float]:
        return self.solver.progress

    def forward(self, x: Tensor) -> Tensor:
        """Class scores, label scores, predicted numbers or one-class decision values."""
        svm = self._snapshot().to(self.device).svm
        scores = svm(x.to(svm.coef.device))
        return scores if scores.device == x.device else scores.to(x)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the model for `torchsvm.load`, in place of any model in that folder."""
        save_model(self.model, folder)

    def calibrate(self, is_final: bool = True) -> None:
        """Fit the present model's probabilities."""
        model, solver = self._snapshot(), self.solver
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

    def setup(self, stage: str) -> None:
        self._show_model_to_data(stage != "fit")

    def configure_optimizers(self) -> SolverOptimizer:
        """Plans the fit and builds its solver, now that the data and the device are known."""
        trainer, source = self.trainer, self._data_module()
        if trainer.precision not in ("32-true", "64-true"):
            raise ValueError(f"the solver needs precision 32 or 64, not {trainer.precision}")
        if source is None:
            trainer.fit_loop.setup_data()
        rows = trainer.train_dataloader if source is None else source.sets["train"]
        resumed = self._resumed if trainer.ckpt_path else None
        # A Trainer that is called again goes on from its step, so on the same rows the solver does.
        goes_on = trainer.global_step and not resumed and id(rows) == self._rows_id
        if not goes_on:
            with full_precision(self.device):
                self._set_up(source, resumed)
        self._rows_id = id(rows)
        if source is not None:
            source.solver_batches = SolverBatches(self.solver)
        return SolverOptimizer(self.anchor, self.solver, self.data)

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        return super().transfer_batch_to_device(batch, solver_device(device), dataloader_idx)

    def training_step(self, batch: Any, batch_index: int) -> None:
        solver, before = self.solver, self.solver.steps
        step = partial(solver.step, _encoded(batch, solver.task))
        with full_precision(self.device):
            self.optimizers().step(closure=step)  # type: ignore[union-attr]
        if solver.steps != before:
            self._model = None
        self.trainer.should_stop |= solver.should_stop
        log_progress(self, self.global_step)

    def validation_step(self, batch: Any, batch_index: int, dataloader_idx: int = 0) -> None:
        self._evaluate("val", batch)

    def test_step(self, batch: Any, batch_index: int, dataloader_idx: int = 0) -> None:
        self._evaluate("test", batch)

    def predict_step(self, batch: Any, batch_index: int, dataloader_idx: int = 0) -> list[Any]:
        """Predictions, for a batch of rows with or without their targets."""
        model, x = self._snapshot(), batch[0] if isinstance(batch, tuple | list) else batch
        return model.answers(x.flatten(1) if isinstance(x, Tensor) else x).tolist()

    def on_fit_end(self) -> None:
        from sklearn.exceptions import ConvergenceWarning

        solver, model, trainer = self.solver, self._snapshot(), self.trainer
        if self.is_trial:
            return
        if model.calibration is None or not solver.should_stop:
            self.calibrate()
        message = solver.caveat
        is_meant = any(
            stop.wait_count >= stop.patience for stop in trainer.early_stopping_callbacks
        )
        if not (solver.converged or is_meant or self.feed == "one pass"):
            easier = "lower C" if self.settings.nu is None else "raise nu"
            advice = f"raise max_iter or tol, {easier}, or scale the features"
            advice = advice if solver.should_stop else "one of the Trainer's limits ended it"
            message = f"training stopped after {solver.steps:,} steps, unconverged: {advice}"
        if message and trainer.is_global_zero:
            warnings.warn(message, ConvergenceWarning, stacklevel=1)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if "classifier" in checkpoint:  # where releases up to 0.2.0 kept the model
            checkpoint["state_dict"].update(_as_state(*checkpoint["classifier"]))
        if MODEL + "description" not in checkpoint["state_dict"]:
            return
        model = self._unpacked(prefixed(checkpoint["state_dict"], MODEL))
        self._resumed = resuming.origin_of(checkpoint, model)
        stored = self._resumed.settings
        given = {name: getattr(self.settings, name) for name in self.given}
        self.settings = replace(stored, **given)
        self.save_hyperparameters(self.settings.arguments())

    def _save_to_state_dict(self, state: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        if self._model is not None or hasattr(self, "solver"):
            state.update({prefix + k: v for k, v in _as_state(*pack(self.model)).items()})

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """The model takes its shape from the state, so any module of this class can load it."""
        if tensors := prefixed(state, prefix + MODEL):
            self._model = self._unpacked(tensors)
            self._show_model_to_data(self._trainer is not None and self.trainer.state.fn != "fit")
        others = {k: v for k, v in state.items() if not k.startswith(prefix + MODEL)}
        super()._load_from_state_dict(others, prefix, *rest)

    def _unpacked(self, state: dict[str, Tensor]) -> Model:
        kernel = self.settings.kernel if isinstance(self.settings.kernel, nn.Module) else None
        description = json.loads(state["description"].cpu().numpy().tobytes())
        return unpack(description, {name: value.clone() for name, value in state.items()}, kernel)

    def _set_up(self, source: SVMDataModule | None, resumed: resuming.Origin | None) -> None:
        """Plan the fit, and build its solver."""
        trainer, feed = self.trainer, self.feed if source else "loader"
        has_targets = self.settings.task != OneClass.name
        self.data: Dataset
        task: Task
        if source is not None:
            self.data, task, self.schema = source.sets["train"], source.task, source.schema
        else:
            find_task, self.schema = partial(task_of, name=self.settings.task), None
            self.data, task = collect(trainer.train_dataloader or [], find_task, has_targets)
        # Tuners set an option by editing hparams.
        recorded = self.settings.arguments().items()
        edited = {k: self.hparams[k] for k, v in recorded if self.hparams.get(k, v) != v}
        self.settings = replace(self.settings, **edited)
        if resumed:
            resuming.refuse_other_settings(self.settings, resumed.settings)
        choices = resumed.choices if resumed else self.choices
        plan = make_plan(self.settings, task, self.data, self.anchor.dtype, feed, choices)
        ranks, device = ranks_of(trainer), solver_device(self.device)
        plan = piloted(plan, self.settings, self.data, device, ranks)
        plan = replace(plan, is_calibrated=self.calibrates and task.is_calibrated)
        if source is None:
            first = next(iter(trainer.train_dataloader or []))
            plan = for_loader(plan, len(split_batch(first, has_targets)[1]))
        self.solver = make_solver(plan, self.data, device, ranks, self.start)
        self._model = self._tried = None

    def _snapshot(self) -> Model:
        """The model as it stands, perhaps without probabilities."""
        if self._model is not None:
            return self._model
        if not hasattr(self, "solver"):
            raise RuntimeError("this SVMModule has not been fitted")
        solver = self.solver
        with torch.inference_mode(False), full_precision(solver.like.device):
            svm, support, expansion = solver.machine()
        if not all(weights.sum().isfinite() for weights in svm.parameters(recurse=False)):
            raise ValueError(
                "training gave NaN or infinite weights: scale the features. With an indefinite "
                "kernel such as sigmoid, the squared hinge may have no minimum: use the hinge"
            )
        task = solver.task.aligned(partial(sample_scores, Model(solver.task, svm), self.data))
        svm.units = task.units
        self._model = Model(
            task, svm, None, self.schema, support, expansion, is_sparse=self.data.is_sparse
        )
        self._model.about = {
            "model": solver.outcome.describe(),
            "steps": solver.steps,
            "converged": solver.converged,
            "settings": self.settings.plain(),
        }
        if support is not None:
            strata = self.data.strata_of(support.numpy(force=True))
            sizes = np.bincount(strata, minlength=solver.task.strata)
            self._model.about["support_sizes"] = sizes.tolist()
        return self._model

    def _evaluate(self, split: str, batch: Any) -> None:
        model = self._snapshot()
        (x, targets, _), task, first = _encoded(batch, model.task), model.task, 0
        sums, y = torch.zeros(2, device=model.svm.coef.device), torch.as_tensor(targets)
        for scores in model.score_chunks(x):
            part = y[first : (first := first + len(scores))].to(scores.device)
            is_known = strata_of(part) >= 0  # an unknown class has no loss
            sums[0] += task.row_metric(task.decide(scores), part).sum()
            sums[1] += task.loss_and_slope(scores[is_known].T, part[is_known])[0].sum()
        counts = len(y), int((strata_of(y) >= 0).sum())
        for name, total, count in zip((task.logged, "loss"), sums, counts, strict=True):
            log_mean(self, f"{split}_{name}", total / max(count, 1), count)

    def _data_module(self) -> SVMDataModule | None:
        source = getattr(self._trainer, "datamodule", None)
        return source if isinstance(source, SVMDataModule) else None

    def _show_model_to_data(self, is_scored: bool) -> None:
        """Outside a fit, rows must be encoded as the model's own were."""
        if source := self._data_module():
            is_fitted = self._model is not None or hasattr(self, "solver")
            source.scored_model = self._snapshot() if is_scored and is_fitted else None


class SolverBatches:
    """A solver's batches as a loader. It has a length, so Lightning never draws one ahead."""

    def __init__(self, solver: Solver) -> None:
        self.solver = solver

    def __len__(self) -> int:
        return self.solver.epoch_steps

    def __iter__(self) -> Iterator[Any]:
        batches = self.solver.batches()
        while True:
            with full_precision(self.solver.like.device):
                batch = next(batches)
            yield batch

    def state_dict(self) -> dict[str, Any]:
        """Empty: the next batch follows from the solver's state, so resuming is exact."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """There is nothing to restore; see `state_dict`."""


def _encoded(batch: Any, task: Task) -> Any:
    """A batch of a user's loader as solvers take it. Their own batches already are."""
    if isinstance(batch, Batch) or (isinstance(batch, Tensor) and not batch.is_floating_point()):
        return batch
    x, targets, *weight = split_batch(batch, has_targets=task.name != OneClass.name)
    return Batch(x, task.encode(targets), *weight)


def _as_state(description: dict[str, Any], tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Only tensors, so that whatever stores a state dict can store it."""
    text = torch.frombuffer(bytearray(json.dumps(description).encode()), dtype=torch.uint8)
    return {MODEL + name: value for name, value in (tensors | {"description": text}).items()}
