"""A fitted model as one file, for other programs."""

import os
from pathlib import Path

from torchsvm.model.fitted import Model

__all__ = ["export_model", "export_onnx"]


def export_model(model: Model, path: Path) -> None:
    """In LIBSVM's format if the name ends in ``.model``, and otherwise as ONNX."""
    from torchsvm.model.libsvm_file import write_libsvm

    (write_libsvm if path.suffix.lower() == ".model" else export_onnx)(model, path)


def export_onnx(model: Model, path: str | os.PathLike[str]) -> None:
    """It needs the ``onnx`` extra. See `torchsvm.export.graph.write_onnx`."""
    try:
        import onnxscript  # noqa: F401
    except ImportError as error:
        raise ImportError(
            'ONNX export needs onnx and onnxscript. In the torchsvm folder: pip install ".[onnx]"'
        ) from error
    from torchsvm.export.graph import write_onnx

    write_onnx(model, Path(path))
