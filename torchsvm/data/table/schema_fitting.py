"""Learning the schema from a store's training rows: fill values, scaling and categories."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np

from torchsvm.data.dataset import Matrix
from torchsvm.data.errors import DataError
from torchsvm.data.options import ReadOptions
from torchsvm.data.schema import Column, Schema
from torchsvm.data.spelling import Lookup, Value, merge_spellings
from torchsvm.data.store.files import Store
from torchsvm.data.table.column_kinds import FREE_TEXT, TOLD
from torchsvm.data.table.statistics import Statistics, largest_magnitudes, used_columns

Scale = bool | Literal["auto"]
MOST_CATEGORIES = 100
_EMPTY = "empty"
_WIDE = 1 << 20  # up to here, a weight for every sparse column takes only megabytes
_LEAST_USED_SHARE = 0.1  # with more columns in use, looking each one up costs more than it saves


class Learned(NamedTuple):
    schema: Schema
    encode: Callable[[Matrix], Matrix]  # from the store's raw rows to features
    variance: float | None  # of all the features' entries, where it comes free


def learn(store: Store, rows: np.ndarray | None, scale: Scale, options: ReadOptions) -> Learned:
    notes = store.notes
    schema = Schema(
        notes["classes"],
        store.width,
        has_header=notes["has_header"],
        missing=tuple(map(str, options.missing)),
        encoding=options.encoding or "utf-8",
        missing_labels=options.missing_labels or "error",
        is_sparse=store.is_sparse,
        first_index=store.first_index if notes["open_ended"] else 1,
        label_position=notes["label_position"],
    )
    if store.is_sparse:
        return _learn_sparse(store, rows, scale, schema)
    origin = np.array(notes["origin"] or np.zeros(store.width))
    if notes["columns"]:
        return _learn_table(store, rows, scale, schema, origin)
    stats = Statistics(store, rows, {})
    if scale == "auto":
        scale = not _is_on_one_scale(stats.low + origin, stats.high + origin, tolerant=True)
    shift, divisor = _scaling(stats, origin, scale)
    if scale:
        schema = replace(schema, shift=tuple(shift.tolist()), scale=tuple(divisor.tolist()))
    encode = replace(schema, shift=tuple(shift - origin)).features
    return Learned(schema, encode, _pooled_variance(stats, origin - shift, divisor, slice(None)))


def _learn_sparse(store: Store, rows: np.ndarray | None, scale: Scale, schema: Schema) -> Learned:
    if (
        store.width > _WIDE
        and len(used := used_columns(store, rows)) < _LEAST_USED_SHARE * store.width
    ):
        kept = tuple(used.tolist())
        schema = replace(
            schema, num_features=len(kept) + 1, input_width=store.width, used_columns=kept
        )
    if scale:
        peaks = largest_magnitudes(store, rows, schema.features, schema.num_features)
        highest = peaks.max()
        if scale is True or (highest > 1 and highest > 1000 * np.median(peaks[peaks > 0])):
            schema = replace(schema, scale=tuple(np.where(peaks > 0, peaks, 1).tolist()))
    return Learned(schema, schema.features, None)


def _learn_table(
    store: Store, rows: np.ndarray | None, scale: Scale, schema: Schema, origin: np.ndarray
) -> Learned:
    surveyed = [Column(**{**column, "categories": ()}) for column in store.notes["columns"]]
    columns = [column for column in surveyed if column.kind != "label"]  # one for each slot
    seen = {i: store.notes["values"][c.name] for i, c in enumerate(columns) if c.kind == "category"}
    stats = Statistics(store, rows, {slot: len(values) for slot, values in seen.items()})
    recode: dict[int, np.ndarray] = {}
    for slot, values in seen.items():
        counts = stats.code_counts[slot]
        columns[slot], recode[slot] = _categories(columns[slot], values, counts, stats.rows)
    numbers = [slot for slot, column in enumerate(columns) if column.kind in ("number", "date")]
    if scale == "auto":
        is_mixed = any(column.categories for column in columns)
        low, high = (stats.low + origin)[numbers], (stats.high + origin)[numbers]
        if is_mixed:  # the one-hot columns set the scale
            low, high = np.r_[low, 0], np.r_[high, 1]
        scale = not _is_on_one_scale(low, high, tolerant=not is_mixed)
    shift, divisor = _scaling(stats, origin, scale)
    for slot in numbers:
        fill, missing = float(stats.mean[slot] + origin[slot]), stats.missing[slot]
        note = f"{missing:,} missing, filled with the mean" if missing else ""
        columns[slot] = replace(
            columns[slot],
            fill=fill,
            shift=float(shift[slot]),
            scale=float(divisor[slot]),
            note=note,
        )
        if missing == stats.rows:
            columns[slot] = Column(columns[slot].name, "ignored", note=_EMPTY)

    slots = [slot for slot, column in enumerate(columns) if column.width]
    by_name = {column.name: column for column in columns}
    dropped = store.notes["unlabelled"]
    note = f"missing in {dropped:,} rows, which are left out" if dropped else ""
    table = [by_name.get(column.name) or replace(column, note=note) for column in surveyed]
    if not schema.has_header and table[-1].note == _EMPTY:
        table.pop()  # only a separator at the end of each line, which other files need not have
    schema = replace(schema, num_features=sum(c.width for c in table), columns=tuple(table))
    if not slots:
        raise DataError(f"{store.notes['file']} has no usable columns.\n{schema.describe()}")
    moved = (
        replace(c, fill=c.fill - origin[slot], shift=c.shift - origin[slot])
        for slot, c in enumerate(columns)
    )
    from_origin = replace(schema, columns=tuple(moved))  # as the store measures its values

    def encode(raw: Any) -> Matrix:
        for slot, index_of_code in recode.items():
            raw[:, slot] = index_of_code[np.fmax(raw[:, slot], -1).astype(int)]
        return from_origin.features(raw if len(slots) == store.width else raw.take(slots, axis=1))

    variance = None if recode else _pooled_variance(stats, origin - shift, divisor, slots)
    return Learned(schema, encode, variance)


def _categories(
    column: Column, values: list[Value], counts: np.ndarray, rows: int
) -> tuple[Column, np.ndarray]:
    """The column with its categories, and the category's index for each code, and for -1."""
    merged = merge_spellings(values, counts.tolist())
    kept = sorted(map(str, list(merged)[:MOST_CATEGORIES]))
    filled, distinct = int(counts.sum()), len(merged)
    is_unique = (distinct > 20 and 2 * distinct > filled) or 2 < distinct == filled
    if not merged or (is_unique and column.note != TOLD):
        kept = []
        column = Column(column.name, "ignored", note=FREE_TEXT if merged else _EMPTY)
    elif distinct == 1 and filled == rows:
        kept = []
        column = Column(column.name, "ignored", note="the same in every row")
    else:
        note = f"{distinct - len(kept):,} rarer values count as missing" * (distinct > len(kept))
        column = Column(column.name, "category", categories=tuple(kept), note=note)
    return column, np.array([*map(Lookup(kept), values), -1])


def _is_on_one_scale(low: np.ndarray, high: np.ndarray, tolerant: bool) -> bool:
    """Whether each column that varies spans at least a quarter of the range of all together.

    Among many columns a quarter may fall short, as the pixels at an image's edge do.
    """
    spans = (high - low)[low < high]
    if not len(spans):
        return True
    is_short = 4 * spans < np.nanmax(high) - np.nanmin(low)
    return bool(is_short.mean() <= (0.25 if tolerant and len(spans) >= 50 else 0))


def _scaling(stats: Statistics, origin: np.ndarray, scale: bool) -> tuple[np.ndarray, np.ndarray]:
    if not scale:
        return np.zeros_like(origin), np.ones_like(origin)
    return stats.mean + origin, np.sqrt(np.where(stats.variance > 0, stats.variance, 1))


def _pooled_variance(
    stats: Statistics, offset: np.ndarray, divisor: np.ndarray, slots: list[int] | slice
) -> float:
    """The variance of all entries of `(x + offset) / divisor` in these columns."""
    means, variances = (stats.mean + offset) / divisor, stats.variance / divisor**2
    return float(variances[slots].mean() + means[slots].var())
