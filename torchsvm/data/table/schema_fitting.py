"""Learning the schema from a store's training rows: fill values, scaling and categories."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np

from torchsvm.data.dataset import Matrix
from torchsvm.data.errors import DataError
from torchsvm.data.options import ReadOptions
from torchsvm.data.schema import Column, Schema
from torchsvm.data.spelling import Lookup
from torchsvm.data.store.files import Store
from torchsvm.data.strings.stored import StoredStrings
from torchsvm.data.table.extremes import Extremes
from torchsvm.data.table.kinds import EMPTY, KINDS
from torchsvm.data.table.statistics import (
    ColumnStatistics,
    largest_magnitudes,
    sparse_extremes,
    sparse_variance,
    used_columns,
)

Scale = bool | Literal["auto"]
_WIDE = 1 << 20  # up to here, a weight for every sparse column takes only megabytes
_LEAST_USED_SHARE = 0.1  # with more columns in use, looking each one up costs more than it saves
_UNEVEN_PEAKS = 1000  # word counts vary less from column to column, and are best left alone
_SHORT_SPAN = 0.25  # of the whole range: a column that spans less has little say in a distance
# The pixels at an image's edge hardly vary, and standardising would blow up their noise.
_IMAGE_COLUMNS, _EDGE_SHARE = 50, 0.25
_MOST_ROUNDING = 0.01  # of a column's deviation; less is lost in the noise of any measurement


class FittedSchema(NamedTuple):
    schema: Schema
    encode: Callable[[Matrix], Matrix]  # from the store's raw rows to features
    variance: float | None  # of all the features' usual entries, unless the dataset can tell


def fit_schema(
    strings: StoredStrings, rows: np.ndarray | None, scale: Scale, options: ReadOptions
) -> FittedSchema:
    store = strings.store
    notes, target, position = store.notes, store.notes["target"], store.notes["label_position"]
    schema = Schema(
        target["classes"],
        store.width,
        has_header=notes["has_header"],
        missing=tuple(map(str, options.missing)),
        encoding=options.encoding or "utf-8",
        missing_labels=options.missing_labels or "error",
        is_sparse=store.is_sparse,
        first_index=store.first_index if notes["open_ended"] else 1,
        label_position=tuple(position) if isinstance(position, list) else position,
        percent_is_unit=True,
        task=target["task"],
        target_units=tuple(target.get("units", ())),
        splits_at_spaces=target.get("at_spaces", False),
        id_column=notes["id_column"],
    )
    fit = _fit_sparse if store.is_sparse else _fit_table if notes["columns"] else _fit_dense
    schema, encode, variance = fit(store, rows, scale, schema)
    if schema.strings:
        schema, variance = strings.fitted(schema, rows, variance or 0.0)
    if not schema.num_features:
        raise DataError(f"{store.notes['file']} has no usable columns.\n{schema.describe()}")
    return FittedSchema(schema, encode, variance)


def _fit_sparse(
    store: Store, rows: np.ndarray | None, scale: Scale, schema: Schema
) -> FittedSchema:
    if (
        store.width > _WIDE
        and len(used := used_columns(store, rows)) < _LEAST_USED_SHARE * store.width
    ):
        kept = tuple(used.tolist())
        schema = replace(
            schema, num_features=len(kept) + 1, input_width=store.width, used_columns=kept
        )
    if not scale:
        return FittedSchema(schema, schema.features, None)
    peaks = largest_magnitudes(store, rows, schema.features, schema.num_features)
    if not (scale is True or _are_uneven(peaks)):
        return FittedSchema(schema, schema.features, None)
    extremes = sparse_extremes(store, rows, schema.features, peaks)
    peaks[list(extremes)] = [found.reach for found in extremes.values()]
    if scale is True or _are_uneven(peaks):
        schema = replace(schema, scale=tuple(np.where(peaks > 0, peaks, 1).tolist()))
        peaks[:] = 1
    schema = _with_notes(schema, extremes, np.zeros(len(peaks)), store.first_index)
    variance = sparse_variance(store, rows, schema.features, peaks) if extremes else None
    return FittedSchema(schema, schema.features, variance)


def _are_uneven(peaks: np.ndarray) -> bool:
    return bool(peaks.max() > 1 and peaks.max() > _UNEVEN_PEAKS * np.median(peaks[peaks > 0]))


def _with_notes(
    schema: Schema, extremes: dict[int, Extremes], origin: np.ndarray, first_index: int
) -> Schema:
    """Plain numbers have no `columns` to note their extreme cells in."""
    places = (
        [*schema.used_columns, schema.input_width] if schema.input_width else range(len(origin))
    )
    notes = (
        f"column {places[slot] + first_index}: {found.describe(origin[slot], can_be_missing=False)}"
        for slot, found in extremes.items()
    )
    return replace(schema, notes=tuple(notes))


def _fit_dense(store: Store, rows: np.ndarray | None, scale: Scale, schema: Schema) -> FittedSchema:
    stats = ColumnStatistics(store, rows, {})
    is_scaled = _scaled_columns(stats, scale, slice(None), has_one_hot=False)
    shift, divisor = _scaling(stats, is_scaled)
    if is_scaled.any() or shift.any():
        divisors = tuple(divisor.tolist()) if is_scaled.any() else ()
        schema = replace(schema, shift=tuple(shift.tolist()), scale=divisors)
    schema = _with_notes(schema, stats.extremes, stats.origin, store.first_index)
    encode = replace(schema, shift=tuple(shift - stats.origin)).features
    return FittedSchema(schema, encode, _pooled_variance(stats, slice(None), shift, divisor))


def _fit_table(store: Store, rows: np.ndarray | None, scale: Scale, schema: Schema) -> FittedSchema:
    scanned = [Column(**{**column, "categories": ()}) for column in store.notes["columns"]]
    columns = [column for column in scanned if column.kind != "label"]  # one for each slot
    words = {
        i: store.notes["words"][c.name] for i, c in enumerate(columns) if KINDS[c.kind].is_coded
    }
    stats = ColumnStatistics(store, rows, words)
    columns = [KINDS[c.kind].fit(c, stats.summary(slot)) for slot, c in enumerate(columns)]
    slots = [slot for slot, column in enumerate(columns) if column.width]
    numbers = [slot for slot in slots if slot not in words]
    has_strings = any(column.is_string for column in columns)
    has_flags = numbers != slots or has_strings  # tf-idf lies between 0 and 1 too
    shift, divisor = _scaling(stats, _scaled_columns(stats, scale, numbers, has_flags))
    for slot in numbers:
        columns[slot] = replace(columns[slot], shift=float(shift[slot]), scale=float(divisor[slot]))
        if slot in stats.extremes:
            notes = columns[slot].note, stats.extremes[slot].describe(stats.origin[slot], True)
            columns[slot] = replace(columns[slot], note=", ".join(filter(None, notes)))

    by_name = {column.name: column for column in columns}
    dropped = store.notes["unlabelled"]
    note = f"missing in {dropped:,} rows, which are left out" if dropped else ""
    table = [by_name.get(column.name) or replace(column, note=note) for column in scanned]
    if not schema.has_header and table[-1].note == EMPTY:
        table.pop()  # only a separator at the end of each line, which other files need not have
    schema = replace(schema, num_features=sum(c.width for c in table), columns=tuple(table))
    moved = (
        replace(c, fill=c.fill - origin, shift=c.shift - origin)
        for c, origin in zip(columns, stats.origin, strict=True)
    )
    from_origin = replace(schema, columns=tuple(moved))  # as the store measures its values
    # The last entry serves the code -1, a missing value.
    recode = {i: np.array([*map(Lookup(columns[i].categories), words[i]), -1]) for i in words}

    def encode(raw: Any) -> Matrix:
        for slot, index_of_code in recode.items():
            raw[:, slot] = index_of_code[np.fmax(raw[:, slot], -1).astype(int)]
        return from_origin.features(
            raw if len(slots) == store.width else raw.take(np.array(slots, int), axis=1)
        )

    if not slots or (words and not (stats.extremes or has_strings)):
        return FittedSchema(schema, encode, None)
    shares: list[float] = []
    for slot in sorted(set(slots) - set(numbers)):
        seen = stats.summary(slot)
        shares += list(np.bincount(recode[slot][:-1] + 1, seen.word_counts)[1:] / seen.rows)
    return FittedSchema(schema, encode, _pooled_variance(stats, numbers, shift, divisor, shares))


def _scaled_columns(
    stats: ColumnStatistics, scale: Scale, slots: list[int] | slice, has_one_hot: bool
) -> np.ndarray:
    if scale != "auto":
        return np.full(len(stats.mean), scale)
    # Standardised, a rare flag would put its rows far from all others. It cost up to 4 points.
    return ~stats.is_flag & _needs_scaling(stats, slots, has_one_hot)


def _needs_scaling(stats: ColumnStatistics, slots: list[int] | slice, has_one_hot: bool) -> bool:
    """Whether columns that vary span much less than the range of all of them together."""
    low, high = (stats.low + stats.origin)[slots], (stats.high + stats.origin)[slots]
    if has_one_hot:
        low, high = np.r_[low, 0], np.r_[high, 1]
    spans = (high - low)[low < high]
    if not len(spans):
        return False
    is_short = spans < _SHORT_SPAN * (np.nanmax(high) - np.nanmin(low))
    may_be_image = len(spans) >= _IMAGE_COLUMNS and not has_one_hot
    return bool(is_short.mean() > _EDGE_SHARE * may_be_image)


def _scaling(stats: ColumnStatistics, is_scaled: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What to subtract from each column, and what to divide it by."""
    mean, deviation = stats.mean + stats.origin, np.sqrt(stats.variance)
    # Unscaled features are float32 too. A shift keeps their detail, and changes no distance.
    rounding = np.spacing(np.abs(mean).astype(np.float32))
    is_blurred = (deviation > 0) & (rounding > _MOST_ROUNDING * deviation)
    shift = np.where(is_blurred, stats.low + stats.origin, 0)
    return np.where(is_scaled, mean, shift), np.where(is_scaled & (deviation > 0), deviation, 1)


def _pooled_variance(
    stats: ColumnStatistics,
    slots: list[int] | slice,
    shift: np.ndarray,
    divisor: np.ndarray,
    shares: Sequence[float] = (),
) -> float:
    """The variance of all entries of these columns, once scaled, and of one-hot features.

    `shares` has the share of ones in each of those.
    """
    means, variances = (stats.mean + (stats.origin - shift)) / divisor, stats.variance / divisor**2
    ones = np.array(shares)
    return float(
        np.r_[variances[slots], ones * (1 - ones)].mean() + np.r_[means[slots], ones].var()
    )
