"""The pictures of ``--plots``."""

from pathlib import Path
from typing import Any

import numpy as np

from torchsvm import plots
from torchsvm.cli.explaining import WorstMistakes
from torchsvm.data import Dataset
from torchsvm.model.fitted import Model
from torchsvm.tasks.tally import Tally

DRAWN_ROWS = 3000  # read, of which the picture draws a random part


def draw(
    folder: Path,
    model: Model,
    metrics: dict[str, Any],
    tallies: dict[str, Tally],
    rows: Dataset | None,
    mistakes: WorstMistakes,
) -> None:
    figures = {"training-curves": plots.training_curves(metrics["history"])}
    split = next((split for split in ("test", "val", "holdout") if split in tallies), "")
    result: dict[str, Any] = metrics.get(split, {})
    if "targets" in result:
        predicted, true = tallies[split].sample.rows()
        figures["predictions"] = plots.predictions(true, predicted, model.task.labels)
    if "labels" in result:
        figures["labels"] = plots.label_scores(result["labels"])
    if "outliers" in result:
        figures["scores"] = plots.score_histogram(*tallies[split].scores())  # type: ignore[attr-defined]
    if "confusion_matrix" in result:
        matrix = np.array(result["confusion_matrix"])
        figures["confusion-matrix"] = plots.confusion_matrix(matrix, model.task.labels)
    if mistakes[split]:
        _, *parts = zip(*mistakes[split], strict=True)
        figures["worst-mistakes"] = plots.worst_mistakes(*parts)
    if "telling_words" in metrics:
        figures["telling-words"] = plots.telling_words(metrics["telling_words"])
    if "search" in metrics:
        figures["search"] = plots.search_heat_map(metrics["search"])
    has_regions = model.task.name in ("classification", "one_class")
    if has_regions and rows is not None and rows.num_features == 2 and not rows.is_sparse:
        x, y, _ = rows.take(np.linspace(0, len(rows) - 1, min(len(rows), DRAWN_ROWS), dtype=int))
        labels = np.array(model.task.labels)[y] if y.ndim == 1 else None
        figures["decision-regions"] = plots.decision_regions(model, x, labels)
    for name, figure in figures.items():
        figure.savefig(folder / f"{name}.png", dpi=120)
