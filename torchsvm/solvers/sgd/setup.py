"""What a fixed-size model takes from the data before its first step."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchsvm.data import Dataset
from torchsvm.functional.kernels import typical_row
from torchsvm.linalg import product, rows_like, tensor_like
from torchsvm.nn.features import RandomFourierFeatures
from torchsvm.nn.kernels import traits_of
from torchsvm.nn.svm import KernelBasis, as_centres
from torchsvm.solvers.plan import Plan
from torchsvm.tiles.origin import mean_without_outliers

SAMPLE_ROWS_PER_FEATURE = 8  # fix the features' covariance within a factor of two
SAMPLE_ROWS = 4096, 1 << 16  # fewer would save no time that shows, and more would cost seconds
MOST_BYTES = 1 << 27  # of a sample or a batch
BUDGET_SHARE = 1 / 16  # of memory_mb for either; working on one makes several copies
STEPS_PER_EPOCH = 64  # enough for one epoch to converge
LEAST_BATCH = 256  # a step's fixed cost would outweigh fewer rows
MAX_BATCH = {"cpu": 1 << 13, "gpu": 1 << 16}  # larger ones run no faster for each row
CLUSTERING_ROUNDS = 3  # each costs a product of the sample and the landmarks
CLUSTERED_ROWS = 1024  # at a time, so that their distances stay in the cache


def batch_rows(plan: Plan, data: Dataset, device: torch.device) -> int:
    """Enough steps in an epoch to converge, and enough rows in a step to outweigh its overhead."""
    if plan.settings.batch_size:
        return plan.settings.batch_size
    most = MAX_BATCH["cpu" if device.type == "cpu" else "gpu"]
    rows = min(max(len(data) // STEPS_PER_EPOCH, LEAST_BATCH), most)
    row_bytes = max(1, data.nbytes // len(data))
    if data.is_sparse and not plan.size:
        # A step touches every weight, so it should read as many values, of 8 bytes each.
        rows = max(rows, min(8 * data.num_features // row_bytes, len(data) // 16))
    rows = min(rows, len(data), _affordable_rows(plan, data))
    return rows if rows < 2 * LEAST_BATCH else rows // LEAST_BATCH * LEAST_BATCH


def draw_sample(plan: Plan, data: Dataset, most: int = SAMPLE_ROWS[1]) -> Any:
    """The rows that landmarks and the whitening are taken from."""
    wanted = np.clip(SAMPLE_ROWS_PER_FEATURE * (plan.size or data.num_features), *SAMPLE_ROWS)
    affordable = max(plan.size, _affordable_rows(plan, data))
    count = min(len(data), int(wanted), affordable, most)
    rng = np.random.default_rng(plan.settings.seed)
    return data.take(rng.choice(len(data), count, replace=False)).x


def _affordable_rows(plan: Plan, data: Dataset) -> int:
    """In a sample or a batch."""
    room = min(MOST_BYTES, int(BUDGET_SHARE * plan.settings.memory_mb * 2**20))
    return max(LEAST_BATCH, room * len(data) // max(data.nbytes, 1))


def new_basis(plan: Plan, kernel: nn.Module, sample: Any, like: Tensor) -> nn.Module | None:
    """The features, or None for the inputs themselves."""
    if plan.features == "fourier":
        basis = _fourier_features(plan, kernel, sample.shape[1], like)
        if isinstance(sample, np.ndarray):  # far from the origin, phases would lose their digits
            basis.moments.mean.copy_(tensor_like(mean_without_outliers(sample), like))
        return basis
    if plan.features == "linear":
        return None
    rows = rows_like(sample, like)
    landmarks = rows[: plan.size]
    if isinstance(rows, Tensor):
        is_gaussian = traits_of(kernel).form == "gaussian"
        landmarks = _cluster(rows, plan.size) if is_gaussian else landmarks.clone()
    return KernelBasis(kernel, as_centres(landmarks, like))


def stored_basis(
    plan: Plan, kernel: nn.Module, width: int, state: dict[str, Tensor], like: Tensor
) -> nn.Module | None:
    """The features whose `state_dict` this is."""
    if plan.features == "linear":
        return None
    basis: nn.Module
    if plan.features == "fourier":
        basis = _fourier_features(plan, kernel, width, like, orthogonal=False)
    else:
        basis = KernelBasis(kernel, state["centres"].to(like, copy=True))
    basis.load_state_dict(state)
    return basis


def _fourier_features(
    plan: Plan, kernel: nn.Module, width: int, like: Tensor, **options: Any
) -> RandomFourierFeatures:
    options |= {"seed": plan.settings.seed, "device": like.device, "dtype": like.dtype}
    return RandomFourierFeatures(width, plan.size, kernel, **options)


def _cluster(rows: Tensor, count: int) -> Tensor:
    """A few rounds of k-means: cluster centres span the kernel better than as many rows do."""
    origin = typical_row(rows)
    rows = rows - origin
    centres = rows[:count]
    for _ in range(CLUSTERING_ROUNDS):
        halves, parts = centres.square().sum(1) / 2, rows.split(CLUSTERED_ROWS)
        nearest = torch.cat([product(x, centres).sub_(halves).max(1)[1] for x in parts])
        sums = torch.zeros_like(centres)
        if rows.is_cpu:  # each of the two sums in a fixed order on only one kind of device
            sums.index_add_(0, nearest, rows)
        else:
            sums.index_put_((nearest,), rows, accumulate=True)
        members = nearest.bincount(minlength=count)[:, None]
        centres = torch.where(members > 0, sums / members.clamp_min(1), centres)
    return centres + origin
