"""timm's image networks."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor

from torchsvm.pretrained.images import OPENING
from torchsvm.pretrained.network import Inputs, Pretrained


class Network(Pretrained):
    takes = "image"

    def __init__(self, name: str) -> None:
        super().__init__()
        source = "local-dir" if os.path.isdir(name) else "hf-hub"
        self.model = timm.create_model(f"{source}:{name}", pretrained=True, num_classes=0)
        self.settings = timm.data.resolve_model_data_config(self.model)
        self.transform = timm.data.create_transform(**self.settings)
        self._finish_loading()

    def forward(self, pixel_values: Tensor) -> Tensor:
        return self.model(pixel_values)

    def prepare(self, items: Sequence[Any]) -> Inputs:
        if self.settings["input_size"][0] == 1:
            items = [image.convert("L") for image in items]
        return {"pixel_values": torch.stack(list(map(self.transform, items)))}

    def preparation(self) -> dict[str, Any]:
        steps = ", ".join(map(repr, self.transform.transforms))
        made = "timm.data.create_transform(**settings)"
        return {"steps": f"{OPENING} Then apply {made}: {steps}.", "settings": self.settings}

    def save(self, folder: Path) -> None:
        timm.models.save_for_hf(self.model, folder, safe_serialization=True)
