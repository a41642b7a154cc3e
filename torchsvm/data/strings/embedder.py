"""What the data needs of a pretrained network."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from torchsvm.data.preprocessing import Kind


class Embedder(Protocol):
    """Attributes:
    takes: "text", or "image" for the paths of images.
    width: Of its features.
    fingerprint: Differs between networks whose features do. It is None while one is trained.
    """

    takes: Kind
    width: int
    fingerprint: str | None

    def embed(self, cells: Sequence[str], roughly: bool = False) -> np.ndarray:
        """Float32 features. Training rows are taken `roughly`, which allows short cuts."""
