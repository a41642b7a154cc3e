"""Teaches a local model more rows, once the old ones are gone.

A shortened cell's vectors no longer stand for its rows, so no cell is solved again. Each takes a
step towards the smallest change that would fit its new rows.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from torchsvm.data import Dataset
from torchsvm.linalg import chunks
from torchsvm.nn.local import Expansions, LocalSVM
from torchsvm.solvers.local.batches import CellRows
from torchsvm.solvers.local.cell_problems import solve_cells
from torchsvm.solvers.local.sizing import batch_rows
from torchsvm.solvers.plan import Plan
from torchsvm.tiles.local_scorer import scores_of


def corrected(plan: Plan, svm: LocalSVM, seen: Tensor, data: Dataset) -> tuple[LocalSVM, Tensor]:
    """A new model, and how many rows each cell has then `seen`."""
    like = torch.as_tensor(plan.weights).to(svm.bias)
    settings = replace(plan.settings, fit_intercept=False)
    plan = replace(plan, settings=settings, kernel=svm.kernel, dtype=like.dtype)
    size, x = batch_rows(plan.settings, plan.task, data, like, 1), data.load().x
    cells = torch.cat([svm.router(some) for some in chunks(x, size)])
    counts = cells.bincount(minlength=len(seen)).cpu()
    step = (counts / (seen + counts).clamp_min(1)).sqrt().to(like) / svm.share  # as SGD's decays
    batch_of = (counts.cumsum(0) // size).to(cells)[cells].where(svm.places[cells] >= 0, -1)
    parts = [Expansions(*(values.detach() for values in svm.expansions()))]
    host_cells, host_batches = cells.cpu().numpy(), batch_of.cpu().numpy()
    for batch in np.unique(host_batches[host_batches >= 0]):
        rows = np.flatnonzero(host_batches == batch)
        own = CellRows(data.take(rows), host_cells[rows])
        part = solve_cells(plan, own, 2 * size, like, scores_of(svm, own.batch.x)).expansions
        steps = step[part.cells].repeat_interleave(part.sizes[:, 1])
        parts.append(part._replace(coef=part.coef * steps))
    return LocalSVM(
        svm, svm.router, Expansions.joined(parts).summed(), float(svm.share)
    ), seen + counts
