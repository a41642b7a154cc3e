"""How raw rows become features and targets. It is saved with the model."""

from dataclasses import dataclass, fields, replace
from typing import Any

from torchsvm.data.dataset import Matrix
from torchsvm.data.errors import DataError, listing
from torchsvm.data.options import ReadOptions
from torchsvm.data.preprocessing import Column, Kind, Preprocessing
from torchsvm.data.table.extremes import EXTREME

__all__ = ["Column", "Kind", "Schema"]

VERSION = 4  # earlier ones lack some fields, whose defaults give their behaviour


Column.__module__ = __name__  # the name under which pickles hold it


@dataclass(frozen=True)
class Schema(Preprocessing):
    """The encoding learned from the training rows. `Preprocessing` explains the fields."""

    @property
    def feature_names(self) -> list[str]:
        """A name for each feature: "age", "job=admin", "text[7]", or a plain number's index."""
        names = [
            name
            for column in self.inputs
            for name in [f"{column.name}={value}" for value in column.categories] or [column.name]
        ]
        names += [f"{c.name}[{index}]" for c in self.counted for index in range(c.width)]
        names += [f"{self.embedded[0].name}[{index}]" for index in range(self.embedding_width)]
        if self.input_width:
            return [*map(str, self.used_columns), "others"]
        return names or list(map(str, range(self.num_features)))

    def encode(self, table: Any, embedder: Any = None) -> Matrix:
        """The float32 features of raw rows: a DataFrame, pyarrow Table, array or sparse matrix.

        If one column of strings is all that is in use, a list or a Series of them will do.
        """
        # Imported here, so that only the users of tables pay for importing pyarrow.
        from torchsvm.data.chunk import in_memory, one_column
        from torchsvm.data.notation import Notation
        from torchsvm.data.table.encoder import ChunkEncoder

        is_flat = self.strings and not (self.inputs or self.strings[1:]) and _is_flat(table)
        table = one_column(table, self.strings[0].name) if is_flat else table
        chunk = in_memory(table, [column.name for column in self.inputs])
        chunk = replace(chunk, notation=Notation(ReadOptions(missing=self.missing)))
        (batch,) = ChunkEncoder(self, embedder=embedder).batches([chunk], labels=False)
        return batch.x

    @property
    def has_extremes(self) -> bool:
        """Whether some training cells were left out of the scaling."""
        return any(EXTREME in note for note in (*self.notes, *(c.note for c in self.columns)))

    def describe(self, most: int = 60) -> str:
        """How the input was read, a line a column. Wide tables list only the unusual ones."""
        summary = f"{self.num_features:,} {'sparse ' * self.is_sparse}features"
        if self.input_width:
            summary += f" (the columns in use, of {self.input_width:,})"
        if not self.columns:
            scaled = "standardised" if self.shift else "each divided by its largest magnitude"
            summary += f", {scaled if self.scale else 'not scaled'}"
        if self.label_position is not None:
            summary += f"; labels from column {self.label_position}"
        if self.columns and not self.has_header:
            summary += "; no header"
        lines = [f"{summary}; {self._task_in_words()}"]
        is_wide = len(self.columns) > most
        lines += [f"  {note}" for note in self.notes[:most]]
        shown = [c for c in self.columns if not is_wide or c.kind != "number" or EXTREME in c.note]
        shown = sorted(shown, key=lambda column: is_wide and column.kind != "label")[:most]
        pad = max((len(column.name) for column in shown), default=0)
        lines += [f"  {column.name:{pad}}  {column.describe()}" for column in shown]
        if is_wide:
            numbers = [column for column in self.columns if column.kind == "number"]
            scaling = "standardised" if any(c.scale != 1 for c in numbers) else "not scaled"
            more = len(self.columns) - len(shown)
            lines.append(
                f"  and {more:,} more columns, {len(numbers):,} of them numbers, {scaling}"
            )
        return "\n".join(lines)

    def _task_in_words(self) -> str:
        count, names = len(self.classes), listing(self.classes, 12)
        normal = f", where {names} labels the normal rows; labels only judge the model" * bool(
            count
        )
        return {
            "classification": f"classification into {count:,} classes: {names}",
            "regression": f"regression of {names}",
            "multilabel": f"multilabel, with {count:,} labels: {names}",
            "one_class": f"one_class{normal}",
        }[self.task]

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON values, without the fields that are at their defaults."""
        columns = {"columns": list(map(_plain, self.columns))} if self.columns else {}
        return {"version": VERSION, **_plain(self), **columns}

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> Schema:
        values = _with_tuples(saved)
        if (version := values.pop("version", None)) not in range(1, VERSION + 1):
            raise DataError(
                f"The schema has version {version}; this torchsvm reads 1 to {VERSION}."
            )
        try:
            columns = tuple(Column(**_with_tuples(column)) for column in saved.get("columns", ()))
            return cls(**{**values, "classes": list(saved["classes"]), "columns": columns})
        except (KeyError, TypeError) as error:
            raise DataError(f"The schema is damaged: {error}") from None


def _is_flat(table: Any) -> bool:
    if isinstance(table, str):
        raise DataError("Expected a list of strings, one for each row, not a single string.")
    if isinstance(table, list | tuple):
        return not any(isinstance(row, list | tuple) for row in table[:1])
    return getattr(table, "ndim", 2) == 1


def _plain(item: Column | Schema) -> dict[str, Any]:
    values = ((field, getattr(item, field.name)) for field in fields(item))
    return {f.name: list(v) if isinstance(v, tuple) else v for f, v in values if v != f.default}


def _with_tuples(saved: dict[str, Any]) -> dict[str, Any]:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in saved.items()}
