"""What a reader is told: the user's options, and what is already known of the input."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from torchsvm.data.options import ReadOptions
from torchsvm.data.schema import Schema
from torchsvm.data.spelling import Lookup, fold_name


@dataclass(frozen=True)
class ReadRequest(ReadOptions):
    names: Sequence[str] = ()  # columns that a table is expected to have
    schema: Schema | None = None  # None in training
    partition: Mapping[str, str | None] = field(default_factory=dict)  # of the file being read

    @classmethod
    def for_training(cls, options: ReadOptions) -> "ReadRequest":
        names = [options.target] if isinstance(options.target, str) else []
        return cls(**vars(options), names=names)

    @classmethod
    def after_training(cls, options: ReadOptions, schema: Schema) -> "ReadRequest":
        # A few rows of words could pass for a header.
        is_all_text = {bool(column.categories) for column in schema.inputs} == {True}
        has_none = options.header is None and is_all_text and not schema.has_header
        return replace(
            cls(**vars(options), schema=schema),
            names=[column.name for column in schema.columns if schema.has_header],
            header=False if has_none else options.header,
            missing=(*schema.missing, *options.missing),
            encoding=options.encoding or schema.encoding,
            missing_labels=options.missing_labels or schema.missing_labels,
        )

    def mentions(self, column: str) -> bool:
        """Whether training or the user has named this column."""
        named = [*self.names, *self.numeric, *self.categorical, *self.ignore]
        return Lookup(named, fold_name)(column) >= 0

    @property
    def keeps_byte_order_marks(self) -> bool:
        """A version 1 schema may have byte-order marks in its words, which files must match."""
        if self.schema is None:
            return False
        words = (word for column in self.schema.inputs for word in column.categories)
        return any("\ufeff" in str(word) for word in (*self.schema.classes, *words))
