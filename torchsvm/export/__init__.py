"""A fitted model as one file, for other programs."""

import os
from pathlib import Path

from torch import nn

from torchsvm.importing import import_extra
from torchsvm.model.fitted import Model

__all__ = ["export_model", "export_onnx"]


def export_model(model: Model, path: Path, backbone: nn.Module | None = None) -> list[str]:
    """In LIBSVM's format if the name ends in ``.model``, and otherwise as ONNX.

    It returns a sentence for each input that has to be prepared.
    """
    from torchsvm.model.libsvm_file import write_libsvm

    if path.suffix.lower() != ".model":
        return export_onnx(model, path, backbone)
    if backbone is not None:
        raise ValueError("LIBSVM's format cannot hold a backbone; export it as .onnx")
    write_libsvm(model, path)
    return []


def export_onnx(
    model: Model, path: str | os.PathLike[str], backbone: nn.Module | None = None
) -> list[str]:
    """It needs the ``onnx`` extra. See `torchsvm.export.graph.write_onnx`."""
    import_extra("onnxscript", "onnx", "ONNX export")
    from torchsvm.export.graph import write_onnx

    return write_onnx(model, Path(path), backbone)
