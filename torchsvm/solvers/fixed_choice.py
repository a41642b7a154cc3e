"""When a linear model is trained as weights, and how a fixed-size model is trained."""

from torchsvm.data import Dataset
from torchsvm.settings import Settings
from torchsvm.solvers.newton import needs
from torchsvm.tasks import Task
from torchsvm.tasks.strategy_choice import stepping_values

# Multiply-adds in a Gram matrix. Up to here, 20,000 narrow rows, support vectors take a second.
GRAM_WORK = 8e9
LEAST_ENTRY_WORK, SPARSE_ENTRY_WORK = 20, 2000  # what an entry costs however few values it sums
SPARSE_WEIGHT_ENTRIES = 30  # of that matrix, which take as long as training one weight does
SEPARABLE_ROWS = 4  # for each feature. A plane nearly separates so few, which stalls Newton steps
MAX_JOINT_ROWS = 20_000  # a joint loss has only SGD to turn to, so it stays exact for longer
KEPT_PER_RARE_ROW = 8  # rows of the commonest stratum lie near the margin in about that proportion
RARE_SHARE = 0.02  # of the rows; SGD's batches then hold too few to steer by


def prefers_weights(settings: Settings, task: Task, data: Dataset) -> bool:
    """Whether a linear kernel is better trained without support vectors, as `task` would be."""
    if task.is_joint:
        return len(data) > MAX_JOINT_ROWS
    if task.nu is not None:  # weights would keep to it only as closely as a pilot does
        return False
    weights = data.num_features * task.outputs * SPARSE_WEIGHT_ENTRIES
    if len(data) <= (weights**0.5 if data.is_sparse else SEPARABLE_ROWS * data.num_features):
        return False
    if settings.intercept_scaling and not data.is_sparse:  # LIBLINEAR's model needs no vectors
        return True
    entry = SPARSE_ENTRY_WORK if data.is_sparse else max(data.num_features, LEAST_ENTRY_WORK)
    return len(data) ** 2 * entry > GRAM_WORK


def fixed_method(settings: Settings, task: Task, data: Dataset, size: int, feed: str) -> str:
    """The solver for `size` landmarks or Fourier features, or with 0 for the inputs themselves."""
    if settings.penalty == "l1":
        return "lasso"
    if feed != "solver" or settings.batch_size or task.is_joint:
        return "sgd"
    wanted, with_features, without_features = needs.room(settings, task, data, size)
    fits = with_features if size or data.on_disk else without_features
    rare_rows = len(data) - int(data.stratum_sizes.max())
    if 0 < rare_rows < min(RARE_SHARE * len(data), fits / KEPT_PER_RARE_ROW):
        return "newton"
    if size:  # each survey computes all the features again, which costs what all of SGD does
        return "newton" if len(data) <= fits else "sgd"
    return "newton" if fits >= min(wanted, needs.settling_rows(task, data.num_features)) else "sgd"


def fixed_bytes(task: Task, data: Dataset, features: str, size: int) -> int:
    """The least memory that training such a model needs."""
    frequencies = 2 * data.num_features * (features == "fourier")
    weights = task.outputs * stepping_values(size or data.num_features)
    return 4 * (weights + size * (6 * size + frequencies))
