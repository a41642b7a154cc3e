"""What tracing cannot give: text in, labels out, and a loop that bounds the memory."""

import json
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, compose, helper, numpy_helper

from torchsvm import __version__
from torchsvm.data.schema import Column
from torchsvm.data.spelling import Lookup
from torchsvm.export.tracing import OPSET, trace
from torchsvm.files import write_atomically
from torchsvm.model.fitted import Model

OUTPUTS = ("label", "scores", "probabilities")
INNER = "torchsvm/"  # keeps the graph's own names apart from a table's
CHUNK_VALUES = 1 << 22  # in the largest tensor of one turn of the loop: 16 MB


def export_onnx(model: Model, path: str | os.PathLike[str]) -> None:
    """Write a model that maps raw rows to ``label``, ``scores`` and ``probabilities``.

    It takes one matrix, ``input``; a table with categories takes a vector for each column.

    Raises:
        ValueError: If the model is over 2 GB, or ONNX cannot express its kernel.
    """
    body = compose.add_prefix_graph(trace(model), INNER, inplace=True)
    proto = helper.make_model_gen_version(
        helper.make_graph([], "torchsvm", [], []),
        opset_imports=[helper.make_opsetid("", OPSET)],
        producer_name="torchsvm",
        producer_version=__version__,
    )
    builder = Builder(proto)
    columns = model.schema.inputs if model.schema else []
    raw = builder.read(columns, body.input[0].type.tensor_type)
    scores, probabilities = builder.in_chunks(body, raw)
    labels = np.array(model.task.labels)
    if labels.dtype.kind in "UO":
        labels = labels.astype(str).astype(object)
    label = builder.add("Gather", labels, builder.add("ArgMax", scores, axis=1, keepdims=0))
    types = [helper.np_dtype_to_tensor_dtype(labels.dtype)]
    types += [output.type.tensor_type.elem_type for output in body.output]
    for name, value, kind in zip(OUTPUTS, (label, scores, probabilities), types, strict=True):
        if name == "probabilities" and model.calibration is None:
            continue
        shape: list[str | int] = ["rows"] if name == "label" else ["rows", len(labels)]
        proto.graph.node.append(helper.make_node("Identity", [value], [name]))
        proto.graph.output.append(helper.make_tensor_value_info(name, kind, shape))
    properties = {"classes": model.task.labels, "columns": [column.name for column in columns]}
    helper.set_model_props(proto, {key: json.dumps(value) for key, value in properties.items()})
    write_atomically(Path(path), proto.SerializeToString())


class Builder:
    """Adds nodes to a model's graph. A value is known by its name."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.model, self.graph = model, model.graph

    def add(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """The result of a new node. Inputs that are not names become constants."""
        names = [x if isinstance(x, str) else self._constant(x) for x in inputs]
        result = f"{INNER}{len(self.graph.node)}"
        self.graph.node.append(helper.make_node(operator, names, [result], **attributes))
        return result

    def read(self, columns: Sequence[Column], matrix: onnx.TypeProto.Tensor) -> str:
        """Declare the inputs, and join them into the `matrix` that the traced graph takes."""
        number = matrix.elem_type
        if not any(column.categories for column in columns):
            return self._input("input", number, matrix.shape.dim[1].dim_value)
        self.model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 2))
        names, vectors = {column.name for column in columns}, []
        for column in columns:
            name = column.name
            while name in ("", *OUTPUTS) or (name != column.name and name in names):
                name += "_"
            vector = self._input(name, TensorProto.STRING if column.categories else number)
            if column.categories:
                vector = self.add("Cast", self._category_index(vector, column), to=number)
            vectors.append(self.add("Unsqueeze", vector, [1]))
        return self.add("Concat", *vectors, axis=1)

    def in_chunks(self, body: onnx.GraphProto, raw: str) -> list[str]:
        """The outputs of `body` for the rows of `raw`, which are padded into equal chunks."""
        rows, width = self.add("Shape", raw, end=1), self.add("Shape", raw, start=1)
        at_least_one = self.add("Max", rows, [1])
        count = self._divide_up(at_least_one, [max(1, CHUNK_VALUES // _values_per_row(body))])
        height = self._divide_up(at_least_one, count)
        spare = self.add("Sub", self.add("Mul", count, height), rows)
        padded = self.add("Pad", raw, self.add("Concat", [0, 0], spare, [0], axis=0))
        chunks = self.add("Reshape", padded, self.add("Concat", count, height, width, axis=0))
        stacks = [f"{output.name}/chunks" for output in body.output]
        self.graph.node.append(
            helper.make_node("Scan", [chunks], stacks, body=body, num_scan_inputs=1)
        )
        return [self.add("Slice", self.add("Flatten", x, axis=2), [0], rows, [0]) for x in stacks]

    def _category_index(self, text: str, column: Column) -> str:
        """ONNX cannot fold spellings as `Lookup` does, so the usual ones are listed."""
        lookup = Lookup(column.categories)
        spellings = {
            f"{space}{spelling}"
            for name in column.categories
            for spelling in (name, name.lower(), name.upper(), name.title(), f"{name}.0")
            for space in ("", " ")
        }
        known = sorted(spelling for spelling in spellings if lookup(spelling) >= 0)
        return self.add(
            "LabelEncoder",
            text,
            domain="ai.onnx.ml",
            keys_strings=known,
            values_int64s=list(map(lookup, known)),
            default_int64=-1,
        )

    def _divide_up(self, dividend: str, divisor: Any) -> str:
        return self.add("Add", self.add("Div", self.add("Sub", dividend, [1]), divisor), [1])

    def _input(self, name: str, kind: int, *width: int) -> str:
        self.graph.input.append(helper.make_tensor_value_info(name, kind, ["rows", *width]))
        return name

    def _constant(self, values: Any) -> str:
        name = f"{INNER}constant{len(self.graph.initializer)}"
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(values), name))
        return name


def _values_per_row(body: onnx.GraphProto) -> int:
    """Of the largest tensor that grows with the rows, whatever the kernel does inside."""
    shapes = (value.type.tensor_type.shape.dim for value in (*body.input, *body.value_info))
    return max(
        math.prod(axis.dim_value or 1 for axis in shape)
        for shape in shapes
        if any(axis.dim_param for axis in shape)
    )
