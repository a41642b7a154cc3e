"""Images as cameras and people save them, in the one form that networks take."""

import os
from typing import Any

import numpy as np

from torchsvm.data.errors import DataError

OPENING = "Turn each image upright by its EXIF tag, lay it over white, and convert it to RGB."
DRAFT_FACTOR = 2  # a JPEG that is decoded this much larger than needed shrinks to the same picture


def open_image(source: Any, side: int | None = None) -> Any:
    """A path or a Pillow image as `OPENING` says. It may shrink, if only a `side` is needed."""
    from PIL import Image, UnidentifiedImageError

    if not isinstance(source, str | os.PathLike):
        return _as_rgb(source)
    try:
        with Image.open(source) as image:
            if side is not None:
                image.draft(None, (DRAFT_FACTOR * side,) * 2)
            return _as_rgb(image)
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        is_unknown = isinstance(error, UnidentifiedImageError)
        cause = "it is damaged, or of a kind that Pillow does not know" if is_unknown else error
        raise DataError(
            f"{source} cannot be read as an image: {cause}. Remove it, or save it again as JPEG "
            "or PNG."
        ) from None


def _as_rgb(image: Any) -> Any:
    from PIL import Image, ImageOps

    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # converting would cut every shade above 255
        shades = np.nan_to_num(np.asarray(image, np.float32))
        is_unit = image.mode == "F" and shades.max() <= 1
        is_deep = image.mode.startswith("I;16") or shades.max() > 255
        white = 1 if is_unit else max(65535, shades.max()) if is_deep else 255
        image = Image.fromarray((shades.clip(0) * (255 / white)).round().astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")
