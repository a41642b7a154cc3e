"""The distinct values of a column, numbered as they turn up, and the classes among labels."""

from collections.abc import Sequence

from torchsvm.data.errors import DataError, listing
from torchsvm.data.spelling import Value, canonical, merge_spellings

MOST_VALUES = 50_000
_FEW_CLASSES = 20
_FEW_FRACTIONS = 11  # ratings from 0 to 5 in halves


class Vocabulary(dict[Value, int]):
    def code(self, value: Value) -> int:
        return self.setdefault(canonical(value), len(self))


def find_classes(values: Sequence[Value], counts: Sequence[int], origin: str) -> list[Value]:
    """The sorted classes, all numbers or all text. `origin` says where the labels came from."""
    merged = merge_spellings(values, counts)
    classes, rows = list(merged), sum(counts)
    if len(classes) == 1:
        raise DataError(f"{origin} has only one class, {classes[0]!r}. Training needs two or more.")
    words = [value for value in classes if isinstance(value, str)]
    has_fractions = any(isinstance(value, float) for value in classes)
    few = _FEW_FRACTIONS if has_fractions else _FEW_CLASSES
    is_many = len(classes) > few or len(classes) == rows > 5
    seldom_repeats = 2 * len(classes) > rows
    if len(values) > MOST_VALUES or has_fractions + is_many + seldom_repeats >= 2:
        raise DataError(
            f"{origin} looks continuous or like an identifier, not like class labels: it has "
            f"{len(classes):,} distinct values in {rows:,} rows, such as {listing(classes[:3])}. "
            "Set `target` to a column of classes, or group the values."
        )
    if words:
        return sorted(map(str, classes))
    return sorted(map(float, classes)) if has_fractions else sorted(classes)
