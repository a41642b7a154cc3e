"""Chooses among the forms of rows that a CPU multiplies faster than floats."""

from collections.abc import Iterable
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from torchsvm.nn.kernels import traits_of
from torchsvm.tiles.eight_bit import ByteTiles, FlagTiles, byte_tiles
from torchsvm.tiles.one_hot import OneHotTiles, one_hot_tiles

TERM_BYTES = 24  # 8-bit columns that cost as much as a term of a one-hot row

type CompactTiles = ByteTiles | FlagTiles | OneHotTiles


def compact_tiles(
    kernel: Any, x: Any, like: Tensor, partners: float, may_round: bool
) -> tuple[CompactTiles, Tensor] | None:
    """Tiles and embedded rows, if they would be fast and close. A row meets so many `partners`."""
    if not (traits_of(kernel).form == "gaussian" and like.is_cpu and like.dtype == torch.float32):
        return None
    one_hot = one_hot_tiles(kernel, x, like, partners)
    kinds: Iterable[CompactTiles] = byte_tiles(kernel, x, may_round and one_hot is None)
    if one_hot is not None:
        beats_bytes = TERM_BYTES * one_hot.terms <= x.shape[1]
        kinds = chain([one_hot], kinds) if beats_bytes else chain(kinds, [one_hot])
    for tiles in kinds:
        if (embedded := tiles.embed(x)) is not None:
            return tiles, embedded
    return None
