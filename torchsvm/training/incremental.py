"""Learning from more rows, after those of an earlier fit are gone."""

from dataclasses import replace

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from torchsvm.data import ArrayDataset, Dataset
from torchsvm.data.hashing import REMEMBERED_ROWS, row_hashes
from torchsvm.model.fitted import Model
from torchsvm.settings import Settings
from torchsvm.solvers import State
from torchsvm.tasks.unseen import Unseen
from torchsvm.training.datamodule import SVMDataModule
from torchsvm.training.fitting import Device, fit, memory_of


def learn_more(
    settings: Settings, model: Model, memory: State, data: Dataset, device: Device
) -> tuple[Model, State]:
    """A new model and its memory. The old ones stay as they are."""
    # Scored before they are learned, the rows calibrate; but not those that come round again.
    learned = memory.get("learned", torch.zeros(0, dtype=torch.int64))
    hashes = row_hashes(data.load().x)
    new_rows = np.flatnonzero(~np.isin(hashes, learned))
    fresh = data.take(new_rows)
    unseen = model.unseen(model.scores(fresh.x), fresh.y, fresh.weight, data.total_weights)
    if "unseen" in memory:  # pickles of 0.2.0 have none
        unseen = Unseen.from_state(memory["unseen"]).then(unseen)
    kernel = getattr(model.svm.basis, "kernel", "linear")  # with its gamma already fixed
    own, start = replace(settings, kernel=kernel), memory["solver"]
    if model.support is None:
        rows = SVMDataModule(data, task=model.task)
        choices = memory["plan"] | {"method": "sgd"}  # only it learns in one pass
        module = fit(
            own, rows, device, feed="one pass", start=start, choices=choices, is_trial=True
        )
        if start["spread"]:  # the scores grow as the model learns
            unseen = unseen.scaled(module.solver.memory()["spread"] / start["spread"])
    else:
        rows = SVMDataModule(_after_support(model, start, data), task=model.task)
        module = fit(own, rows, device, is_trial=True)
    module.unseen, new = unseen.recent(), module.model
    new.calibration = new.task.calibrate(module.unseen, module.solver.plan.is_weighted)
    new.about["settings"] = settings.plain()
    learned = torch.cat([learned, torch.from_numpy(hashes[new_rows])])
    return new, memory_of(module) | {"learned": learned[-REMEMBERED_ROWS:].clone()}


def _after_support(model: Model, memory: State, data: Dataset) -> Dataset:
    """The support vectors, which are all of the old rows that the model needs, then `data`."""
    x, y, weight = data.load()
    old = (model.expansion or model.svm).basis.rows()  # type: ignore[union-attr, operator]
    parts = [old.numpy(force=True) if isinstance(old, Tensor) else old, x]
    if any(map(sparse.issparse, parts)):
        x = sparse.vstack(list(map(sparse.csr_array, parts)), "csr")
    else:
        x = np.vstack(parts)
    weight = np.r_[memory["weight"].numpy(), np.ones(len(y)) if weight is None else weight]
    return ArrayDataset(x, np.r_[memory["y"].numpy(), y], data.num_strata, weight)
