"""Scoring a run's model on the rows that its config names."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import nn

from torchsvm.cli import sources
from torchsvm.cli.config import DataSettings
from torchsvm.data import Dataset
from torchsvm.data.collect import split_batch
from torchsvm.devices import Device
from torchsvm.model.fitted import Model
from torchsvm.runs import through
from torchsvm.settings import Settings
from torchsvm.tasks.tally import Tally
from torchsvm.training.datamodule import task_of_schema
from torchsvm.training.fitting import fit

SAMPLED_ROWS = 2000  # enough to tell a model from a guess, and quick to score


@dataclass
class Judge:
    model: Model
    backbone: nn.Module | None
    data: DataSettings
    splits: sources.Sources
    on_scored: Callable[[str, Model, Any], None] = lambda split, model, rows: None
    folds: int = 0

    def tallies(self, settings: Settings, device: Device) -> dict[str, Tally]:
        """Of each scored split. Folds are each scored by a model of their own."""
        about = self.model.about
        if about.get("converged") is False:  # whatever stopped the model stops the folds' too
            settings = replace(settings, max_iter=max(about["steps"], 1))
        tallies = {
            name: self.model.tally(self._batches(name, rows))
            for name, rows in self.splits.scored.items()
        }
        for name, rows in self.splits.scored.items():
            self.on_scored(name, self.model, rows)
        if self.splits.is_folded:
            try:
                tallies["holdout"] = self._of_folds(settings, device)
            except ValueError as error:  # the model of all rows stands
                message = f"there is no held-out score, since in a fold {error}. Give data.test"
                warnings.warn(message, stacklevel=1)
        return {name: tally for name, tally in tallies.items() if tally.rows}

    def _of_folds(self, settings: Settings, device: Device) -> Tally:
        task, tally = self.model.task, self.model.task.tally()
        schema = self.splits.schema
        assert schema is not None
        # Probabilities rank the rows of more than two classes.
        how: dict[str, Any] = {"schema": schema, "is_trial": True, "calibrates": task.strata > 2}
        for train, held in sources.file_folds(
            self.data, settings.task, settings.seed, self.splits.embedder
        ):
            trial = fit(settings, train, task_of_schema(schema), device, **how).model
            trial.tally(self._batches("holdout", held), tally)
            self.on_scored("holdout", trial, held)
            self.folds += 1
        if not self.folds:
            raise ValueError("no rows can be spared: there are too few rows or groups")
        return tally

    def warn_of_guessing(self, tallies: dict[str, Tally], train: Dataset | None) -> None:
        """With no scored split, `train` stands in: failing on its own rows, it will on any."""
        if not tallies and train is not None:
            some = np.random.default_rng(0).choice(len(train), min(len(train), SAMPLED_ROWS), False)
            batches = [train.take(np.sort(some))]
            tallies = {"training": self.model.tally(batches)}
        for split, tally in tallies.items():
            if tally.rows and (guess := tally.guess()):
                warnings.warn(
                    f"on the {split} rows, the model is no better than guessing, beyond luck: "
                    f"{guess}. Check the target and the columns in use, or try torchsvm tune",
                    stacklevel=1,
                )

    def _batches(self, split: str, rows: Any) -> Iterable[Any]:
        schema, encode = self.splits.schema, self.model.task.encode
        if schema is None:  # a loader's targets are not encoded yet
            has_targets = self.model.task.name != "one_class"
            batches = sources.features(self.backbone, rows)
            return ((x, encode(y)) for x, y, *_ in (split_batch(b, has_targets) for b in batches))
        if split == "holdout" or schema.strings:  # strings are too slow to encode again
            return sources.features(self.backbone, rows)
        return through(self.backbone, sources.as_streamed(self.data, split, schema))
