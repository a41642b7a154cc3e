"""What the user can say about a file that the file does not say for itself."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from torchsvm.data.errors import DataError

MissingLabels = Literal["error", "drop", "keep"]
Target = str | int | Sequence[str | int] | None


@dataclass(frozen=True)
class ReadOptions:
    """Each option left at its default is worked out from the file.

    Attributes:
        target: The label column, by name or by position (0 is the first, -1 the last). Several
            columns are a list, a pattern such as "tag_*", or a slice of positions such as "-14:".
        header: Whether a text table starts with column names.
        separator: The character between fields.
        decimal: The decimal mark, "." or ",".
        encoding: The encoding of text that is not UTF-8, by its Python name.
        date_format: How dates are written, in `strptime` codes such as "%d/%m/%Y".
        missing: More words or numbers that stand for a missing value.
        categorical: Columns to one-hot encode whatever they hold.
        numeric: Columns to read as numbers, even if they look like identifiers.
        ignore: Columns to leave out.
        text: All the columns of free text, or auto to find them. With [], there are none.
        image: The column with the paths of images, for a pretrained network.
        missing_labels: What a missing label does: "error" stops, "drop" leaves its row out, and
            "keep" takes a word such as NA for a class.
        sheet: The sheet of a workbook, by name.
        id: A column that names the rows. It is no feature, and predictions repeat it.
        weight: A column of weights: a row of weight 2 counts in training as two rows do.
        group: A column whose equal values are always held out together.
    """

    target: Target = None
    header: bool | None = None
    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    date_format: str | None = None
    missing: Sequence[str | int | float] = ()
    categorical: Sequence[str | int] = ()
    numeric: Sequence[str | int] = ()
    ignore: Sequence[str | int] = ()
    missing_labels: MissingLabels | None = None
    sheet: str | int | None = None
    id: str | int | None = None
    weight: str | int | None = None
    group: str | int | None = None
    text: Sequence[str | int] | str | int = "auto"
    image: str | int | None = None

    @property
    def texts(self) -> tuple[str, ...]:
        return self.text if isinstance(self.text, tuple) else ()

    def __post_init__(self) -> None:
        for name in (
            "missing",
            "categorical",
            "numeric",
            "ignore",
            *["text"] * (self.text != "auto"),
        ):
            given = getattr(self, name)
            words = [given] if isinstance(given, str | int | float) else given
            object.__setattr__(self, name, () if words is None else tuple(map(str, words)))
        if self.separator == r"\t":  # as typed in a shell
            object.__setattr__(self, "separator", "\t")
        if self.separator is not None and len(self.separator.encode()) != 1:
            raise DataError(f"`separator` must be one ASCII character, not {self.separator!r}.")
        if self.decimal not in (None, ".", ","):
            raise DataError(f"`decimal` must be '.' or ',', not {self.decimal!r}.")
        if self.missing_labels not in (None, *(choices := get_args(MissingLabels))):
            raise DataError(f"`missing_labels` is one of {choices}, not {self.missing_labels!r}.")
        try:
            if self.encoding is not None:
                object.__setattr__(self, "encoding", codecs.lookup(self.encoding).name)
        except LookupError:
            raise DataError(f"`encoding` names an unknown encoding: {self.encoding!r}.") from None
