"""The regions of a model of two features."""

from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from torch import Tensor

from torchsvm.model.fitted import Model
from torchsvm.nn.svm import KernelBasis
from torchsvm.plots.canvas import (
    INK,
    MOST_POINTS,
    as_floats,
    colours_for,
    figure_of,
    label_axes,
    legend_of,
    new_axes,
    short_names,
)
from torchsvm.tasks import Classification, OneClass

GRID_SIDE = 300  # about a point for every two pixels
MOST_NAMED_COLOURS = 40  # two columns of a legend
ON_MARGIN = 1.05  # a solver stops with its support vectors near the margin, not on it


def decision_regions(model: Any, X: Any, y: Any = None, ax: Axes | None = None) -> Figure:
    """The regions, margins and support vectors of a model of two features.

    Args:
        model: A fitted classifier or `OneClassSVM`, or its `Model`.
        X: ``(n, 2)`` rows, encoded if the model has a schema. At most 2,000 are drawn.
        y: Their labels. A one-class SVM gives its own.
        ax: Where to draw.
    """
    fitted = getattr(model, "model_", model)
    if not isinstance(fitted, Model):
        raise ValueError(f"decision_regions needs a fitted torchsvm model, got {model!r}")
    if not isinstance(fitted.task, Classification | OneClass):
        raise ValueError(f"decision_regions cannot draw a model of the task {fitted.task.name}")
    names = fitted.task.labels if isinstance(fitted.task, Classification) else ["inlier", "outlier"]
    points, indices = _checked_rows(fitted, X, y)
    kept = np.random.default_rng(0).permutation(len(points))[:MOST_POINTS]
    points, indices = points[kept], indices[kept]
    ax = ax or new_axes(7.2, 4.8)
    colours = colours_for(len(names))
    _draw_regions(ax, fitted, points, colours)
    size = float(np.clip(5000 / len(points), 5, 22))
    across, up = points.T
    ax.scatter(across, up, s=size, c=colours[indices], edgecolors="white", linewidths=0.3, zorder=3)
    is_ringed, ring_name = _ringed(fitted, points, indices)
    ring: dict[str, Any] = {"facecolors": "none", "edgecolors": INK, "linewidths": size**0.5 / 7}
    entries: list[tuple[Any, str]] = []
    if len(colours) <= MOST_NAMED_COLOURS:
        dots = [Line2D([], [], marker="o", linestyle="", color=colour) for colour in colours]
        entries += zip(dots, short_names(names), strict=True)
    entries += [
        (Line2D([], [], color=INK, linewidth=1.2), "boundary"),
        *[(Line2D([], [], color=INK, linewidth=0.8, linestyle="--"), "margin")] * (y is not None),
        (ax.scatter(across[is_ringed], up[is_ringed], s=3 * size, **ring), ring_name),
    ]
    legend_of(ax, entries, loc="upper left", bbox_to_anchor=(1, 1), ncols=1 + len(entries) // 21)
    label_axes(ax, *_feature_names(fitted))
    return figure_of(ax)


def _checked_rows(fitted: Model, X: Any, y: Any) -> tuple[np.ndarray, np.ndarray]:
    """The points and their class indices."""
    if (width := fitted.svm.in_features) != 2:
        raise ValueError(f"decision_regions needs a model of 2 features, but this one has {width}")
    if isinstance(fitted.task, OneClass):
        return as_floats(X), fitted.predict(as_floats(X))[:, 0].numpy(force=True)
    points, labels = as_floats(X), y.tolist() if hasattr(y, "tolist") else list(y)
    if not labels or points.shape != (len(labels), 2):
        raise ValueError(f"X must be (n, 2) with n labels, got {points.shape} and {len(labels)}")
    indices = fitted.task.encode(np.array(labels))
    if (indices < 0).any():
        raise ValueError(
            f"y has the label {labels[indices.argmin()]!r}, which the model does not know"
        )
    return points, indices


def _draw_regions(ax: Axes, fitted: Model, points: np.ndarray, colours: np.ndarray) -> None:
    low, high = points.min(0), points.max(0)
    border = np.where(high > low, 0.08 * (high - low), 1)
    grid = np.meshgrid(*np.linspace(low - border, high + border, GRID_SIDE).T)
    rows = np.stack(grid, -1).reshape(-1, 2)
    parts = [_survey(fitted, part) for part in np.array_split(rows, len(colours))]
    winners, gaps, margins = (
        as_floats(torch.cat(values)).reshape(grid[0].shape) for values in zip(*parts, strict=True)
    )
    for index in np.unique(winners).astype(int):
        colour, edge = [colours[index]], np.where(winners == index, gaps, -gaps)
        ax.contourf(*grid, edge, [0, np.inf], colors=colour, alpha=0.16)
        ax.contour(*grid, edge, [0], colors=INK, linewidths=0.9)
        own = np.ma.masked_where(winners != index, margins)
        ax.contour(*grid, own, [1], colors=colour, linewidths=1, linestyles="--")


def _survey(fitted: Model, rows: np.ndarray) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's class, a gap that falls smoothly to 0 at boundaries, and the class's margin."""
    task, scores = fitted.task, fitted.scores(rows)
    if not isinstance(task, Classification):  # its boundary is its margin
        gaps = task.label_scores(scores)[:, 0].abs().clamp_min(1e-12)
        return task.decide(scores)[:, 0], gaps, torch.zeros_like(gaps)
    best, leaders = task.label_scores(scores).topk(2)
    gaps, winners = best[:, 0] - best[:, 1], leaders[:, 0]
    if task.slots < task.strata:  # votes jump where one of a leader's pair scores crosses 0
        for leader in leaders.T:
            gaps = gaps.minimum(task.in_slots(scores, leader).abs().amin(1))
    return winners, gaps.clamp_min(1e-12), task.margins(scores, winners)


def _ringed(fitted: Model, points: np.ndarray, indices: np.ndarray) -> tuple[np.ndarray, str]:
    """The points that are support vectors or, if the model stores none of them, would be."""
    basis = fitted.svm.basis
    if fitted.support is not None and isinstance(basis, KernelBasis):
        centres = basis.centres.to_dense()
        stored = set(map(tuple, centres.tolist()))
        found = [tuple(x) in stored for x in torch.tensor(points, dtype=centres.dtype).tolist()]
        if any(found):
            return np.array(found), "support vector"
    scores = fitted.scores(points)
    if not isinstance(fitted.task, Classification):
        return indices == 1, "outside the boundary"
    margins = fitted.task.margins(scores, torch.tensor(indices, device=scores.device))
    return as_floats(margins) <= ON_MARGIN, "on or inside the margin"


def _feature_names(fitted: Model) -> list[str]:
    schema = fitted.schema
    if schema is None or not schema.columns:
        return fitted.feature_names or ["feature 1", "feature 2"]
    is_scaled = [column.scale != 1 for column in schema.inputs for _ in range(column.width)]
    pairs = zip(schema.feature_names, is_scaled, strict=True)
    return [f"{name} (standardised)" if scaled else name for name, scaled in pairs]
