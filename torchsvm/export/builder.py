"""The nodes that tracing cannot give: categories in, and a loop that bounds the memory."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from torchsvm.data.schema import Column
from torchsvm.data.spelling import Lookup

INNER = "torchsvm/"  # keeps the graph's own names apart from a table's
CHUNK_VALUES = 1 << 22  # in the largest tensor of one turn of the loop: 16 MB
DOMAINS = {"ai.onnx.ml": 2, "com.microsoft": 1}  # with their versions


class Builder:
    """Adds nodes to a model's graph. A value is known by its name."""

    def __init__(
        self, model: onnx.ModelProto, columns: Sequence[Column], taken: Sequence[str]
    ) -> None:
        """No column's input gets one of the `taken` names."""
        self.model, self.graph = model, model.graph
        self.column_names, self.taken = {column.name for column in columns}, taken

    def add(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """The result of a new node. Inputs that are not names become constants."""
        names = [x if isinstance(x, str) else self._constant(x) for x in inputs]
        result = f"{INNER}{len(self.graph.node)}"
        self.graph.node.append(helper.make_node(operator, names, [result], **attributes))
        if (domain := attributes.get("domain", "")) not in [
            x.domain for x in self.model.opset_import
        ]:
            self.model.opset_import.append(helper.make_opsetid(domain, DOMAINS[domain]))
        return result

    def rename(self, value: str, name: str) -> None:
        self.graph.node.append(helper.make_node("Identity", [value], [name]))

    def name_for(self, column: Column) -> str:
        name = column.name
        while name in ("", *self.taken) or (name != column.name and name in self.column_names):
            name += "_"
        return name

    def read(self, column: Column, number: int) -> str:
        """Declare its input, and give that as one column of a matrix."""
        vector = self.input(
            self.name_for(column), TensorProto.STRING if column.categories else number
        )
        if column.categories:
            vector = self.add("Cast", self._category_index(vector, column), to=number)
        return self.add("Unsqueeze", vector, [1])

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

    def input(self, name: str, kind: int, *width: int | str) -> str:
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
