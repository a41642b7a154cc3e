"""How a model fares on labelled rows."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from torchsvm.plots.canvas import (
    INK,
    MOST_POINTS,
    as_floats,
    colour_bar,
    colours_for,
    figure_of,
    label_axes,
    legend_of,
    new_axes,
    short_names,
    write_in,
)

MOST_COUNTED_CLASSES = 30  # beyond, a count no longer fits its cell
MOST_NAMED_CLASSES = 120  # beyond, names along an axis are too small to read


def confusion_matrix(matrix: Any, classes: Sequence[Any], ax: Axes | None = None) -> Figure:
    """Counts with a row for each true class and a column for each predicted one.

    The colour is a count's share of its row, on a square-root scale so that rare errors show.
    """
    counts, size = as_floats(matrix), len(classes)
    if counts.shape != (size, size):
        raise ValueError(f"{size} classes need a {size} x {size} matrix, got {counts.shape}")
    side = min(3.2 + 0.24 * size, 14)
    ax = ax or new_axes(side + 1.2, side)
    shares = counts / counts.sum(1, keepdims=True).clip(min=1e-30)
    image = ax.imshow(shares, cmap="Blues", norm=PowerNorm(0.5, 0, 1), interpolation="nearest")
    colour_bar(ax, image, "share of the true class", ticks=[0, 0.01, 0.1, 0.25, 0.5, 1])
    every = math.ceil(size / MOST_NAMED_CLASSES)
    ticks, names = range(0, size, every), short_names(classes)[::every]
    text: dict[str, Any] = {"parse_math": False, "fontsize": min(10, 700 / len(names))}
    is_crowded = max(map(len, names)) * size > 60
    ax.set_xticks(ticks, names, rotation=90 * is_crowded, **text)
    ax.set_yticks(ticks, names, **text)
    if size <= MOST_COUNTED_CLASSES:
        digits = len(f"{counts.max():.0f}")
        font = min(12, 72 * (side - 1.5) / size / (0.7 * digits + 0.5))
        for (row, column), count in np.ndenumerate(counts):
            if count or size <= 5:
                write_in(ax, column, row, f"{count:.0f}", shares[row, column] > 0.35, font)
    ax.set_title(f"Accuracy {counts.trace() / max(counts.sum(), 1):.1%}")
    label_axes(ax, "predicted", "true")
    return figure_of(ax)


def predictions(
    true: Any, predicted: Any, names: Sequence[Any] = (), ax: Axes | None = None
) -> Figure:
    """Predicted against true numbers. Of several targets, each is drawn in its own deviations."""
    true, predicted = (as_floats(values).reshape(len(values), -1) for values in (true, predicted))
    if true.shape != predicted.shape or not true.size:
        raise ValueError(f"expected equal shapes, got {true.shape} and {predicted.shape}")
    count, ax = true.shape[1], ax or new_axes(5.2, 4.8)
    names, unit = short_names(names or (range(count) if count > 1 else ["value"])), ""
    if count > 1:
        mean, deviation, unit = true.mean(0), true.std(0) + 1e-300, " (standardised)"
        true, predicted = (true - mean) / deviation, (predicted - mean) / deviation
    kept, colours = (
        np.random.default_rng(0).permutation(len(true))[:MOST_POINTS],
        colours_for(count),
    )
    dots = [
        ax.scatter(across, up, s=8, color=colour, alpha=0.5, linewidths=0)
        for across, up, colour in zip(true[kept].T, predicted[kept].T, colours, strict=True)
    ]
    ax.axline((true.mean(), true.mean()), slope=1, color=INK, linewidth=0.8)
    if 1 < count <= MOST_COUNTED_CLASSES:
        legend_of(ax, list(zip(dots, names, strict=True)), loc="upper left")
    name = names[0] if count == 1 else "value"
    label_axes(ax, f"true {name}{unit}", f"predicted {name}{unit}")
    return figure_of(ax)


def label_scores(labels: Sequence[Mapping[str, Any]], ax: Axes | None = None) -> Figure:
    """The precision and recall of the commonest of a report's ``labels`` or ``classes``."""
    shown = sorted(labels, key=lambda entry: -entry["rows"])[:MOST_COUNTED_CLASSES][::-1]
    ax, places = ax or new_axes(6.4, 1.4 + 0.3 * len(shown)), np.arange(len(shown))
    bars = [
        (ax.barh(places + offset, [entry[key] for entry in shown], 0.38), key)
        for key, offset in (("precision", 0.2), ("recall", -0.2))
    ]
    names = zip(short_names([entry["label"] for entry in shown]), shown, strict=True)
    ax.set_yticks(
        places, [f"{name} ({entry['rows']:,})" for name, entry in names], parse_math=False
    )
    ax.set_xlim(0, 1)
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    legend_of(ax, bars, loc="lower left", bbox_to_anchor=(0, 1), ncols=2)
    label_axes(ax, "", "label (rows)")
    return figure_of(ax)


def score_histogram(scores: Any, is_anomaly: Any = None, ax: Axes | None = None) -> Figure:
    """A one-class SVM's decision scores, with any known anomalies apart."""
    scores, ax = as_floats(scores).ravel(), ax or new_axes(6.4, 3.6)
    is_anomaly = np.zeros(len(scores), bool) if is_anomaly is None else as_floats(is_anomaly) > 0
    bins, entries = np.histogram_bin_edges(scores, 50).tolist(), []
    for name, rows in {"normal": ~is_anomaly, "anomaly": is_anomaly}.items():
        if rows.any():
            entries.append((ax.hist(scores[rows], bins, alpha=0.6, log=True)[2], name))
    threshold = ax.axvline(0, color=INK, linewidth=1.2), "threshold"
    legend_of(ax, [*entries[: 2 * bool(is_anomaly.any())], threshold], loc="upper left")
    label_axes(ax, "decision score (outliers are below 0)", "rows")
    return figure_of(ax)
