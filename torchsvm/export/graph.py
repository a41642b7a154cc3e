"""What tracing cannot give: text in, labels out, and a loop that bounds the memory."""

import json
import math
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
from torchsvm.tasks import Classification, OneClass, Regression, Task

LABEL, VALUE = "label", "prediction"
OUTPUTS = (LABEL, "scores", "probabilities")
INNER = "torchsvm/"  # keeps the graph's own names apart from a table's
CHUNK_VALUES = 1 << 22  # in the largest tensor of one turn of the loop: 16 MB


def write_onnx(model: Model, path: Path) -> None:
    """Write a model that maps raw rows to ``label``, ``scores`` and ``probabilities``; or,
    in regression, to ``prediction``.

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
    taken = [VALUE] if isinstance(model.task, Regression) else OUTPUTS
    raw = builder.read(columns, body.input[0].type.tensor_type, taken)
    tables = builder.in_chunks(body, raw)
    kinds = [output.type.tensor_type.elem_type for output in body.output]
    for name, value, kind, width in _outputs(builder, model.task, tables, kinds):
        proto.graph.node.append(helper.make_node("Identity", [value], [name]))
        proto.graph.output.append(helper.make_tensor_value_info(name, kind, ["rows", *width]))
    properties = {"classes": model.task.labels, "columns": [column.name for column in columns]}
    helper.set_model_props(proto, {key: json.dumps(value) for key, value in properties.items()})
    write_atomically(path, proto.SerializeToString())


def _outputs(
    builder: "Builder", task: Task, tables: list[str], kinds: list[int]
) -> list[tuple[str, str, int, list[int]]]:
    """Each output's name, value, type, and width if it has columns."""
    scores, width, kind = tables[0], [len(task.labels)], TensorProto.INT64
    first: tuple[str, str, int, list[int]]
    if task.outputs == 1 and not isinstance(task, Classification):
        scores, width = builder.add("Squeeze", scores, [1]), []
    if isinstance(task, Regression):
        return [(VALUE, scores, kinds[0], width)]
    if isinstance(task, Classification):
        labels = np.array(task.labels)
        labels = labels.astype(str).astype(object) if labels.dtype.kind in "UO" else labels
        label = builder.add("Gather", labels, builder.add("ArgMax", scores, axis=1, keepdims=0))
        first = LABEL, label, helper.np_dtype_to_tensor_dtype(labels.dtype), []
    else:
        is_on = builder.add("Greater", scores, builder.add("Cast", np.zeros(()), to=kinds[0]))
        off = np.array(-1 if isinstance(task, OneClass) else 0)
        first = LABEL, builder.add("Where", is_on, np.array(1), off), kind, width
    rest = zip(OUTPUTS[1:], [scores, *tables[1:]], kinds, strict=False)
    return [first, *((*table, width) for table in rest)]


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

    def read(
        self, columns: Sequence[Column], matrix: onnx.TypeProto.Tensor, taken: Sequence[str]
    ) -> str:
        """Declare the inputs, and join them into the `matrix` that the traced graph takes."""
        number = matrix.elem_type
        if not any(column.categories for column in columns):
            return self._input("input", number, matrix.shape.dim[1].dim_value)
        self.model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 2))
        names, vectors = {column.name for column in columns}, []
        for column in columns:
            name = column.name
            while name in ("", *taken) or (name != column.name and name in names):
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
