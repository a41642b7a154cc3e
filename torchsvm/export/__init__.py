"""A fitted model as one ONNX file. It needs the ``onnx`` extra."""

try:
    import onnxscript  # noqa: F401
except ImportError as error:
    raise ImportError(
        'ONNX export needs onnx and onnxscript. In the torchsvm folder: pip install ".[onnx]"'
    ) from error

from torchsvm.export.graph import export_onnx

__all__ = ["export_onnx"]
