"""The LightningModule through which a Trainer takes the steps of a fit."""

import inspect
import json
import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from torchsvm.data import Batch
from torchsvm.data.collect import collect, split_batch
from torchsvm.devices import solver_device
from torchsvm.linalg import full_precision
from torchsvm.model.fitted import Model
from torchsvm.model.model_file import save_model
from torchsvm.model.packing import pack, prefixed, unpack
from torchsvm.settings import Settings
from torchsvm.solvers import Solver
from torchsvm.strata import strata_of
from torchsvm.tasks import OneClass, Task, task_of
from torchsvm.training import resuming
from torchsvm.training.datamodule import SVMDataModule
from torchsvm.training.fitting import Fitting
from torchsvm.training.progress import log_mean, log_progress
from torchsvm.training.ranks import ranks_of
from torchsvm.training.resuming import SolverOptimizer

MODEL = "model."  # before the names of the model's tensors in a state dict
UNFITTED = "this SVMModule has not been fitted"


class SVMModule(LightningModule):
    """Fits an SVM by minibatch steps, and stops when it has converged.

    Give `Trainer.fit` an `SVMDataModule`, or a DataLoader of ``(x, y)`` batches. A loader is read
    once to set up a fixed-size model, and its own batches are then stepped on.

    Args:
        settings: Any fields of `torchsvm.settings.Settings`, which `SVC` takes too. A checkpoint
            supplies those that are not given.
    """

    def __init__(self, **settings: Any) -> None:
        super().__init__()
        self.settings, self.given = Settings(**settings), set(settings)
        # A frame that Lightning finds itself keeps all callers' variables in a reference cycle.
        self.save_hyperparameters(self.settings.arguments(), frame=inspect.currentframe())
        self.automatic_optimization = False
        # The model's shape depends on the data. This carries its device and dtype until then.
        self.anchor = nn.Parameter(torch.zeros(1))
        self._fitting: Fitting | None = None
        self._loaded: Model | None = None  # from a state dict, before any fit
        self._resumed: resuming.Origin | None = None
        self._rows_id = 0  # of the dataset or loader that the solver was built on

    @property
    def model(self) -> Model:
        """The model as it stands, with probabilities. Its ``svm`` is the `nn.Module`."""
        return self._snapshot() if self._fitting is None else self._fitting.model

    @property
    def fitting(self) -> Fitting:
        if self._fitting is None:
            raise AttributeError(UNFITTED)
        return self._fitting

    @property
    def solver(self) -> Solver:
        return self.fitting.solver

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
            self._fitting = self._new_fitting(source, resumed)
        self._rows_id = id(rows)
        if source is not None:
            source.solver_batches = SolverBatches(self.solver)
        return SolverOptimizer(self.anchor, self.solver, self.fitting.data)

    def training_step(self, batch: Any, batch_index: int) -> None:
        own = batch.batch if isinstance(batch, Drawn) else _encoded(batch, self.solver.task)
        step = partial(self.fitting.step, own)
        with full_precision(self.device):
            self.optimizers().step(closure=step)  # type: ignore[union-attr]
        self.trainer.should_stop |= self.solver.should_stop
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
        stops = self.trainer.early_stopping_callbacks
        self.fitting.finish(is_meant=any(stop.wait_count >= stop.patience for stop in stops))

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
        if self._is_fitted:
            state.update({prefix + k: v for k, v in _as_state(*pack(self.model)).items()})

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """The model takes its shape from the state, so any module of this class can load it."""
        if tensors := prefixed(state, prefix + MODEL):
            if self._fitting is None:
                self._loaded = self._unpacked(tensors)
            else:
                self._fitting.current = self._unpacked(tensors)
            self._show_model_to_data(self._trainer is not None and self.trainer.state.fn != "fit")
        others = {k: v for k, v in state.items() if not k.startswith(prefix + MODEL)}
        super()._load_from_state_dict(others, prefix, *rest)

    def _unpacked(self, state: dict[str, Tensor]) -> Model:
        kernel = self.settings.kernel if isinstance(self.settings.kernel, nn.Module) else None
        description = json.loads(state["description"].cpu().numpy().tobytes())
        return unpack(description, {name: value.clone() for name, value in state.items()}, kernel)

    def _new_fitting(
        self, source: SVMDataModule | None, resumed: resuming.Origin | None
    ) -> Fitting:
        how: dict[str, Any] = {"ranks": ranks_of(self.trainer), "dtype": self.anchor.dtype}
        if source is not None:
            data, task, how["schema"] = source.sets["train"], source.task, source.schema
        else:
            loader, name = self.trainer.train_dataloader or [], self.settings.task
            data, task = collect(loader, partial(task_of, name=name), name != OneClass.name)
            first = split_batch(next(iter(loader)), name != OneClass.name)
            how |= {"feed": "loader", "loader_rows": len(first[1])}
        # Tuners set an option by editing hparams.
        recorded = self.settings.arguments().items()
        edited = {k: self.hparams[k] for k, v in recorded if self.hparams.get(k, v) != v}
        self.settings = replace(self.settings, **edited)
        if resumed:
            resuming.refuse_other_settings(self.settings, resumed.settings)
            how["choices"] = resumed.choices
        return Fitting(self.settings, data, task, solver_device(self.device), **how)

    @property
    def _is_fitted(self) -> bool:
        return self._fitting is not None or self._loaded is not None

    def _snapshot(self) -> Model:
        """The model as it stands, perhaps without probabilities."""
        if self._fitting is not None:
            return self._fitting.snapshot()
        if self._loaded is None:
            raise RuntimeError(UNFITTED)
        return self._loaded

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
            source.scored_model = self._snapshot() if is_scored and self._is_fitted else None


class Drawn:
    """Hides a batch from Lightning, which would move it to where the solver may not be."""

    def __init__(self, batch: Any) -> None:
        self.batch = batch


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
            yield Drawn(batch)

    def state_dict(self) -> dict[str, Any]:
        """Empty: the next batch follows from the solver's state, so resuming is exact."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """There is nothing to restore; see `state_dict`."""


def _encoded(batch: Any, task: Task) -> Any:
    """A batch of a user's loader as solvers take it. A data module's already are."""
    if isinstance(batch, Batch):
        return batch
    x, targets, *weight = split_batch(batch, has_targets=task.name != OneClass.name)
    return Batch(x, task.encode(targets), *weight)


def _as_state(description: dict[str, Any], tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Only tensors, so that whatever stores a state dict can store it."""
    text = torch.frombuffer(bytearray(json.dumps(description).encode()), dtype=torch.uint8)
    return {MODEL + name: value for name, value in (tensors | {"description": text}).items()}
