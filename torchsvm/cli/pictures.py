"""The pictures of ``--plots``."""

from pathlib import Path
from typing import Any

import numpy as np

from torchsvm import plots
from torchsvm.data import Dataset
from torchsvm.model.fitted import Model

DRAWN_ROWS = 3000  # read, of which the picture draws a random part


def draw(folder: Path, model: Model, metrics: dict[str, Any], rows: Dataset | None) -> None:
    figures = {"training-curves": plots.training_curves(metrics["history"])}
    result: dict[str, Any] = next(
        (metrics[split] for split in ("test", "val", "holdout") if split in metrics), {}
    )
    if "confusion_matrix" in result:
        matrix = np.array(result["confusion_matrix"])
        figures["confusion-matrix"] = plots.confusion_matrix(matrix, model.task.labels)
    if "search" in metrics:
        figures["search"] = plots.search_heat_map(metrics["search"])
    if rows is not None and rows.num_features == 2 and not rows.is_sparse:
        x, y, _ = rows.take(np.linspace(0, len(rows) - 1, min(len(rows), DRAWN_ROWS), dtype=int))
        figures["decision-regions"] = plots.decision_regions(
            model, x, np.array(model.task.labels)[y]
        )
    for name, figure in figures.items():
        figure.savefig(folder / f"{name}.png", dpi=120)
