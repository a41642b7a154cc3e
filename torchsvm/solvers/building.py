"""Builds the solver that a plan calls for, from the data."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchsvm.data import Dataset, shuffled_batches
from torchsvm.functional.kernels import typical_row
from torchsvm.linalg import product, rows_like, tensor_like
from torchsvm.nn.features import RandomFourierFeatures
from torchsvm.nn.kernels import RBFKernel
from torchsvm.nn.svm import SVM, KernelBasis, as_centres
from torchsvm.settings import Settings
from torchsvm.solvers.exact.solver import ExpansionSolver
from torchsvm.solvers.plan import Plan
from torchsvm.solvers.sgd.solver import PrimalSolver
from torchsvm.tiles.origin import mean_without_outliers

SAMPLE_ROWS_PER_FEATURE = 8
SAMPLE_VALUES = 1 << 25
STEPS_PER_EPOCH, MAX_BATCH = 64, {"cpu": 1 << 13, "gpu": 1 << 16}
TRIAL_EPOCHS = 3  # over a sample, in place of one over far more rows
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
    given = {index[label]: w for label, w in settings.class_weight.items() if label in index}
    unknown = [label for label in settings.class_weight if label not in index]
    # As in scikit-learn: a fold may lack a class, but beside a class with no weight it is a typo.
    if unknown and len(given) < len(classes):
        raise ValueError(f"class_weight names {unknown[0]!r}, which is not among {list(classes)}")
    return np.array([given.get(position, 1) for position in range(len(classes))], float)


def summed_weight(data: Dataset, by_class: np.ndarray) -> np.ndarray:
    """The total weight of each class's rows."""
    weight = getattr(data, "weight", None)
    if weight is None:
        return data.class_counts * by_class
    if not (np.isfinite(weight) & (weight >= 0)).all():
        raise ValueError("sample weights must be finite and not negative")
    return np.bincount(data.y, weight, data.num_classes) * by_class  # type: ignore[attr-defined]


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


def solve_exactly(plan: Plan, settings: Settings, by_class: Tensor, data: Dataset) -> SVM:
    """A trial for calibration. Nobody watches or resumes it, so it needs no Trainer."""
    solver = exact_solver(plan, settings, data, by_class, None)
    while not (solver.done or solver.steps >= settings.max_iter > 0):
        solver.step(solver.choose_batch())
    return solver.model()


def solve_like(model: PrimalSolver, settings: Settings, by_class: Tensor, data: Dataset) -> SVM:
    """A trial with the features of `model`, and about as many steps for each row."""
    size = min(
        batch_rows(settings, data, model.size * bool(model.basis), by_class.device), len(data)
    )
    epoch_steps = -(-len(data) // size)
    solver = model.afresh(float(summed_weight(data, by_class.numpy(force=True)).sum()), epoch_steps)
    steps = min(model.steps, epoch_steps * max(model.steps / model.epoch_steps, TRIAL_EPOCHS))
    for x, y, weight in shuffled_batches(data, size, settings.seed):
        y = torch.from_numpy(y).to(by_class.device)
        solver.step(x, y, by_class[y] * tensor_like(weight, by_class))
        if solver.done or solver.steps >= steps:
            break
    return solver.model()
