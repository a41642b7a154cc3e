"""What the user can say about a file that the file does not say for itself."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass

from torchsvm.data.errors import DataError


@dataclass(frozen=True)
class ReadOptions:
    """Each option left at its default is worked out from the file.

    Attributes:
        target: The label column, by name or by position (0 is the first, -1 the last).
        header: Whether a text table starts with column names.
        separator: The character between fields.
        decimal: The decimal mark, "." or ",".
        encoding: The text encoding, by its Python name.
        date_format: How dates are written, in `strptime` codes such as "%d/%m/%Y".
        missing: More words that stand for a missing value.
        categorical: Columns to one-hot encode whatever they hold.
        numeric: Columns to read as numbers, even if they look like identifiers.
        ignore: Columns to leave out.
    """

    target: str | int | None = None
    header: bool | None = None
    separator: str | None = None
    decimal: str | None = None
    encoding: str = "utf-8"
    date_format: str | None = None
    missing: Sequence[str] = ()
    categorical: Sequence[str] = ()
    numeric: Sequence[str] = ()
    ignore: Sequence[str] = ()

    def __post_init__(self) -> None:
        for name in ("missing", "categorical", "numeric", "ignore"):
            given = getattr(self, name) or ()
            words = [given] if isinstance(given, str | int | float) else given
            object.__setattr__(self, name, tuple(map(str, words)))
        if self.separator == r"\t":  # as typed in a shell
            object.__setattr__(self, "separator", "\t")
        if self.separator is not None and len(self.separator.encode()) != 1:
            raise DataError(f"`separator` must be one ASCII character, not {self.separator!r}.")
        if self.decimal not in (None, ".", ","):
            raise DataError(f"`decimal` must be '.' or ',', not {self.decimal!r}.")
        try:
            object.__setattr__(self, "encoding", codecs.lookup(self.encoding).name)
        except LookupError:
            raise DataError(f"`encoding` names an unknown encoding: {self.encoding!r}.") from None
