"""Whether a column of labels holds classes, quantities or lists. If in doubt, it asks."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from torchsvm.data.errors import DataError, listing
from torchsvm.data.notation import Notation, is_number
from torchsvm.data.spelling import Value, fold
from torchsvm.data.table.cells import DECIDING_WORDS
from torchsvm.data.table.units import find_unit

ITEM = "\x01"  # opens each label of a cell that its file stores as a list
_BRACKETED = re.compile(r"\[.*]|\{.*}|\(.*\)", re.DOTALL)
_SEPARATOR = re.compile("[,;|]")
_ITEMS = re.compile(r"""\s*(?:"([^"]*)"|'([^']*)'|([^,;|]+))""")
_THOUSANDS = re.compile(r"\D*\d{1,3}(,\d{3})+(\.\d*)?\D*")
_CLASS_NAME = re.compile(r"(.*[\W_])?(label|class|category|code|id|type)s?")
_FEW_CLASSES = 20  # this many are plausible as classes even in a tiny file
_FEW_FRACTIONS = 11  # ratings from 0 to 5 in halves
_FEW_ROWS = 5  # so few labels may all differ by chance
_MANY_VALUES, _RARE_SHARE = 100, 0.25  # a quantity has tails, whose values occur once or twice
_NEARLY_ALL = 0.9  # of a range of codes are in use
_FREE_SHARE = 0.8  # of the labels in lists, that also stand alone or in another place
_SMOOTH, _PEAK = 0.6, 4  # the correlation of neighbouring counts, and their peak over both ends


def split_labels(cell: Value, at_spaces: bool = False) -> list[str]:
    """The labels of one row.

    >>> split_labels("1,3"), split_labels("['a, b', 'c']"), split_labels("x y", at_spaces=True)
    (['1', '3'], ['a, b', 'c'], ['x', 'y'])
    """
    if (text := str(cell).strip()).startswith(ITEM):
        items = text.split(ITEM)
    else:
        text = text[1:-1] if _BRACKETED.fullmatch(text) else text
        items = text.split() if at_spaces else list(map("".join, _ITEMS.findall(text)))
    return [item.strip("'\" " if at_spaces else None) for item in items if item.strip()]


def are_lists(labels: Sequence[Value], notation: Notation, is_libsvm: bool, place: str) -> bool:
    """For distinct labels. "Portland, OR" is a class: its parts never stand alone."""
    cells = [str(label) for label in labels[:DECIDING_WORDS]]
    several = [cell for cell in cells if _SEPARATOR.search(cell)]
    if is_libsvm or not cells:
        return bool(several)
    are_numbers = all(map(is_number, cells))
    has_decimals = notation.point_may_group or all(map(_THOUSANDS.fullmatch, several))
    if are_numbers and has_decimals:
        return False
    lists = list(map(split_labels, cells))
    if all(map(_BRACKETED.fullmatch, cells)) and len(set(map(len, lists))) > 1:
        return True
    alone, firsts = (
        {fold(row[0]) for row in lists if len(row) in sizes} for sizes in ([1], range(2, 99))
    )
    free = alone | (firsts & {fold(label) for row in lists for label in row[1:]})
    parts = [fold(label) in free for row in lists if len(row) > 1 for label in row]
    if not parts or np.mean(parts) < _FREE_SHARE or len(set(map(len, lists))) < 2:
        return False
    if are_numbers:
        raise DataError(
            f"{place} has cells such as {listing(several[:3])}, which could be numbers or lists of "
            "labels. Set `model.task` to regression, classification or multilabel."
        )
    return True


def looks_continuous(counts: Mapping[Value, int]) -> bool:
    """Whether labels with these counts could hardly be learned as classes."""
    rows, has_fractions = sum(counts.values()), any(isinstance(value, float) for value in counts)
    few = _FEW_FRACTIONS if has_fractions else _FEW_CLASSES
    is_many = len(counts) > few or len(counts) == rows > _FEW_ROWS
    return has_fractions + is_many + (2 * len(counts) > rows) >= 2


def are_quantities(counts: Mapping[Value, int], name: str | None, place: str) -> bool:
    """For each distinct label's count of rows. `name` is that of their column."""
    if any(isinstance(value, str) for value in counts):
        is_many = len(counts) > _FEW_CLASSES or looks_continuous(counts)
        words = list(map(str, counts))[:DECIDING_WORDS]
        are_codes = all(word.isdecimal() for word in words)  # as "007" is
        return is_many and not are_codes and find_unit(words) is not None
    if any(isinstance(value, float) for value in counts):
        return looks_continuous(counts)
    values, sizes = np.array(sorted(counts.items()), float).T
    is_filled = len(values) >= _NEARLY_ALL * (np.ptp(values) + 1)
    if looks_continuous(counts):
        return not (is_filled and sizes.max() == 1)  # which only numbers the rows
    if _CLASS_NAME.fullmatch(fold(name or "")):
        return False
    if len(values) <= _FEW_CLASSES:  # amounts that are mostly zero have few values, too
        return bool(not is_filled and np.sum(sizes == 1) > max(_FEW_ROWS, len(values) / 2))
    if is_filled and values[0] in (0, 1) and not _is_bell(sizes):
        return False
    if len(values) > _MANY_VALUES and np.mean(sizes <= 2) >= _RARE_SHARE:
        return True
    raise DataError(
        f"{place} has {len(values):,} whole numbers from {values[0]:,.0f} to {values[-1]:,.0f}, "
        "which could be classes or a quantity. Set `model.task` to classification or regression."
    )


def _is_bell(sizes: np.ndarray) -> bool:
    """Classes are in no order, or else in that of their sizes."""
    logs = np.log(sizes)
    if logs.max() - max(logs[0], logs[-1]) < np.log(_PEAK):
        return False
    return bool(np.corrcoef(logs[:-1], logs[1:])[0, 1] > _SMOOTH)
