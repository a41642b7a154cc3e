"""Learning from more rows, after those of an earlier fit are gone."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from torchsvm.data import ArrayDataset, Dataset
from torchsvm.data.hashing import REMEMBERED_ROWS, last_row_hashes, row_hashes
from torchsvm.devices import Device
from torchsvm.linalg import full_precision, host_rows
from torchsvm.model.fitted import Model
from torchsvm.nn.local import LocalSVM
from torchsvm.settings import Settings
from torchsvm.solvers import State
from torchsvm.solvers.local.correction import corrected
from torchsvm.solvers.plan import Plan, make_plan
from torchsvm.tasks.unseen import Unseen
from torchsvm.training.fitting import Fitting, fit


def learn_more(
    settings: Settings, model: Model, memory: State, data: Dataset, device: Device
) -> tuple[Model, State]:
    """A new model and its memory. The old ones stay as they are."""
    learned = memory.get("learned", torch.zeros(0, dtype=torch.int64))
    unseen = None
    if model.task.is_calibrated:
        # Scored before they are learned, the rows calibrate; but not those that come round again.
        hashes = row_hashes(data.load().x)
        new_rows = np.flatnonzero(~np.isin(hashes, learned))
        fresh = data.take(new_rows)
        unseen = model.unseen(model.scores(fresh.x), fresh.y, fresh.weight, data.total_weights)
        if "unseen" in memory:  # pickles of 0.2.0 have none
            unseen = Unseen.from_state(memory["unseen"]).then(unseen)
        learned = torch.cat([learned, torch.from_numpy(hashes[new_rows])])
    kernel = getattr(model.svm.basis, "kernel", "linear")  # with its gamma already fixed
    own, start = replace(settings, kernel=kernel), memory["solver"]
    choices = memory["plan"] | {"method": "sgd"}  # only it learns in one pass
    if isinstance(model.svm, LocalSVM):
        plan = make_plan(own, model.task, data, feed="one pass", choices=choices)
        with full_precision(model.svm.bias.device):
            svm, seen = corrected(plan, model.svm, start["seen"], data)
        new, state = replace(model, svm=svm), {"seen": seen}
    else:
        how: dict[str, Any] = {"feed": "one pass", "start": start, "choices": choices}
        if model.support is not None:
            data, how = _after_support(model, start, data), {}
        fitting = fit(own, data, model.task, device, is_trial=True, **how)
        new, plan, state = fitting.model, fitting.solver.outcome, fitting.solver.memory()
        if unseen and start.get("spread"):  # the scores grow as the model learns
            unseen = unseen.scaled(state["spread"] / start["spread"])
    if unseen is not None:
        new.calibration = new.task.calibrate(unseen.recent(), plan.is_weighted)
    new.about = new.about | {"settings": settings.plain()}
    return new, _memory(plan, state, unseen, learned[-REMEMBERED_ROWS:].clone())


def memory_of(fitting: Fitting) -> State:
    """What `learn_more` needs besides the model, as tensors and plain values."""
    solver, learned = fitting.solver, torch.from_numpy(last_row_hashes(fitting.data))
    return _memory(solver.outcome, solver.memory(), fitting.unseen, learned)


def _memory(plan: Plan, solver: State, unseen: Unseen | None, learned: Tensor) -> State:
    recent = {} if unseen is None else {"unseen": unseen.recent().state_dict(), "learned": learned}
    return {"plan": plan.choices(), "solver": solver, **recent}


def _after_support(model: Model, memory: State, data: Dataset) -> Dataset:
    """The support vectors, which are all of the old rows that the model needs, then `data`."""
    x, y, weight = data.load()
    old = (model.expansion or model.svm).basis.rows()  # type: ignore[union-attr, operator]
    parts = [host_rows(old), x]
    if any(map(sparse.issparse, parts)):
        x = sparse.vstack(list(map(sparse.csr_array, parts)), "csr")
    else:
        x = np.vstack(parts)
    weight = np.r_[memory["weight"].numpy(), np.ones(len(y)) if weight is None else weight]
    return ArrayDataset(x, np.r_[memory["y"].numpy(), y], data.num_strata, weight)
