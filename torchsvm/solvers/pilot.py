"""Only the exact solver can keep to `nu`. For the others, it finds on a sample what gives it."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from torchsvm.data import ArrayDataset, Dataset
from torchsvm.data.sampling import Without, standing_for, stratified_sample
from torchsvm.settings import Settings
from torchsvm.solvers.exact import needs
from torchsvm.solvers.exact.solver import ExactSolver
from torchsvm.solvers.plan import Plan, make_plan
from torchsvm.solvers.solver import Ranks
from torchsvm.tasks import Task
from torchsvm.tasks.task import Pilot
from torchsvm.tiles.local_scorer import scores_of

PILOT_ROWS = 2000, 20_000  # they fix a share of a tenth within 7% and 2% of itself
SCORED_VALUES = 1 << 22  # of the pilot's scores, with many outputs


def piloted(
    plan: Plan, settings: Settings, data: Dataset, device: torch.device, ranks: Ranks
) -> Plan:
    """A plan that its solver can train. `settings` are those that it was made from."""
    if plan.task.nu is None or plan.features == "exact":
        return plan
    task = ranks.from_first(None if ranks.rank else _settled(plan, settings, data, device))
    return make_plan(settings, task, data, plan.dtype, plan.feed)


def _settled(plan: Plan, settings: Settings, data: Dataset, device: torch.device) -> Task:
    rng, share = np.random.default_rng(settings.seed), settings.memory_mb * 2**20
    size = int(np.clip(len(data) * share / needs.usual_bytes(data, plan.task), *PILOT_ROWS))
    rows = stratified_sample(data, size, rng)
    x, y, weight = standing_for(data, data.take(rows)).load()
    assert weight is not None
    sample = ArrayDataset(x, y, data.num_strata, weight * len(rows) / len(data))
    own = replace(settings, kernel=plan.kernel, features="exact", n_components=None)
    own = replace(own, max_iter=-1, batch_size=None, intercept_scaling=None)
    exact = replace(make_plan(own, plan.task, sample, plan.dtype), weights=plan.weights)
    machine = ExactSolver(exact, sample, device, Ranks(), None).solved()

    def scored(some: Dataset) -> tuple[Tensor, Tensor]:
        count = min(size, SCORED_VALUES // plan.task.outputs)
        x, y, _ = some.take(stratified_sample(some, count, rng))
        return scores_of(machine.svm, x).cpu(), torch.from_numpy(y)

    others = Without(data, rows) if 2 * len(rows) <= len(data) else data
    svm, totals = machine.expansion or machine.svm, data.total_weights * plan.weights
    thinning = 1 - len(rows) / len(data)
    return plan.task.settled(Pilot(svm, totals, scored(sample), scored(others), thinning))
