"""Builds the solver that a plan calls for, from the data."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchsvm.data import Dataset
from torchsvm.functional.kernels import typical_row
from torchsvm.functional.products import product, rows_like, tensor_like
from torchsvm.nn.features import RandomFourierFeatures
from torchsvm.nn.kernels import RBFKernel
from torchsvm.nn.scorer import Scorer
from torchsvm.nn.svm import KernelBasis, as_centres
from torchsvm.optim.expansion import KEPT_MARGINS, ExpansionSolver
from torchsvm.optim.objective import rival_margins
from torchsvm.optim.origin import mean_without_outliers
from torchsvm.optim.primal import PrimalSolver
from torchsvm.settings import Settings
from torchsvm.training.plan import Plan

SAMPLE_ROWS_PER_FEATURE = 8
SAMPLE_VALUES = 1 << 25
STEPS_PER_EPOCH, MAX_BATCH = 64, {"cpu": 1 << 13, "gpu": 1 << 16}
CLUSTERING_ROUNDS = 3
ROWS_PER_WEIGHT, FEW_ROWS_EPOCHS = 2, 5  # with fewer rows, each must be seen several times


def class_weights(settings: Settings, classes: Sequence[Any], counts: np.ndarray) -> np.ndarray:
    """The factor on C for each class."""
    if settings.class_weight is None:
        return np.ones(len(classes))
    if settings.class_weight == "balanced":
        return counts.sum() / (np.count_nonzero(counts) * np.maximum(counts, 1))
    # A YAML or JSON file may spell the label 1 as "1".
    index = {key: i for i, label in enumerate(classes) for key in (str(label), label)}
    weights = np.ones(len(classes))
    for label, weight in settings.class_weight.items():
        if label not in index:
            raise ValueError(f"class_weight names {label!r}, which is not among {list(classes)}")
        weights[index[label]] = weight
    return weights


def summed_weight(data: Dataset, by_class: np.ndarray) -> np.ndarray:
    """The total weight of each class's rows."""
    weight = getattr(data, "weight", None)
    if weight is None:
        return data.class_counts * by_class
    if not (np.isfinite(weight) & (weight >= 0)).all():
        raise ValueError("sample weights must be finite and not negative")
    return np.bincount(data.y, weight, data.num_classes) * by_class  # type: ignore[attr-defined]


def training_margins(solver: PrimalSolver, data: Dataset) -> Tensor:
    """Margins of a sample. A fixed-size model has far more rows than weights, so they are fair."""
    count = min(len(data), 1 + KEPT_MARGINS // data.num_classes)
    x, y, _ = data.take(np.linspace(0, len(data) - 1, count, dtype=int))
    scores, signs = Scorer(solver.model())(x).T, solver.signs[:, y]
    axis = 1 if solver.objective.strategy == "ovo" else 0
    return rival_margins(scores.unsqueeze(axis), signs.unsqueeze(axis))


def exact_solver(
    plan: Plan, settings: Settings, data: Dataset, by_class: Tensor, start: ExpansionSolver | None
) -> ExpansionSolver:
    x, labels, weight = data.load()
    y = torch.from_numpy(labels).to(by_class.device)
    return ExpansionSolver(
        plan.objective,
        plan.kernel.to(by_class.device),
        x,
        y,
        by_class[y] * (1 if weight is None else tensor_like(weight, by_class)),
        by_class,
        tolerance=settings.tol,
        batch_size=settings.batch_size,
        memory=settings.memory_mb * 2**20,
        seed=settings.seed,
        start=start,
    )


def batch_rows(settings: Settings, data: Dataset, size: int, device: torch.device) -> int:
    """Enough steps in an epoch to converge, and enough rows in a step to outweigh its overhead."""
    if settings.batch_size:
        return settings.batch_size
    rows = min(
        max(len(data) // STEPS_PER_EPOCH, 256), MAX_BATCH["cpu" if device.type == "cpu" else "gpu"]
    )
    row_bytes = max(1, data.nbytes // len(data))
    if data.is_sparse and not size:  # a step touches every weight, so it should read as many values
        rows = max(rows, min(8 * data.num_features // row_bytes, len(data) // 16))
    rows = min(rows, len(data), max(256, 4 * SAMPLE_VALUES // row_bytes))
    return rows if rows < 512 else rows // 256 * 256


def fixed_size_solver(
    plan: Plan,
    settings: Settings,
    data: Dataset,
    like: Tensor,
    total_weight: float,
    epoch_steps: int,
    share: Callable[[Tensor], Tensor] | None,
) -> PrimalSolver:
    width = plan.size or data.num_features
    affordable = max(plan.size, 1024, 4 * SAMPLE_VALUES * len(data) // max(data.nbytes, 1))
    count = min(len(data), max(4096, SAMPLE_ROWS_PER_FEATURE * width), affordable, 1 << 16)
    sample = data.take(np.random.default_rng(settings.seed).choice(len(data), count, replace=False))
    kernel = plan.kernel.to(like.device)
    basis: KernelBasis | RandomFourierFeatures | None = None
    if plan.features == "fourier":
        place: dict[str, Any] = {"device": like.device, "dtype": like.dtype}
        basis = RandomFourierFeatures(data.num_features, width, kernel, seed=settings.seed, **place)
        if not data.is_sparse:  # far from the origin, the phases would lose their digits
            basis.moments.mean.copy_(tensor_like(mean_without_outliers(sample.x), like))
    elif plan.features == "nystrom":
        rows = rows_like(sample.x, like)
        landmarks = rows[:width]
        if isinstance(rows, Tensor):
            landmarks = _cluster(rows, width) if type(kernel) is RBFKernel else landmarks.clone()
        basis = KernelBasis(kernel, as_centres(landmarks, like))
    return PrimalSolver(
        plan.objective,
        basis,
        sample.x,
        like,
        total_weight=total_weight,
        epoch_steps=epoch_steps,
        least_epochs=FEW_ROWS_EPOCHS if len(data) < width * ROWS_PER_WEIGHT else 1,
        tolerance=settings.tol,
        share=share,
    )


def _cluster(rows: Tensor, count: int) -> Tensor:
    """A few rounds of k-means: cluster centres span the kernel better than as many rows do."""
    origin = typical_row(rows)
    rows = rows - origin
    centres = rows[:count]
    for _ in range(CLUSTERING_ROUNDS):
        halves = centres.square().sum(1) / 2
        nearest = torch.cat([product(x, centres).sub_(halves).max(1)[1] for x in rows.split(1024)])
        sums = torch.zeros_like(centres).index_put_((nearest,), rows, accumulate=True)
        members = nearest.bincount(minlength=count)[:, None]
        centres = torch.where(members > 0, sums / members.clamp_min(1), centres)
    return centres + origin
