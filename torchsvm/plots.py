"""Pictures of a model and its training. They need the ``plot`` extra, but no display.

Each function draws on `ax`, or on a new figure outside pyplot, and returns the figure.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchsvm.model.fitted import Model
from torchsvm.nn.svm import KernelBasis

try:
    from matplotlib import colormaps
    from matplotlib.axes import Axes
    from matplotlib.colors import Normalize, PowerNorm
    from matplotlib.figure import Figure
    from matplotlib.image import AxesImage
    from matplotlib.lines import Line2D
    from matplotlib.patches import Patch, Rectangle
    from matplotlib.text import Text
    from matplotlib.ticker import MaxNLocator, PercentFormatter
except ImportError as error:
    raise ImportError(
        'Pictures need matplotlib. In the torchsvm folder: pip install ".[plot]"'
    ) from error

INK = "#222222"
GRID_SIDE = 300  # about a point for every two pixels
MOST_POINTS = 2000  # more would hide the regions
MOST_NAMED_COLOURS = 40  # two columns of a legend
MOST_COUNTED_CLASSES = 30  # beyond, a count no longer fits its cell
MOST_NAMED_CLASSES = 120  # beyond, names along an axis are too small to read
LONGEST_NAME = 24  # characters; longer ones would squeeze the picture
ON_MARGIN = 1.05  # a solver stops with its support vectors near the margin, not on it
CURVES = {
    "violation": ("worst violation", "log"),
    "loss": ("loss", "log"),
    "movement": ("movement", "log"),
    "solved": ("problems solved", "percent"),
    "val_accuracy": ("validation accuracy", "percent"),
}


def decision_regions(model: Any, X: Any, y: Any, ax: Axes | None = None) -> Figure:
    """The regions, margins and support vectors of a model of two features.

    Args:
        model: A fitted `SVC` or a `Model`.
        X: ``(n, 2)`` rows, encoded if the model has a schema. At most 2,000 are drawn.
        y: Their labels.
        ax: Where to draw.
    """
    fitted = getattr(model, "classifier_", model)
    if not isinstance(fitted, Model):
        raise ValueError(f"decision_regions needs a fitted torchsvm model, got {model!r}")
    points, indices = _checked_rows(fitted, X, y)
    kept = np.random.default_rng(0).permutation(len(points))[:MOST_POINTS]
    points, indices = points[kept], indices[kept]
    ax = ax or _new_axes(7.2, 4.8)
    colours = _colours(len(fitted.task.labels))
    _draw_regions(ax, fitted, points, colours)
    size = float(np.clip(5000 / len(points), 5, 22))
    across, up = points.T
    ax.scatter(across, up, s=size, c=colours[indices], edgecolors="white", linewidths=0.3, zorder=3)
    is_ringed, ring_name = _ringed(fitted, points, indices)
    ring: dict[str, Any] = {"facecolors": "none", "edgecolors": INK, "linewidths": size**0.5 / 7}
    entries: list[tuple[Any, str]] = []
    if len(colours) <= MOST_NAMED_COLOURS:
        dots = [Line2D([], [], marker="o", linestyle="", color=colour) for colour in colours]
        entries += zip(dots, _names(fitted.task.labels), strict=True)
    entries += [
        (Line2D([], [], color=INK, linewidth=1.2), "boundary"),
        (Line2D([], [], color=INK, linewidth=0.8, linestyle="--"), "margin"),
        (ax.scatter(across[is_ringed], up[is_ringed], s=3 * size, **ring), ring_name),
    ]
    _legend(ax, entries, loc="upper left", bbox_to_anchor=(1, 1), ncols=1 + len(entries) // 21)
    _label(ax, *_feature_names(fitted))
    return _figure(ax)


def training_curves(history: Sequence[Mapping[str, float]], ax: Axes | None = None) -> Figure:
    """A panel for each figure that the records of `history` hold, against their ``step``."""
    keys = [key for key in CURVES if any(key in record for record in history)]
    if not keys:
        raise ValueError(f"history has no record with any of {', '.join(CURVES)}")
    ax = ax or _new_axes(6.4, 0.8 + 1.7 * len(keys))
    figure, place = _figure(ax), ax.get_subplotspec()
    panels = [ax]
    if len(keys) > 1:
        if place is None:
            raise ValueError("several curves need an ax that is a subplot, which they divide")
        cells = place.subgridspec(len(keys), 1)
        ax.set_subplotspec(cells[0])
        panels += [ax.figure.add_subplot(cells[row], sharex=ax) for row in range(1, len(keys))]
    for panel, key in zip(panels, keys, strict=True):
        name, scale = CURVES[key]
        steps, values = np.array([(r["step"], r[key]) for r in history if key in r]).T
        panel.plot(steps, values, marker="o" if len(steps) < 30 else "", markersize=3)
        if scale == "percent":
            panel.yaxis.set_major_formatter(PercentFormatter(1))
        elif (values > 0).any():
            panel.set_yscale("log", nonpositive="mask")
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
        panel.tick_params(labelbottom=panel is panels[-1])
        _label(panel, "step" if panel is panels[-1] else "", name)
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    figure.align_ylabels(panels)
    return figure


def confusion_matrix(matrix: Any, classes: Sequence[Any], ax: Axes | None = None) -> Figure:
    """Counts with a row for each true class and a column for each predicted one.

    The colour is a count's share of its row, on a square-root scale so that rare errors show.
    """
    counts, size = _array(matrix), len(classes)
    if counts.shape != (size, size):
        raise ValueError(f"{size} classes need a {size} x {size} matrix, got {counts.shape}")
    side = min(3.2 + 0.24 * size, 14)
    ax = ax or _new_axes(side + 1.2, side)
    shares = counts / counts.sum(1, keepdims=True).clip(min=1e-30)
    image = ax.imshow(shares, cmap="Blues", norm=PowerNorm(0.5, 0, 1), interpolation="nearest")
    _colour_bar(ax, image, "share of the true class", ticks=[0, 0.01, 0.1, 0.25, 0.5, 1])
    every = math.ceil(size / MOST_NAMED_CLASSES)
    ticks, names = range(0, size, every), _names(classes)[::every]
    text: dict[str, Any] = {"parse_math": False, "fontsize": min(10, 700 / len(names))}
    is_crowded = max(map(len, names)) * size > 60
    ax.set_xticks(ticks, names, rotation=90 * is_crowded, **text)
    ax.set_yticks(ticks, names, **text)
    if size <= MOST_COUNTED_CLASSES:
        digits = len(f"{counts.max():.0f}")
        font = min(12, 72 * (side - 1.5) / size / (0.7 * digits + 0.5))
        for (row, column), count in np.ndenumerate(counts):
            if count or size <= 5:
                _write(ax, column, row, f"{count:.0f}", shares[row, column] > 0.35, font)
    ax.set_title(f"Accuracy {counts.trace() / max(counts.sum(), 1):.1%}")
    _label(ax, "predicted", "true")
    return _figure(ax)


def search_heat_map(candidates: Sequence[Mapping[str, Any]], ax: Axes | None = None) -> Figure:
    """The ``accuracy`` of each ``C`` and ``gamma``, which is None for the linear kernel.

    Candidates with fewer ``folds`` than the most are hatched; the best of the others is framed.
    """
    if not candidates:
        raise ValueError("there are no candidates to draw")
    costs = sorted({candidate["C"] for candidate in candidates})
    gammas = sorted({candidate["gamma"] for candidate in candidates}, key=_numbers_first)
    ax = ax or _new_axes(max(6, 2.4 + 0.75 * len(costs)), 1.7 + 0.55 * len(gammas))
    cells = [(costs.index(c["C"]), gammas.index(c["gamma"])) for c in candidates]
    accuracy = np.full((len(gammas), len(costs)), np.nan)
    for (column, row), candidate in zip(cells, candidates, strict=True):
        accuracy[row, column] = candidate["accuracy"]
    best = max(candidates, key=lambda candidate: (candidate["folds"], candidate["accuracy"]))
    # A few hopeless candidates would otherwise leave all the good ones the same colour.
    lowest, highest = np.nanquantile(accuracy, [0.25, 1])
    norm = Normalize(min(lowest, highest - 0.005), highest)
    image = ax.imshow(accuracy, cmap="Blues", norm=norm, origin="lower", aspect="auto")
    _colour_bar(ax, image, "accuracy", extend="min")
    frame: dict[str, Any] = {"fill": False, "edgecolor": "darkorange", "linewidth": 3}
    hatch: dict[str, Any] = {"fill": False, "edgecolor": "0.6", "linewidth": 0, "hatch": "///"}
    for (column, row), candidate in zip(cells, candidates, strict=True):
        corner, value = (column - 0.5, row - 0.5), candidate["accuracy"]
        text = _write(ax, column, row, f"{value:.1%}", norm(value) > 0.6, 9)
        if candidate is best:
            ax.add_patch(Rectangle(corner, 1, 1, zorder=4, clip_on=False, **frame))
        elif candidate["folds"] < best["folds"]:
            ax.add_patch(Rectangle(corner, 1, 1, **hatch))
            text.set_bbox({"facecolor": image.cmap(norm(value)), "linewidth": 0, "pad": 1.5})
    entries = [(Patch(**frame), "best")]
    if any(candidate["folds"] < best["folds"] for candidate in candidates):
        entries.append((Patch(**hatch), f"dropped before fold {best['folds']}"))
    _legend(ax, entries, loc="lower left", bbox_to_anchor=(0, 1), ncols=2)
    ax.set_xticks(range(len(costs)), map(_setting, costs))
    ax.set_yticks(range(len(gammas)), map(_setting, gammas))
    _label(ax, "C", "" if gammas == [None] else "gamma")
    return _figure(ax)


def _checked_rows(fitted: Model, X: Any, y: Any) -> tuple[np.ndarray, np.ndarray]:
    """The points and their class indices."""
    if (width := fitted.svm.in_features) != 2:
        raise ValueError(f"decision_regions needs a model of 2 features, but this one has {width}")
    points, labels = _array(X), y.tolist() if hasattr(y, "tolist") else list(y)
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
        _array(torch.cat(values)).reshape(grid[0].shape) for values in zip(*parts, strict=True)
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
    margins = fitted.task.margins(scores, torch.tensor(indices, device=scores.device))
    return _array(margins) <= ON_MARGIN, "on or inside the margin"


def _feature_names(fitted: Model) -> list[str]:
    schema = fitted.schema
    if schema is None or not schema.columns:
        return fitted.feature_names or ["feature 1", "feature 2"]
    is_scaled = [column.scale != 1 for column in schema.inputs for _ in range(column.width)]
    pairs = zip(schema.feature_names, is_scaled, strict=True)
    return [f"{name} (standardised)" if scaled else name for name, scaled in pairs]


def _colours(count: int) -> np.ndarray:
    if count > 20:
        return colormaps["turbo"](np.linspace(0.05, 0.95, count))
    return colormaps["tab20"](np.r_[0:20:2, 1:20:2][:count])  # the strong shades first


def _names(classes: Sequence[Any]) -> list[str]:
    names = map(str, classes)
    return [x if len(x) <= LONGEST_NAME else f"{x[:14]}…{x[15 - LONGEST_NAME :]}" for x in names]


def _numbers_first(gamma: float | str | None) -> tuple[bool, Any]:
    return (True, str(gamma)) if gamma is None or isinstance(gamma, str) else (False, gamma)


def _setting(value: float | str | None) -> str:
    if value is None or isinstance(value, str):
        return value or "linear"
    return f"{float(f'{value:.3g}'):g}"


def _array(values: Any) -> np.ndarray:
    if isinstance(values, Tensor):
        return values.detach().cpu().double().numpy()
    return np.array(values.toarray() if hasattr(values, "toarray") else values, np.float64)


def _new_axes(width: float, height: float) -> Axes:
    return Figure((width, height), dpi=130, layout="constrained").add_subplot()


def _figure(ax: Axes) -> Figure:
    return ax.figure.figure  # the whole one, if ax is in a subfigure


def _label(ax: Axes, x: str, y: str) -> None:
    ax.set_xlabel(x, parse_math=False)
    ax.set_ylabel(y, parse_math=False)


def _write(ax: Axes, x: int, y: int, text: str, on_dark: bool, size: float) -> Text:
    return ax.text(x, y, text, ha="center", va="center", size=size, c="white" if on_dark else INK)


def _colour_bar(ax: Axes, image: AxesImage, name: str, **options: Any) -> None:
    bar = ax.inset_axes((1.03, 0, 0.03, 1))
    ax.figure.colorbar(image, cax=bar, label=name, format=PercentFormatter(1), **options)


def _legend(ax: Axes, entries: Sequence[tuple[Any, str]], **options: Any) -> None:
    # The texts are set afterwards, because a legend leaves out those that start with "_".
    legend = ax.legend([x for x, _ in entries], [""] * len(entries), frameon=False, **options)
    for text, (_, name) in zip(legend.get_texts(), entries, strict=True):
        text.set(text=name, parse_math=False)
