"""The LightningModule that every fit runs through."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torchmetrics import MeanMetric

from torchsvm.data import Batch, Dataset, shuffled_batches
from torchsvm.data.collect import class_indices, collect, split_batch
from torchsvm.linalg import full_precision
from torchsvm.model.fitted import Classifier
from torchsvm.model.model_file import pack, unpack
from torchsvm.nn.calibration import Calibration
from torchsvm.settings import Settings
from torchsvm.solvers import building as solvers
from torchsvm.solvers.exact.solver import ExpansionSolver
from torchsvm.solvers.plan import Plan, make_plan
from torchsvm.solvers.sgd.solver import PrimalSolver
from torchsvm.solvers.transfer import resident_if_it_fits, to_device
from torchsvm.training.calibrating import BRIEF, THOROUGH, Unseen, calibrate_by_trials
from torchsvm.training.datamodule import SVMDataModule
from torchsvm.training.optimizer import SolverOptimizer

TRIAL_BYTES = 1 << 28
TRIAL_ROWS, TRIAL_ROWS_PER_FEATURE = 50_000, 32  # from here on, more rows hardly change the scores


class SVMModule(LightningModule):
    """Fits an SVM by minibatch steps, and stops when it has converged.

    Give `Trainer.fit` an `SVMDataModule`, or a DataLoader of ``(x, y)`` batches. A loader is read
    once to set up a fixed-size model, and its own batches are then stepped on.

    Args:
        settings: Any fields of `torchsvm.settings.Settings`, which `SVC` takes too.

    Attributes:
        start: A converged exact solver of the same rows and kernel and a smaller C, to go on from.
        is_partial: Take one pass over the rows, going on from `solver` if that is already set.
    """

    solver: ExpansionSolver | PrimalSolver

    def __init__(self, **settings: Any) -> None:
        super().__init__()
        self.settings = Settings(**settings)
        self.automatic_optimization = False
        # The model's shape depends on the data. This carries its device and dtype until then.
        self.anchor = nn.Parameter(torch.zeros(1))
        self.accuracy = MeanMetric().set_dtype(torch.float64)
        self.start: ExpansionSolver | None = None
        self.is_partial, self.has_own_batches = False, True
        self.calibrates = self.warns = True
        self._classifier: Classifier | None = None
        self._calibration: Calibration | None = None
        self._calibrated_at = 0

    @property
    def classifier(self) -> Classifier:
        """The model as it stands. Its ``svm`` is the `nn.Module`."""
        if self._classifier is None:
            if not hasattr(self, "solver"):
                raise RuntimeError("this SVMModule has not been fitted")
            with torch.inference_mode(False), full_precision(self.by_class.device):
                self._classifier = self._snapshot()
        return self._classifier

    @property
    def progress(self) -> dict[str, float]:
        return self.solver.progress

    def forward(self, x: Tensor) -> Tensor:
        """Class scores."""
        return self.classifier.svm.to(self.device)(x)

    def plan_for(self, data: Dataset, classes: Sequence[Any]) -> Plan:
        """The model that a fit on these rows would train. It refuses what cannot be trained."""
        streamed = self.is_partial or not self.has_own_batches
        plan = make_plan(self.settings, data, self.anchor.dtype, streamed)
        by_class = solvers.class_weights(self.settings, classes, data.class_counts)
        if np.count_nonzero(solvers.summed_weight(data, by_class)) < 2 - self.is_partial:
            raise ValueError("the weights are zero for all rows, or for all but one class")
        return plan

    def blank_calibration(self) -> Calibration:
        """Class weights move the labels on purpose, and the probabilities do not follow."""
        return Calibration(follows_scores=bool((self.by_class == self.by_class[0]).all()))

    def configure_optimizers(self) -> SolverOptimizer:
        source = getattr(self.trainer, "datamodule", None)
        self.has_own_batches = isinstance(source, SVMDataModule)
        if isinstance(source, SVMDataModule):
            self.data, self.classes, self.schema = (
                source.sets["train"],
                source.classes,
                source.schema,
            )
        else:
            self.trainer.fit_loop.setup_data()
            self.data, labels = collect(self.trainer.train_dataloader or [])
            self.classes, self.schema = labels.tolist(), None
        with full_precision(self.device):
            self._build_solver(self.data)
        fingerprint = [
            self.data.num_features,
            *self.data.class_counts.tolist(),
            self.plan.describe(),
        ]
        return SolverOptimizer(self.anchor, self.solver, fingerprint)

    def batches(self) -> Iterator[Any]:
        """Minibatches from the solver's present step on."""
        solver, trainer = self.solver, self.trainer
        while isinstance(solver, ExpansionSolver):
            with full_precision(self.device):
                batch = solver.choose_batch()
            yield batch
        shard = (solver.steps - self.first_step, trainer.global_rank, trainer.world_size)
        yield from shuffled_batches(
            self.rows, self.batch_rows, self.settings.seed + self.first_step, *shard
        )

    def transfer_batch_to_device(self, batch: Any, device: torch.device, _: int) -> Any:
        if isinstance(batch, Tensor):
            return batch if self.trainer.training else batch.to(device)
        if not isinstance(batch, Batch):
            x, labels, *weight = split_batch(batch)
            classes = self.classes if self.trainer.training else self.classifier.classes
            batch = Batch(x, class_indices(labels, classes), *weight)
        return Batch(*(to_device(part, device) for part in batch))

    def training_step(self, batch: Any, batch_index: int) -> None:
        self.optimizers().step(closure=lambda: self._step(batch))  # type: ignore[union-attr]
        self._classifier = None
        self.trainer.should_stop |= self._should_stop()

    def validation_step(self, batch: Batch, batch_index: int) -> None:
        self.accuracy.update(self.classifier.predict(batch.x).to(self.device) == batch.y)

    test_step = validation_step

    def predict_step(self, batch: Batch | Tensor, batch_index: int) -> list[Any]:
        """Labels."""
        indices = self.classifier.predict(batch if isinstance(batch, Tensor) else batch.x)
        return [self.classifier.classes[index] for index in indices.tolist()]

    def on_validation_epoch_end(self) -> None:
        self._log_accuracy("val_accuracy")

    def on_test_epoch_end(self) -> None:
        self._log_accuracy("test_accuracy")

    def on_fit_end(self) -> None:
        if self.calibrates:
            self._calibrate(thorough=self.settings.probability)
        if not (self.classifier.about["converged"] or self.is_partial):
            advice = "raise max_iter or tol, lower C, or scale the features"
            self._warn(f"training stopped after {self.solver.steps:,} steps, unconverged: {advice}")
        elif isinstance(self.solver, ExpansionSolver) and self.solver.has_local_optima:
            self._warn(
                "the kernel is far from positive definite on these rows, so training converged to "
                "one of many local optima: a smaller gamma usually does better"
            )

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # Trials take time, so a run in progress calibrates only when its steps have doubled.
        if hasattr(self, "solver") and self.global_step >= 2 * self._calibrated_at:
            self._calibrate(thorough=False)
        checkpoint["classifier"] = pack(self.classifier)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        kernel = self.settings.kernel if isinstance(self.settings.kernel, nn.Module) else None
        description, tensors = checkpoint["classifier"]
        self._classifier = unpack(description, tensors, kernel)
        if self.settings.strategy == "auto":  # a resumed run keeps the choice that it began with
            self.settings = replace(self.settings, strategy=self._classifier.svm.strategy)

    def _build_solver(self, data: Dataset) -> None:
        settings, trainer = self.settings, self.trainer
        if trainer.precision not in ("32-true", "64-true"):
            raise ValueError(f"the solver needs precision 32 or 64, not {trainer.precision}")
        plan = self.plan = self.plan_for(data, self.classes)
        by_class = solvers.class_weights(settings, self.classes, data.class_counts)
        weights = solvers.summed_weight(data, by_class)
        self.by_class = torch.as_tensor(by_class, dtype=plan.dtype, device=self.device)
        self.first_step, self._classifier = 0, None
        self._calibration, self._calibrated_at = None, 0
        if plan.features == "exact":
            self.solver = solvers.exact_solver(plan, settings, data, self.by_class, self.start)
            return
        self.rows = resident_if_it_fits(data, self.device)
        self.batch_rows = solvers.batch_rows(settings, data, plan.size, self.device)
        weight, steps = float(weights.sum()), -(-len(data) // self.batch_rows)
        if not self.has_own_batches:  # each process has read its own shard
            first_batch = split_batch(next(iter(trainer.train_dataloader or [])))
            weight, steps = weight * trainer.world_size, -(-len(data) // len(first_batch[1]))
        if self.is_partial and isinstance(getattr(self, "solver", None), PrimalSolver):
            self.solver.add_rows(weight, steps)  # type: ignore[union-attr]
            self.first_step = self.solver.steps
            return
        share: Callable[[Tensor], Tensor] | None = None
        if trainer.world_size > 1:
            share = lambda sums: trainer.strategy.reduce(sums, reduce_op="sum")  # noqa: E731
        self.solver = solvers.fixed_size_solver(
            plan, settings, data, self.by_class, weight, steps, share
        )
        if share is not None:  # machines round differently, and eigenvectors magnify that
            self.solver.load_state_dict(self._from_rank_zero(self.solver.state_dict()))

    def _step(self, batch: Any) -> None:
        solver = self.solver
        if solver.done and not self.is_partial:  # resumed after its last step
            return
        with full_precision(self.device):
            if isinstance(solver, PrimalSolver):
                x, y, weight = batch
                weight = self.by_class[y] if weight is None else self.by_class[y] * weight
                solver.step(x, y, weight.to(solver.signs))
            elif self.trainer.is_global_zero:
                # Exact steps build on each other, so one rank takes them all.
                solver.step(batch)

    def _should_stop(self) -> bool:
        solver = self.solver
        if self.is_partial:
            return solver.steps - self.first_step >= solver.epoch_steps
        stop = solver.done or solver.steps >= self.settings.max_iter > 0
        return self._from_rank_zero(stop) if isinstance(solver, ExpansionSolver) else stop

    def _snapshot(self) -> Classifier:
        solver, support = self.solver, None
        svm = solver.model()
        if isinstance(solver, ExpansionSolver):
            support = solver.support()
        if not svm.coef.isfinite().all():
            raise ValueError(
                "training gave NaN or infinite weights: scale the features. With an indefinite "
                "kernel such as sigmoid, the squared hinge may have no minimum: use the hinge"
            )
        about = {
            "model": self.plan.describe(),
            "steps": solver.steps,
            "converged": solver.converged,
            "sparse": self.data.is_sparse,
            "settings": self.settings.plain(),
        }
        calibration = self._calibration
        classifier = Classifier(svm, list(self.classes), calibration, self.schema, support, about)
        if isinstance(solver, ExpansionSolver) and self.trainer.world_size > 1:
            description, tensors = self._from_rank_zero(pack(classifier))
            classifier = unpack(description, tensors, self.plan.kernel)
            classifier.svm.to(self.device)
        return classifier

    def _calibrate(self, thorough: bool) -> None:
        solver, model, data = self.solver, self.classifier, self.data
        totals = solvers.summed_weight(data, np.ones(data.num_classes))
        calibration = self.blank_calibration()
        most_rows = TRIAL_BYTES * len(data) // max(data.nbytes, 1)
        with torch.inference_mode(False), full_precision(self.by_class.device):
            if isinstance(solver, PrimalSolver):
                train = partial(solvers.solve_like, solver, self.settings, self.by_class)
                most_rows = min(most_rows, max(TRIAL_ROWS, TRIAL_ROWS_PER_FEATURE * solver.size))
            else:
                train = partial(solvers.solve_exactly, self.plan, self.settings, self.by_class)
            if isinstance(solver, ExpansionSolver) and not thorough:
                self.unseen = Unseen.of_training_rows(solver.unseen_scores(), data, totals)
                self.unseen.fit(calibration)
            else:
                effort, seed = THOROUGH if thorough else BRIEF, self.settings.seed
                self.unseen = calibrate_by_trials(
                    model, calibration, data, totals, train, effort, most_rows, seed
                )
        if self.trainer.world_size > 1:
            calibration = Calibration(**self._from_rank_zero(calibration.arguments()))
        vars(self)["_calibration"] = model.calibration = calibration  # as no submodule
        self._calibrated_at = self.global_step

    def _warn(self, message: str) -> None:
        from sklearn.exceptions import ConvergenceWarning

        if self.warns and self.global_rank == 0:
            warnings.warn(message, ConvergenceWarning, stacklevel=1)

    def _from_rank_zero(self, value: Any) -> Any:
        return self.trainer.strategy.broadcast(value)

    def _log_accuracy(self, name: str) -> None:
        # The metric has already summed over the processes, so all of them log the same value.
        self.log(name, self.accuracy.compute(), prog_bar=True, sync_dist=True)
        self.accuracy.reset()
