"""sentence-transformers' text networks, which bring their own pooling."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sentence_transformers import SentenceTransformer
from torch import Tensor

from torchsvm.pretrained.network import Inputs, Pretrained, tensors_of, tokenizing
from torchsvm.pretrained.of_transformers import quiet


class Network(Pretrained):
    takes = "text"

    @quiet()
    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = SentenceTransformer(name, device="cpu", trust_remote_code=False).float()
        self.prompt = self.model.prompts.get(self.model.default_prompt_name) or ""
        encoded = self.model.preprocess(["a"], prompt=self.prompt)
        self.constants = {k: v for k, v in encoded.items() if not isinstance(v, Tensor)}
        self._finish_loading()

    def forward(self, **inputs: Tensor) -> Tensor:
        return self.model(inputs | self.constants)["sentence_embedding"]

    def prepare(self, items: Sequence[Any]) -> Inputs:
        # Told that they are text, it never takes a cell for the address of a picture or a sound.
        return tensors_of(self.model.preprocess([{"text": t} for t in items], prompt=self.prompt))

    def preparation(self) -> dict[str, Any]:
        return tokenizing(self.model.tokenizer, self.model.max_seq_length, self.prompt)

    @quiet()
    def save(self, folder: Path) -> None:
        self.model.save(str(folder), create_model_card=False)
