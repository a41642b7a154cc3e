"""What all pictures share: axes, colours, names and legends."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.text import Text
from matplotlib.ticker import PercentFormatter
from torch import Tensor

INK = "#222222"
MOST_POINTS = 2000  # more would hide the regions
LONGEST_NAME = 24  # characters; longer ones would squeeze the picture


def colours_for(count: int) -> np.ndarray:
    if count > 20:
        return colormaps["turbo"](np.linspace(0.05, 0.95, count))
    return colormaps["tab20"](np.r_[0:20:2, 1:20:2][:count])  # the strong shades first


def short_names(classes: Sequence[Any]) -> list[str]:
    names = map(str, classes)
    return [x if len(x) <= LONGEST_NAME else f"{x[:14]}…{x[15 - LONGEST_NAME :]}" for x in names]


def as_floats(values: Any) -> np.ndarray:
    if isinstance(values, Tensor):
        return values.detach().cpu().double().numpy()
    return np.array(values.toarray() if hasattr(values, "toarray") else values, np.float64)


def new_axes(width: float, height: float) -> Axes:
    return Figure((width, height), dpi=130, layout="constrained").add_subplot()


def figure_of(ax: Axes) -> Figure:
    return ax.figure.figure  # the whole one, if ax is in a subfigure


def label_axes(ax: Axes, x: str, y: str) -> None:
    ax.set_xlabel(x, parse_math=False)
    ax.set_ylabel(y, parse_math=False)


def write_in(ax: Axes, x: int, y: int, text: str, on_dark: bool, size: float) -> Text:
    return ax.text(x, y, text, ha="center", va="center", size=size, c="white" if on_dark else INK)


def colour_bar(
    ax: Axes, image: AxesImage, name: str, is_share: bool = True, **options: Any
) -> None:
    bar = ax.inset_axes((1.03, 0, 0.03, 1))
    ax.figure.colorbar(
        image, cax=bar, label=name, format=PercentFormatter(1) if is_share else None, **options
    )


def legend_of(ax: Axes, entries: Sequence[tuple[Any, str]], **options: Any) -> None:
    # The texts are set afterwards, because a legend leaves out those that start with "_".
    legend = ax.legend([x for x, _ in entries], [""] * len(entries), frameon=False, **options)
    for text, (_, name) in zip(legend.get_texts(), entries, strict=True):
        text.set(text=name, parse_math=False)
