"""A whole model as an ONNX file: its inputs, the traced graph, and labels out."""

import json
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, compose, helper
from torch import nn

from torchsvm import __version__
from torchsvm.export.builder import INNER, Builder
from torchsvm.export.strings import Preparations, read_terms, read_through
from torchsvm.export.tracing import OPSET, SINGLE, check_size, trace
from torchsvm.files import write_atomically
from torchsvm.model.fitted import Model
from torchsvm.tasks import Classification, OneClass, Regression, Task

LABEL, VALUE = "label", "prediction"
OUTPUTS = (LABEL, "scores", "probabilities")
NETWORK_INPUTS = ("pixel_values", "input_ids", "attention_mask")


def write_onnx(model: Model, path: Path, backbone: nn.Module | None = None) -> list[str]:
    """Write a model that maps raw rows to ``label``, ``scores`` and ``probabilities``; or,
    in regression, to ``prediction``. Return a sentence for each input that has to be prepared.

    It takes one matrix, ``input``; a table with categories or strings has an input for each column.

    Raises:
        ValueError: If the model is over 2 GB, or ONNX cannot express its kernel or backbone.
    """
    check_size(model, backbone)
    schema = model.schema
    front = backbone if schema is None or schema.embedded else None  # with inputs of its own
    body = trace(model, backbone if front is None else None)
    compose.add_prefix_graph(body, INNER, inplace=True)
    proto = helper.make_model_gen_version(
        helper.make_graph([], "torchsvm", [], []),
        opset_imports=[helper.make_opsetid("", OPSET)],
        producer_name="torchsvm",
        producer_version=__version__,
    )
    columns = [column for column in schema.columns if column.is_used] if schema else []
    taken = [VALUE] if isinstance(model.task, Regression) else list(OUTPUTS)
    builder = Builder(proto, columns, [*taken, *NETWORK_INPUTS * (front is not None)])
    raw, preparations = _inputs(builder, model, front, body.input[0].type.tensor_type)
    tables = builder.in_chunks(body, raw)
    kinds = [output.type.tensor_type.elem_type for output in body.output]
    for name, value, kind, width in _outputs(builder, model.task, tables, kinds):
        builder.rename(value, name)
        proto.graph.output.append(helper.make_tensor_value_info(name, kind, ["rows", *width]))
    properties = {"classes": model.task.labels, "columns": [column.name for column in columns]}
    written = {key: json.dumps(value) for key, value in properties.items()}
    for preparation in preparations.values():
        if "tokenizer" in preparation:  # long, and JSON already
            written["tokenizer"] = preparation.pop("tokenizer")
    written |= {"preparation": json.dumps(preparations)} if preparations else {}
    helper.set_model_props(proto, written)
    write_atomically(path, proto.SerializeToString())
    return [f"{names}: {preparation['steps']}" for names, preparation in preparations.items()]


def _inputs(
    builder: Builder, model: Model, front: nn.Module | None, matrix: onnx.TypeProto.Tensor
) -> tuple[str, Preparations]:
    """Declare them, and join them into the `matrix` that the traced graph takes."""
    number, schema = matrix.elem_type, model.schema
    if schema is None and front is not None:
        return read_through(builder, front, model, number)
    if schema is None or not (schema.strings or any(c.categories for c in schema.inputs)):
        return builder.input(SINGLE, number, matrix.shape.dim[1].dim_value), {}
    parts = [builder.read(column, number) for column in schema.inputs]
    terms, preparations = read_terms(builder, schema, number)
    if front is not None:
        features, prepared = read_through(builder, front, model, number)
        parts, preparations = [*parts, features], preparations | prepared
    return builder.add("Concat", *parts, *terms, axis=1), preparations


def _outputs(
    builder: Builder, task: Task, tables: list[str], kinds: list[int]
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
