"""Pretrained networks of timm, transformers and sentence-transformers, as backbones."""

from torchsvm.pretrained.loading import load_pretrained
from torchsvm.pretrained.network import Pretrained

__all__ = ["Pretrained", "load_pretrained"]
