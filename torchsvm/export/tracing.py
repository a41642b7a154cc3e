"""The numeric part of a model, traced from its own modules."""

import copy
import io
import logging
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from typing import Any

import onnx
import onnxscript.optimizer
import torch
from torch import Tensor, nn

from torchsvm.model.encoding import Encoding, StringEncoding
from torchsvm.model.fitted import Model
from torchsvm.nn.backbones import features_of
from torchsvm.nn.features import RandomFourierFeatures
from torchsvm.nn.svm import FLOAT32_REACH, KernelBasis

OPSET = 18  # the lowest that torch's exporter writes without converting
MAX_BYTES = 2**31 - 2**24  # protobuf's limit, less room for the nodes
CDISTS = torch.ops.aten.cdist.default, torch.ops.aten._cdist_forward.default  # the last under vmap
SINGLE = "input"  # the name of an input that has none
EXAMPLE_TERMS = 5
_EXPORTING = threading.Lock()  # two at once would each restore the other's silence


class Prediction(nn.Module):
    """Raw rows to scores and any probabilities, on a copy of the model."""

    def __init__(self, model: Model, dtype: torch.dtype, backbone: nn.Module | None) -> None:
        super().__init__()
        schema = model.schema
        encoding = StringEncoding if schema and schema.strings else Encoding
        self.encoding = nn.Identity() if schema is None else encoding(schema, dtype)
        self.backbone = nn.Identity() if backbone is None else backbone
        self.svm = copy.deepcopy(model.svm).cpu()
        self.calibration = model.calibration and copy.deepcopy(model.calibration).cpu()
        self.task = model.task
        for module in self.svm.modules():
            for name, values in list(module.named_buffers(recurse=False)):
                setattr(module, name, values.to_dense())

    def forward(self, raw: Tensor) -> tuple[Tensor, ...]:
        scores = self.svm.column_scores(features_of(self.backbone, self.encoding(raw)))
        if self.task.units and self.task.units.are_far:
            return (self.task.label_scores(scores),)
        tables = [self.task.label_scores(scores)]
        if self.calibration is not None:
            tables.append(self.task.probabilities(self.calibration, scores))
        return tuple(table.to(raw.dtype) for table in tables)


class Features(nn.Module):
    """A backbone that takes its inputs in order. One that is called `SINGLE` goes unnamed."""

    def __init__(self, backbone: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.backbone, self.names = backbone, names

    def forward(self, inputs: list[Tensor]) -> Tensor:
        named = dict(zip(self.names, inputs, strict=True))
        return features_of(
            self.backbone, named[SINGLE] if self.names == [SINGLE] else named
        ).float()


def trace(model: Model, backbone: nn.Module | None) -> onnx.GraphProto:
    """A graph from a matrix of raw values, with categories as indices, to the score tables.

    `backbone` is one that takes the encoded rows.
    """
    schema, width, varying = model.schema, model.svm.in_features, [0]
    if schema is not None and schema.columns:
        width = len(schema.inputs) + schema.embedding_width + EXAMPLE_TERMS * bool(schema.counted)
        varying += [1] * bool(schema.counted)
    elif schema is not None:
        width = schema.input_width or schema.num_features
    dtype = torch.float64 if _is_far_from_origin(model) else torch.float32
    culprit = backbone or getattr(model.svm.basis, "kernel", model.svm)
    shapes = dict.fromkeys(varying, torch.export.Dim.DYNAMIC)
    module = Prediction(model, dtype, backbone)
    return _traced(module, torch.zeros(2, width, dtype=dtype), shapes, culprit)


def trace_backbone(backbone: nn.Module, examples: dict[str, Tensor]) -> onnx.GraphProto:
    """From inputs like these to features. Whole numbers are tokens, so their count may vary."""
    shapes = [
        {axis: torch.export.Dim.AUTO for axis in range(1, x.ndim) if not x.is_floating_point()}
        | {0: torch.export.Dim.DYNAMIC}
        for x in examples.values()
    ]
    module = Features(backbone, list(examples))
    return _traced(module, list(examples.values()), shapes, getattr(backbone, "model", backbone))


def _traced(module: nn.Module, example: Any, shapes: Any, culprit: object) -> onnx.GraphProto:
    module = module.eval().requires_grad_(False)
    try:
        with _silence():
            program = torch.export.export(module, (example,), dynamic_shapes=[shapes])
            if any(node.target in CDISTS for node in program.graph.nodes):
                program = program.run_decompositions(dict.fromkeys(CDISTS, _distances))
            # The full optimiser would take constants near 0 or 1 for exactly that.
            result = torch.onnx.export(program, opset_version=OPSET, optimize=False, verbose=False)
            assert result is not None
            onnxscript.optimizer.fold_constants(result.model)
    except Exception as error:  # a custom kernel can fail in any way
        name = type(culprit).__name__
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ValueError(
            f"cannot export {name}: it must use torch operations that ONNX has, and must not "
            f"branch on its input ({reason})"
        ) from error
    onnxscript.optimizer.remove_unused_nodes(result.model)
    for node in result.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, which hold local paths
    return result.model_proto.graph


def _is_far_from_origin(model: Model) -> bool:
    """Whether rounding the input to float32 would lose what the model tells apart."""
    svm, basis = model.svm, model.svm.basis
    if model.schema is not None:  # what it does not shift, it rounds to float32 itself
        return any(abs(x.shift) > FLOAT32_REACH * x.scale for x in model.schema.inputs)
    if svm.coef.dtype != torch.float64 or not len(svm.coef):
        return False
    if isinstance(basis, KernelBasis):
        centres = basis.centres.to_dense()
        far = centres[list(basis.far)]
        return bool((far != far.float()).any()) or bool(
            centres.mean(0).norm() > FLOAT32_REACH * centres.std(0, correction=0).norm()
        )
    # An offset as large as this is there to cancel the input's.
    offset = basis.projection()[1] if isinstance(basis, RandomFourierFeatures) else svm.bias
    return bool(offset.abs().max() > FLOAT32_REACH)


def _distances(x: Tensor, z: Tensor, p: float = 2, compute_mode: int | None = None) -> Tensor:
    """`torch.cdist`, which custom kernels often use and ONNX lacks."""
    return torch.linalg.vector_norm(x.unsqueeze(-2) - z.unsqueeze(-3), p, -1)


def check_size(model: Model, backbone: nn.Module | None) -> None:
    """Sparse centres count as dense, which is how ONNX runtimes hold them."""
    both = nn.ModuleList([model.svm, backbone or nn.Identity()])
    size = sum(x.numel() * x.element_size() for x in (*both.parameters(), *both.buffers()))
    if size > MAX_BYTES:
        raise ValueError(
            f"cannot export: as dense tensors the model takes {size / 2**30:,.1f} GB, and an ONNX "
            "file holds 2 GB. Fit a smaller one with kernel='linear', or with features='nystrom' "
            "and a low n_components."
        )


@contextmanager
def _silence() -> Iterator[None]:
    with _EXPORTING, warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
        disabled = logging.root.manager.disable
        logging.disable(logging.ERROR)
        try:
            yield
        finally:
            logging.disable(disabled)
