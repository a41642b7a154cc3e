"""How training and a search went."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle
from matplotlib.ticker import MaxNLocator, PercentFormatter

from torchsvm.plots.canvas import (
    colour_bar,
    figure_of,
    label_axes,
    legend_of,
    new_axes,
    write_in,
)

CURVES = {
    "violation": ("worst violation", "log"),
    "loss": ("loss", "log"),
    "gap": ("duality gap", "log"),
    "movement": ("movement", "log"),
    "solved": ("problems solved", "percent"),
    "val_accuracy": ("validation accuracy", "percent"),
    "val_mse": ("validation MSE", "log"),
    "val_inliers": ("validation inliers", "percent"),
}


def training_curves(history: Sequence[Mapping[str, float]], ax: Axes | None = None) -> Figure:
    """A panel for each figure that the records of `history` hold, against their ``step``."""
    keys = [key for key in CURVES if any(key in record for record in history)]
    if not keys:
        raise ValueError(f"history has no record with any of {', '.join(CURVES)}")
    ax = ax or new_axes(6.4, 0.8 + 1.7 * len(keys))
    figure, place = figure_of(ax), ax.get_subplotspec()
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
        label_axes(panel, "step" if panel is panels[-1] else "", name)
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    figure.align_ylabels(panels)
    return figure


def search_heat_map(candidates: Sequence[Mapping[str, Any]], ax: Axes | None = None) -> Figure:
    """The score of each ``C`` and ``gamma``, which are None where a model has none.

    Candidates with fewer ``folds`` than the most are hatched; the best of the others is framed.
    """
    if not candidates:
        raise ValueError("there are no candidates to draw")
    metric = next(key for key in candidates[0] if key not in ("C", "gamma", "folds"))
    is_share = metric.endswith("accuracy")
    costs = sorted({candidate["C"] for candidate in candidates})
    gammas = sorted({candidate["gamma"] for candidate in candidates}, key=_numbers_first)
    ax = ax or new_axes(max(6, 2.4 + 0.75 * len(costs)), 1.7 + 0.55 * len(gammas))
    cells = [(costs.index(c["C"]), gammas.index(c["gamma"])) for c in candidates]
    scores = np.full((len(gammas), len(costs)), np.nan)
    for (column, row), candidate in zip(cells, candidates, strict=True):
        scores[row, column] = candidate[metric]
    best = max(candidates, key=lambda candidate: (candidate["folds"], candidate[metric]))
    # A few hopeless candidates would otherwise leave all the good ones the same colour.
    lowest, highest = np.nanquantile(scores, [0.25, 1])
    norm = Normalize(min(lowest, highest - 0.005 * abs(highest)), highest)
    image = ax.imshow(scores, cmap="Blues", norm=norm, origin="lower", aspect="auto")
    colour_bar(ax, image, metric, is_share, extend="min")
    frame: dict[str, Any] = {"fill": False, "edgecolor": "darkorange", "linewidth": 3}
    hatch: dict[str, Any] = {"fill": False, "edgecolor": "0.6", "linewidth": 0, "hatch": "///"}
    for (column, row), candidate in zip(cells, candidates, strict=True):
        corner, value = (column - 0.5, row - 0.5), candidate[metric]
        text = write_in(
            ax, column, row, f"{value:.1%}" if is_share else f"{value:.4g}", norm(value) > 0.6, 9
        )
        if candidate is best:
            ax.add_patch(Rectangle(corner, 1, 1, zorder=4, clip_on=False, **frame))
        elif candidate["folds"] < best["folds"]:
            ax.add_patch(Rectangle(corner, 1, 1, **hatch))
            text.set_bbox({"facecolor": image.cmap(norm(value)), "linewidth": 0, "pad": 1.5})
    entries = [(Patch(**frame), "best")]
    if any(candidate["folds"] < best["folds"] for candidate in candidates):
        entries.append((Patch(**hatch), f"dropped before fold {best['folds']}"))
    legend_of(ax, entries, loc="lower left", bbox_to_anchor=(0, 1), ncols=2)
    ax.set_xticks(range(len(costs)), map(_setting, costs) if costs[0] else [""])
    ax.set_yticks(range(len(gammas)), map(_setting, gammas))
    label_axes(ax, "C" if costs[0] else "", "" if gammas == [None] else "gamma")
    return figure_of(ax)


def _numbers_first(gamma: float | str | None) -> tuple[bool, Any]:
    return (True, str(gamma)) if gamma is None or isinstance(gamma, str) else (False, gamma)


def _setting(value: float | str | None) -> str:
    if value is None or isinstance(value, str):
        return value or "linear"
    return f"{float(f'{value:.3g}'):g}"
