"""transformers' text and image networks."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from torchsvm.nn.backbones import pooled
from torchsvm.pretrained.images import OPENING
from torchsvm.pretrained.network import Inputs, Pretrained, tensors_of, tokenizing

MOST_TOKENS = 512  # where neither the tokenizer nor the network states a limit
NO_CODE = {"trust_remote_code": False}


@contextmanager
def quiet() -> Iterator[None]:
    """transformers lists the weights of a head that is left out, and draws a bar for each load."""
    logging = transformers.utils.logging
    level = logging.get_verbosity()
    hook = logging.set_tqdm_hook(lambda bar, args, named: bar(*args, **named | {"disable": True}))
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        logging.set_tqdm_hook(hook)


class Network(Pretrained):
    @quiet()
    def __init__(self, name: str) -> None:
        super().__init__()
        self.model, report = transformers.AutoModel.from_pretrained(
            name, dtype=torch.float32, output_loading_info=True, **NO_CODE
        )
        if random := sorted(key for key in report["missing_keys"] if "pooler." not in key):
            raise ValueError(f"it has no weights for {', '.join(random[:3])}")
        if report["missing_keys"]:  # a classifier's checkpoint has no use for it
            self.model.pooler = None
        if (main := self.body.main_input_name) not in ("pixel_values", "input_ids"):
            raise ValueError(f"it takes {main}, not text or images")
        self.takes = "image" if main == "pixel_values" else "text"
        if self.takes == "image":
            self.processor = transformers.AutoImageProcessor.from_pretrained(name, **NO_CODE)
        else:
            self.processor = transformers.AutoTokenizer.from_pretrained(name, **NO_CODE)
            self.processor.pad_token = self.processor.pad_token or self.processor.eos_token
            self.processor.padding_side = "right"  # so that a token's position is its own
            positions = getattr(self.model.config, "max_position_embeddings", MOST_TOKENS)
            self.length = min(self.processor.model_max_length, positions)
        self._finish_loading()

    @property
    def body(self) -> Any:
        """Of a pair such as CLIP's, the image half; of a translator, the encoder."""
        if self.model.config.is_encoder_decoder:
            return self.model.get_encoder()
        return getattr(self.model, "vision_model", self.model)

    def forward(self, **inputs: Tensor) -> Tensor:
        return pooled(self.body(**inputs), inputs.get("attention_mask"))

    def prepare(self, items: Sequence[Any]) -> Inputs:
        if self.takes == "image":
            return {"pixel_values": self.processor(list(items), return_tensors="pt").pixel_values}
        fitting = {"padding": True, "truncation": True, "max_length": self.length}
        texts = [text or " " for text in items]  # some tokenizers add no token of their own
        return tensors_of(self.processor(texts, return_tensors="pt", **fitting))

    def preparation(self) -> dict[str, Any]:
        if self.takes == "text":
            return tokenizing(self.processor, self.length)
        settings = json.loads(self.processor.to_json_string())
        made = f"transformers.{settings['image_processor_type']}(**settings)"
        return {"steps": f"{OPENING} Then apply {made}.", "settings": settings}

    @quiet()
    def save(self, folder: Path) -> None:
        self.model.save_pretrained(folder)
        self.processor.save_pretrained(folder)
