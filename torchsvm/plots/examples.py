"""Pictures of single words and images."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure

from torchsvm.plots.canvas import colours_for, short_names
from torchsvm.pretrained.images import open_image

MOST_PANELS, WORDS_ACROSS, IMAGES_ACROSS = 24, 4, 6
THUMBNAIL = 256  # pixels


def telling_words(words: Mapping[str, Sequence[Sequence[Any]]]) -> Figure:
    """A panel of ``(word, weight)`` bars for each of the first labels."""
    shown = list(words.items())[:MOST_PANELS]
    figure, axes = _panels(len(shown), WORDS_ACROSS, 2.8, 2.4)
    for ax, (label, pairs), colour in zip(axes, shown, colours_for(len(shown)), strict=True):
        ax.barh(range(len(pairs)), [weight for _, weight in pairs], color=colour)
        ax.set_yticks(range(len(pairs)), short_names([word for word, _ in pairs]), parse_math=False)
        ax.set_title(short_names([label])[0], size=10, parse_math=False)
        ax.tick_params(labelsize=8)
        ax.invert_yaxis()
    return figure


def worst_mistakes(images: Sequence[Any], true: Sequence[Any], predicted: Sequence[Any]) -> Figure:
    """The first of these paths or Pillow images, each with both of its labels."""
    rows = list(zip(images, short_names(true), short_names(predicted), strict=True))[:MOST_PANELS]
    figure, axes = _panels(len(rows), IMAGES_ACROSS, 1.7, 2.0)
    for ax, (source, right, wrong) in zip(axes, rows, strict=True):
        (image := open_image(source, THUMBNAIL)).thumbnail((THUMBNAIL, THUMBNAIL))
        ax.imshow(image)
        ax.set_title(f"{right}\ntaken for {wrong}", size=8, parse_math=False)
        name = os.path.basename(source) if isinstance(source, str | os.PathLike) else ""
        ax.set_xlabel(short_names([name])[0], size=7, parse_math=False)
        ax.set(xticks=[], yticks=[])
    return figure


def _panels(count: int, across: int, width: float, height: float) -> tuple[Figure, list[Any]]:
    if not count:
        raise ValueError("there is nothing to draw")
    across, down = min(count, across), -(-count // across)
    figure = Figure((width * across, height * down), dpi=130, layout="constrained")
    return figure, [figure.add_subplot(down, across, place + 1) for place in range(count)]
