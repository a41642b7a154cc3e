"""Pictures of a model and its training. They need the ``plot`` extra, but no display.

Each function draws on `ax`, or on a new figure outside pyplot, and returns the figure.
"""

try:
    import matplotlib  # noqa: F401
except ImportError as error:
    raise ImportError(
        'Pictures need matplotlib. In the torchsvm folder: pip install ".[plot]"'
    ) from error

from torchsvm.plots.examples import telling_words, worst_mistakes
from torchsvm.plots.regions import decision_regions
from torchsvm.plots.results import confusion_matrix, label_scores, predictions, score_histogram
from torchsvm.plots.training import search_heat_map, training_curves

__all__ = [
    "confusion_matrix",
    "decision_regions",
    "label_scores",
    "predictions",
    "score_histogram",
    "search_heat_map",
    "telling_words",
    "training_curves",
    "worst_mistakes",
]
