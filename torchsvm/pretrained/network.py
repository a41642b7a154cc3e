"""What the libraries' networks have in common: from texts or images to features."""

import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from torchsvm.data.errors import DataError
from torchsvm.data.prefetch import map_ahead
from torchsvm.data.preprocessing import Kind
from torchsvm.files import folder_checksum
from torchsvm.linalg import full_precision, has_fast_bfloat16, keep_tiles_in_the_heap
from torchsvm.nn.backbones import evaluating
from torchsvm.pretrained.images import open_image

Inputs = dict[str, Tensor]
# On a CPU, activations then stay in the cache. Texts are counted in characters.
IMAGES_AT_ONCE, CHARACTERS_AT_ONCE, GPU_FACTOR = 8, 4096, 16
LONGEST_TEXT, SHORTEST_TEXT = 2048, 16  # as they count there; a tokenizer cuts and pads them
PROBED_ROWS = 16
MOST_ROUNDING = 0.1  # of the distances between rows; it adds a hundredth to their squares


class Pretrained(nn.Module, ABC):
    """Attributes:
    takes: "text", or "image".
    width: Of its features.
    fingerprint: Set by `freeze`, so that its features are kept.
    """

    takes: Kind
    width: int
    fingerprint: str | None = None
    model: Any
    side: int  # of the images that it takes
    _may_round: bool | None = False  # None until a probe has told

    @abstractmethod
    def prepare(self, items: Sequence[Any]) -> Inputs:
        """`forward`'s arguments for texts, or for RGB images."""

    @abstractmethod
    def preparation(self) -> dict[str, Any]:
        """What `prepare` does, as JSON values."""

    @abstractmethod
    def save(self, folder: Path) -> None:
        """In its library's own format, with all that loading it needs."""

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def train(self, mode: bool = True) -> Self:
        """Batch normalisation keeps its statistics. New ones would change every feature at once."""
        super().train(mode)
        for layer in self.modules():
            if getattr(layer, "track_running_stats", False):
                layer.training = False
        return self

    def examples(self) -> Inputs:
        """Two rows of input."""
        if self.takes == "text":
            return self.prepare(["a few words of text", "and fewer"])
        from PIL import Image

        return self.prepare([Image.new("RGB", (64, 64), shade) for shade in ("red", "white")])

    def freeze(self, may_round: bool) -> None:
        """Promise that the weights stay as they are. It `may_round` training rows to bfloat16."""
        self._may_round = None if may_round and has_fast_bfloat16(self.device) else False
        with tempfile.TemporaryDirectory() as folder:
            self.save(Path(folder))
            self.fingerprint = f"{folder_checksum(Path(folder))} {may_round}"

    def thaw(self) -> None:
        """Get ready to be trained. DDP refuses weights that play no part, so those stay fixed."""
        self.fingerprint, self._may_round = None, False
        examples = {name: value.to(self.device) for name, value in self.examples().items()}
        weights = [weight for weight in self.parameters() if weight.requires_grad]
        slopes = torch.autograd.grad(self.eval()(**examples).sum(), weights, allow_unused=True)
        for weight, slope in zip(weights, slopes, strict=True):
            weight.requires_grad_(slope is not None)
        self.train()

    def inputs(self, cells: Sequence[Any], augment: Callable[[Any], Any] | None = None) -> Inputs:
        """`prepare` for a table's cells."""
        items = self._opened(cells, roughly=False)
        return self.prepare(items if augment is None else list(map(augment, items)))

    def embed(self, cells: Sequence[Any], roughly: bool = False) -> np.ndarray:
        if roughly and self._may_round is None and len(cells) >= 4 * PROBED_ROWS:
            probed = cells[:: len(cells) // PROBED_ROWS]
            exact, rounded = (self._embed(probed, False, half) for half in (False, True))
            spread = np.linalg.norm(exact - exact.mean(0))
            self._may_round = bool(np.linalg.norm(rounded - exact) < MOST_ROUNDING * spread)
        features = self._embed(cells, roughly, roughly and bool(self._may_round))
        for row in np.flatnonzero(~np.isfinite(features).all(1))[:1].tolist():
            raise DataError(f"The network gives NaN or infinite features for {cells[row]!r:.200}.")
        return features

    def _embed(self, cells: Sequence[Any], roughly: bool, is_half: bool) -> np.ndarray:
        keep_tiles_in_the_heap()
        device, features = self.device, np.empty((len(cells), self.width), np.float32)
        batches = list(self._batches(cells))
        read = partial(self._opened, roughly=roughly)
        opened = map_ahead(
            read, ([cells[i] for i in rows] for rows in batches), torch.get_num_threads()
        )
        with closing(opened), evaluating(self), full_precision(device):
            for rows, items in zip(batches, opened, strict=True):
                inputs = {name: value.to(device) for name, value in self.prepare(items).items()}
                with torch.autocast(device.type, torch.bfloat16, enabled=is_half):
                    features[rows] = self(**inputs).float().numpy(force=True)
        return features

    def _opened(self, cells: Sequence[Any], roughly: bool) -> list[Any]:
        if self.takes == "text":
            return list(cells)
        return [open_image(cell, self.side if roughly else None) for cell in cells]

    def _batches(self, cells: Sequence[Any]) -> Iterator[np.ndarray]:
        """Texts of like length go together, since a batch is padded to its longest."""
        factor, start = 1 if self.device.type == "cpu" else GPU_FACTOR, 0
        if self.takes == "text":
            sizes = np.clip([len(cell) for cell in cells], SHORTEST_TEXT, LONGEST_TEXT)
            order, counts = np.argsort(-sizes, kind="stable"), CHARACTERS_AT_ONCE // sizes
        else:
            order, counts = np.arange(len(cells)), np.full(len(cells), IMAGES_AT_ONCE)
        while start < len(cells):
            count = factor * int(counts[order[start]])
            yield order[start : start + count]
            start += count

    @torch.no_grad()
    def _finish_loading(self) -> None:
        self.eval()
        examples = self.examples()
        if self.takes == "image":
            self.side = max(examples["pixel_values"].shape[2:])
            self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.width = self(**examples).shape[1]


def tensors_of(encoded: Any) -> Inputs:
    """Without the token types, which are all zero for a single text, as they are by default."""
    return {k: v for k, v in encoded.items() if isinstance(v, Tensor) and k != "token_type_ids"}


def tokenizing(tokenizer: Any, length: int, prefix: str = "") -> dict[str, Any]:
    """`Pretrained.preparation` for text."""
    steps = f"Put {prefix!r} before each text. " * bool(prefix) + (
        f"Tokenize the texts, cut each to {length} tokens, and pad them to the longest with the id "
        f"{tokenizer.pad_token_id}, where attention_mask is 0."
    )
    described = {"steps": steps, "max_length": length, "pad_id": tokenizer.pad_token_id}
    if hasattr(tokenizer, "backend_tokenizer"):
        own = type(tokenizer.backend_tokenizer).from_str(tokenizer.backend_tokenizer.to_str())
        own.enable_truncation(length)
        own.enable_padding(pad_id=tokenizer.pad_token_id, pad_token=tokenizer.pad_token)
        described["steps"] += (
            " tokenizers.Tokenizer.from_str, of the file's tokenizer, does all that."
        )
        described["tokenizer"] = own.to_str()
    return described
