"""The inputs that are no numbers in a table: a text's terms, and what a backbone takes."""

from typing import Any

import torch
from onnx import TensorProto, compose
from torch import Tensor, nn

from torchsvm.data.schema import Column, Schema
from torchsvm.data.strings.terms import HASHES, LETTER_RUNS, LETTERS, UNKNOWN, WORD, decoded
from torchsvm.export.builder import INNER, Builder
from torchsvm.export.tracing import trace_backbone
from torchsvm.model.fitted import Model
from torchsvm.pretrained import Pretrained

Preparations = dict[str, dict[str, Any]]  # by the inputs' names


def read_terms(builder: Builder, schema: Schema, number: int) -> tuple[list[str], Preparations]:
    """For each text column, its terms' places as `StringEncoding` takes them."""
    matrices, preparations, first = [], {}, 1
    for column in schema.counted:
        terms = builder.input(
            builder.name_for(column), TensorProto.STRING, f"terms of {column.name}"
        )
        signed = builder.add("MurmurHash3", terms, domain="com.microsoft", seed=0, positive=0)
        whole = builder.add("Abs", builder.add("Cast", signed, to=TensorProto.INT64))
        is_padding = builder.add("Equal", whole, [0])  # the hash of ""
        hashes = builder.add("Where", is_padding, [-1], builder.add("Mod", whole, [HASHES]))
        places = range(first, first := first + column.width)
        keys = decoded(column)[0].tolist()
        known = {"keys_int64s": [-1, *keys], "values_int64s": [0, *places]}
        other = places[-1] * (keys[-1] == UNKNOWN)
        found = builder.add(
            "LabelEncoder", hashes, domain="ai.onnx.ml", default_int64=other, **known
        )
        padded = builder.add("Pad", found, [0, 0, 0, 1])  # a matrix of no columns has no shape
        matrices.append(builder.add("Cast", padded, to=number))
        preparations[terms] = _splitting(column)
    return matrices, preparations


def read_through(
    builder: Builder, backbone: nn.Module, model: Model, number: int
) -> tuple[str, Preparations]:
    """The features of a backbone that has inputs of its own."""
    examples = backbone.examples() if isinstance(backbone, Pretrained) else _examples(model)
    graph = compose.add_prefix_graph(
        trace_backbone(backbone, examples), f"{INNER}backbone/", inplace=True
    )
    for name, inner in zip(examples, graph.input, strict=True):
        declared = inner.type.tensor_type
        axes = (axis.dim_value or "tokens" for axis in declared.shape.dim[1:])
        builder.rename(builder.input(name, declared.elem_type, *axes), inner.name)
    builder.graph.node.extend(graph.node)
    builder.graph.initializer.extend(graph.initializer)
    features = builder.add("Cast", graph.output[0].name, to=number)
    if isinstance(backbone, Pretrained):
        return features, {", ".join(examples): backbone.preparation()}
    return features, {}


def _examples(model: Model) -> dict[str, Tensor]:
    if "inputs" not in model.about:
        raise ValueError(
            "this run does not say what its datamodule's inputs look like; fit it again, or use "
            "torch.onnx.export(load_network(run), ...)"
        )
    return {
        name: torch.ones(2, *shape, dtype=getattr(torch, kind))
        for name, (shape, kind) in model.about["inputs"].items()
    }


def _splitting(column: Column) -> dict[str, Any]:
    start = "Normalise each text to NFKC and case-fold it."
    end = 'Pad the rows with "".'
    if column.unit == LETTERS:
        runs = f"CountVectorizer(analyzer='char_wb', ngram_range={LETTER_RUNS})"
        return {"steps": f"{start} List its runs of letters as scikit-learn's {runs} does. {end}"}
    terms = "List every match of the pattern, then each two neighbours with a space between."
    return {"steps": f"{start} {terms} {end}", "pattern": WORD}
