"""A schema's encoding as a torch module."""

import torch
from torch import Tensor, nn

from torchsvm.data.notation import Notation
from torchsvm.data.options import ReadOptions
from torchsvm.data.schema import Column, Schema
from torchsvm.data.spelling import canonical
from torchsvm.data.strings.terms import UNKNOWN, decoded


class Encoding(nn.Module):
    """`Schema.features` in torch, in the precision of its input."""

    source: Tensor
    category: Tensor
    is_one_hot: Tensor
    fill: Tensor
    shift: Tensor
    scale: Tensor
    missing_codes: Tensor
    used: Tensor

    def __init__(self, schema: Schema, dtype: torch.dtype) -> None:
        super().__init__()
        source, *numbers = map(torch.tensor, schema.recipe)
        codes = Notation(ReadOptions(missing=schema.missing)).missing_numbers
        numbers.append(torch.tensor(list(codes), dtype=dtype))
        names = ("category", "fill", "shift", "scale", "missing_codes")
        for name, values in zip(names, numbers, strict=True):
            self.register_buffer(name, values.to(dtype))
        self.register_buffer("source", source)
        self.register_buffer("is_one_hot", self.category >= 0)
        self.register_buffer("used", torch.tensor(schema.used_columns).long(), persistent=False)

    def forward(self, raw: Tensor) -> Tensor:
        if len(self.used):
            others = raw.index_fill(1, self.used, 0).square().sum(1, keepdim=True).sqrt()
            raw = torch.cat([raw.index_select(1, self.used), others], 1)
        if len(self.source):
            raw = raw.index_select(1, self.source)
            is_missing = raw != raw
            for code in self.missing_codes.to(raw.dtype).unbind():
                is_missing = is_missing | (raw == code)
            numbers = torch.where(is_missing, self.fill.to(raw.dtype), raw)
            is_category = raw == self.category.to(raw.dtype)
            raw = torch.where(self.is_one_hot, is_category.to(raw.dtype), numbers)
        raw = raw - self.shift if len(self.shift) else raw
        return (raw / self.scale if len(self.scale) else raw).float()


class StringEncoding(nn.Module):
    """All features of a table with strings, from one matrix.

    A row holds the raw numbers, any embedding, and then each term's place among all the tf-idf
    features, from 1. Zeros pad it.
    """

    idf: Tensor
    is_unknown: Tensor
    divisors: Tensor

    def __init__(self, schema: Schema, dtype: torch.dtype) -> None:
        super().__init__()
        self.numbers = Encoding(schema, dtype)
        self.register_buffer("divisors", torch.tensor(schema.embedding_divisors))
        self.edges = len(schema.inputs), len(schema.inputs) + schema.embedding_width
        self.widths = [column.width for column in schema.counted]
        idf = [torch.tensor(decoded(column)[1]) for column in schema.counted]
        flags = [torch.tensor(decoded(column)[0] == UNKNOWN) for column in schema.counted]
        self.register_buffer("is_unknown", torch.cat([torch.tensor([False]), *flags]))
        self.register_buffer("idf", torch.cat([torch.zeros(1), *idf]))

    def forward(self, raw: Tensor) -> Tensor:
        first, second = self.edges
        parts = [self.numbers(raw[:, :first])] if first else []
        if self.widths:
            places = raw[:, second:].long()
            counts = self.idf.new_zeros(raw.shape[0], len(self.idf))
            counts = counts.scatter_add(1, places, torch.ones_like(places, dtype=torch.float32))
            damped = counts.clamp_min(1).log() + counts.clamp_max(1)
            values = torch.where(self.is_unknown, counts.sqrt(), damped) * self.idf
            parts += map(nn.functional.normalize, values.split([1, *self.widths], 1)[1:])
        if second > first:
            parts.append(raw[:, first:second].float() / self.divisors)
        return torch.cat(parts, 1)


class RawRows(Encoding):
    """Encodes a training file's columns less the label. Ignored columns may be left out.

    A category is given by its number if the column holds numbers, and else by its index.
    """

    places: Tensor

    def __init__(self, schema: Schema) -> None:
        super().__init__(schema, torch.float64)
        columns = [column for column in schema.columns if column.kind != "label"]
        places = [place for place, column in enumerate(columns) if column.is_used]
        self.register_buffer("places", torch.tensor(places, dtype=torch.int64))
        width = schema.input_width or schema.num_features
        self.widths = sorted({len(places), len(columns)}) if columns else [width]
        values = [value for column in schema.inputs for value in _category_values(column)]
        self.category = torch.tensor(values, dtype=torch.float64)

    def forward(self, raw: Tensor) -> Tensor:
        raw = raw.flatten(1)
        if raw.shape[1] not in self.widths:
            expected = " or ".join(map(str, self.widths))
            raise ValueError(f"the rows have {raw.shape[1]} columns; the run takes {expected}")
        if raw.shape[1] > self.widths[0]:
            raw = raw.index_select(1, self.places)
        return super().forward(raw.to(torch.promote_types(raw.dtype, torch.float32)))


def _category_values(column: Column) -> list[float]:
    values = map(canonical, column.categories)
    numbers = [value for value in values if not isinstance(value, str)]
    return numbers if len(numbers) == column.width else list(range(column.width))
