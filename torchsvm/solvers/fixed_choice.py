"""When a linear model is trained as weights, and how a fixed-size model is trained."""

from torchsvm.data import Dataset
from torchsvm.settings import Settings
from torchsvm.tasks import Task

MAX_EXACT_LINEAR_ROWS = 20_000  # beyond, a weight vector gets there sooner


def prefers_weights(settings: Settings, task: Task, data: Dataset) -> bool:
    """Whether a linear kernel is better trained without support vectors."""
    return len(data) > MAX_EXACT_LINEAR_ROWS


def fixed_method(settings: Settings, task: Task, data: Dataset, size: int, feed: str) -> str:
    """The solver for `size` landmarks or Fourier features, or with 0 for the inputs themselves."""
    return "sgd"


def fixed_bytes(task: Task, data: Dataset, features: str, size: int) -> int:
    """The least memory that training such a model needs."""
    frequencies = 2 * data.num_features * (features == "fourier")
    weights = task.outputs * (6 * (size or data.num_features) + 1024)
    return 4 * (weights + size * (6 * size + frequencies))
