"""What a reader is told: the user's options, and what is already known of the input."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from torchsvm.data.options import ReadOptions, Target
from torchsvm.data.schema import Schema
from torchsvm.data.spelling import Lookup, fold_name


@dataclass(frozen=True)
class ReadRequest(ReadOptions):
    names: Sequence[str] = ()  # columns that a table is expected to have
    schema: Schema | None = None  # None in training
    verbatim: Sequence[Target] = ()  # columns whose text must not be taken for numbers
    partition: Mapping[str, str | None] = field(default_factory=dict)  # of the file being read

    @classmethod
    def for_training(cls, options: ReadOptions, task: str = "auto") -> ReadRequest:
        targets = options.target if isinstance(options.target, list | tuple) else [options.target]
        told = (*targets, options.id, options.weight, options.group, options.image, *options.texts)
        names = [name for name in told if isinstance(name, str)]
        return cls(**vars(options), names=names, verbatim=[options.target] * (task == "multilabel"))

    @classmethod
    def after_training(cls, options: ReadOptions, schema: Schema) -> ReadRequest:
        # A few rows of words could pass for a header.
        is_all_text = {bool(c.categories or c.is_string) for c in schema.columns if c.is_used} == {
            True
        }
        has_none = options.header is None and is_all_text and not schema.has_header
        verbatim: list[Target] = [] if options.id is None else [options.id]
        verbatim += [column.name for column in schema.strings]
        if schema.task == "multilabel" and len(schema.target_columns) == 1:
            verbatim.append(schema.target_columns if options.target is None else options.target)
        return replace(
            cls(**vars(options), schema=schema, verbatim=verbatim),
            names=[column.name for column in schema.columns if schema.has_header],
            header=False if has_none else options.header,
            missing=(*schema.missing, *options.missing),
            encoding=options.encoding or schema.encoding,
            missing_labels=options.missing_labels or schema.missing_labels,
        )

    def mentions(self, column: str) -> bool:
        """Whether training or the user has named this column."""
        named = [
            *self.names,
            *self.numeric,
            *self.categorical,
            *self.ignore,
            *self.texts,
            str(self.id),
        ]
        return Lookup(named, fold_name)(column) >= 0

    @property
    def keeps_byte_order_marks(self) -> bool:
        """A version 1 schema may have byte-order marks in its words, which files must match."""
        if self.schema is None:
            return False
        words = (word for column in self.schema.inputs for word in column.categories)
        return any("\ufeff" in str(word) for word in (*self.schema.classes, *words))
