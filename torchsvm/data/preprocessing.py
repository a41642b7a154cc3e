"""A schema's fields, and the arithmetic that turns raw numbers into features.

They stand apart from `Schema` so that the table code, which `Schema.encode` calls, can use them.
"""

import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np
from scipy import sparse

from torchsvm.data.dataset import Matrix
from torchsvm.data.errors import listing
from torchsvm.data.options import MissingLabels
from torchsvm.data.spelling import Value

Kind = Literal["number", "date", "category", "text", "image", "label", "ignored"]
# With some that Pillow may not read, so that they are named rather than passed over.
IMAGE_NAME = re.compile(
    r"\.(jpe?g|jpe|jfif|png|bmp|gif|tiff?|webp|avif|p[bgpn]m|jp2|hei[cf]|jxl)$", re.IGNORECASE
)


@dataclass(frozen=True)
class Column:
    """One column of the training table. The features follow in the order of the columns.

    Attributes:
        name: Its heading, or its position from 0 in a table without a header.
        kind: A "number" gives one feature, `(value - shift) / scale`, where a missing value is
            `fill`. So does a "date", whose value is in days since 1970 (UTC). A "category" gives
            one 0/1 feature for each of `categories`, all 0 for a missing or unknown value.
            The "label" and an "ignored" column give none. A "text" gives a tf-idf feature for
            each of `terms`, after those of all other columns. Without terms it goes through a
            pretrained network, as the paths of an "image" do.
        date_format: How the training file wrote the dates. It settles ambiguous ones later.
        note: Why the column is ignored, or what else the user should know.
        unit: What the cells of a number are written in, such as "kg". Other units are refused.
        terms: The hashes of a text's words and pairs, as rising int32 values in Base64.
        idf: Their inverse document frequencies, as float32 values in Base64.
    """

    name: str
    kind: Kind
    fill: float = 0.0
    shift: float = 0.0
    scale: float = 1.0
    categories: tuple[str, ...] = ()
    date_format: str = ""
    note: str = ""
    unit: str = ""
    terms: str = field(default="", repr=False)
    idf: str = field(default="", repr=False)

    @property
    def is_used(self) -> bool:
        return self.kind not in ("label", "ignored")

    @property
    def is_string(self) -> bool:
        return self.kind in ("text", "image")

    @property
    def width(self) -> int:
        """The number of its own features."""
        if self.is_string:
            return len(self.terms) * 3 // 16
        return len(self.categories) or 1 if self.is_used else 0

    def describe(self) -> str:
        written = self.date_format or self.unit
        parts = [f"{self.kind} ({written})" if written else self.kind]
        if self.is_string:
            terms = f"tf-idf of {self.width:,} {'runs' if self.unit else 'words and pairs'}"
            parts.append(terms if self.terms else "read by the pretrained network")
        if self.categories:
            parts.append(f"one-hot of {listing(self.categories, 6)}")
        if self.scale == 1 and self.shift not in (0, self.fill):
            parts.append(f"measured from {self.shift:.15g}")
        elif (self.shift, self.scale) != (0, 1):
            parts.append(f"standardised (mean {self.shift:.4g}, deviation {self.scale:.4g})")
        return ", ".join([*parts, self.note] if self.note else parts)


@dataclass(frozen=True)
class Preprocessing:
    """What the training rows taught about the input.

    A table is described by `columns`. Plain numbers (LIBSVM text, arrays) have no `columns`:
    their features are `(x - shift) / scale`, where an empty `shift` or `scale` is skipped.

    Attributes:
        classes: The labels as given, in the order of their class indices. For the other tasks,
            what the task's `labels` are.
        has_header: Whether the names of `columns` came from the file.
        missing: The user's own words for a missing value.
        first_index: The LIBSVM index of the first feature.
        label_position: Where the labels were, in an array that had them inside.
        encoding: That of later text files that are not UTF-8.
        missing_labels: As in `ReadOptions`, for later files.
        input_width: The width of sparse input that is mostly empty columns, and otherwise 0.
        used_columns: The columns of such input that give features, counting from 0. One more
            feature holds the norm of all the others, so that distances stay as they were.
        percent_is_unit: Whether "%" is checked like any unit. If not, "14%" is 0.14 in any column.
        notes: What the user should know about columns of plain numbers.
        task: What the labels are for.
        target_units: What the cells of each regression target are written in.
        splits_at_spaces: Whether spaces part the labels in a cell, rather than punctuation.
        id_column: The one that predictions repeat.
        embedding_width: The pretrained network's features, which come last.
        embedding_scale: What each is divided by, if anything.
    """

    classes: list[Value]
    num_features: int
    columns: tuple[Column, ...] = ()
    has_header: bool = False
    missing: tuple[str, ...] = ()
    is_sparse: bool = False
    first_index: int = 1
    label_position: int | tuple[int, ...] | None = None
    shift: tuple[float, ...] = ()
    scale: tuple[float, ...] = ()
    encoding: str = "utf-8"
    missing_labels: MissingLabels = "keep"
    input_width: int = 0
    used_columns: tuple[int, ...] = ()
    percent_is_unit: bool = False
    notes: tuple[str, ...] = ()
    task: str = "classification"
    target_units: tuple[str, ...] = ()
    splits_at_spaces: bool = False
    id_column: str | None = None
    embedding_width: int = 0
    embedding_scale: tuple[float, ...] = ()

    @property
    def strata(self) -> int:
        return len(self.classes) if self.task == "classification" else 1

    @property
    def target_columns(self) -> list[str]:
        """Those of a table, in the order of the targets."""
        names = [column.name for column in self.columns if column.kind == "label"]
        return list(map(str, self.classes)) if len(names) > 1 else names

    @cached_property
    def inputs(self) -> list[Column]:
        """The columns that give features through a raw number."""
        return [column for column in self.columns if column.is_used and not column.is_string]

    @property
    def strings(self) -> list[Column]:
        return [column for column in self.columns if column.is_string]

    @cached_property
    def embedding_divisors(self) -> np.ndarray:
        return np.array(self.embedding_scale or [1] * self.embedding_width, np.float32)

    @property
    def has_images(self) -> bool:
        return any(column.kind == "image" for column in self.columns)

    @property
    def counted(self) -> list[Column]:
        """The columns that give tf-idf features."""
        return [column for column in self.strings if column.terms]

    @property
    def embedded(self) -> list[Column]:
        """The columns that go through a pretrained network."""
        return [column for column in self.strings if not column.terms]

    def features(self, raw: Matrix) -> Matrix:
        """The float32 features of `raw`, which is used up. Those of `strings` are not among them.

        For a table, `raw` has a column for each of `inputs`: a number, NaN, or a category's index.
        """
        source, category, fill, shift, scale = self.recipe
        if isinstance(raw, sparse.csr_array):
            raw = self._without_unused(raw) if self.input_width else raw
            if len(scale):
                raw.data /= scale[raw.indices]
            return raw.astype(np.float32, copy=False)
        if (is_one_hot := category >= 0).any():
            raw = raw.take(source, axis=1)
            np.equal(raw, category, out=raw, where=is_one_hot, casting="unsafe")
        if len(fill) and (is_missing := np.isnan(raw)).any():
            np.copyto(raw, fill, where=is_missing)
        if shift.any():
            raw -= shift.astype(raw.dtype)
        if (scale != 1).any():
            raw /= scale.astype(raw.dtype)
        return np.ascontiguousarray(raw, np.float32)

    def _without_unused(self, x: sparse.csr_array) -> sparse.csr_array:
        """SciPy's own indexing would take memory for every column."""
        rows = np.repeat(np.arange(x.shape[0]), np.diff(x.indptr))
        places = self._used.searchsorted(x.indices)
        is_used = self._used[places] == x.indices
        others = np.sqrt(np.bincount(rows, np.square(x.data * ~is_used, dtype=float), x.shape[0]))
        entries = x.data[is_used], (rows[is_used], places[is_used])
        used = sparse.csr_array(entries, (x.shape[0], len(self.used_columns)))
        return sparse.hstack([used, sparse.csr_array(others[:, None])], format="csr")

    @cached_property
    def _used(self) -> np.ndarray:
        return np.array([*self.used_columns, self.input_width])  # the last is past every index

    @cached_property
    def recipe(self) -> tuple[np.ndarray, ...]:
        """For each feature: its raw column, its category's index or -1, fill, shift and scale."""
        steps = [
            (source, index if column.categories else -1, column.fill, column.shift, column.scale)
            for source, column in enumerate(self.inputs)
            for index in range(column.width)
        ]
        parts = zip(*steps, strict=True) if steps else ((), (), (), self.shift, self.scale)
        return tuple(map(np.array, parts))
