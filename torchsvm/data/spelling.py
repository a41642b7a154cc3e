"""When two spellings of a name, category or label are the same thing."""

import re
import unicodedata
from collections.abc import Callable, Sequence

Value = str | int | float | bool

_NUMERAL = re.compile(r"[+-]?(?:(?:0|[1-9]\d*)(?:\.\d*)?|\.\d+)(?:e[+-]?\d{1,2})?", re.IGNORECASE)
_WHOLE = re.compile(r"([+-]?(?:0|[1-9]\d{0,99}))(?:\.0*)?")
_MOST_WORDS = 50_000  # bounds the memory that a column of free text can take


def canonical(value: Value) -> Value:
    """Numerals as numbers, whole ones as `int`; other text trimmed. "007" is a code, so text."""
    if isinstance(value, str):
        value = value.strip()
        plain = unicodedata.normalize("NFKC", value).replace("\N{MINUS SIGN}", "-")
        if whole := _WHOLE.fullmatch(plain):
            return int(whole[1])
        if not _NUMERAL.fullmatch(plain):
            return value
        value = float(plain)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def fold(value: Value) -> str:
    """The value without its letter case, spacing, Unicode form and closing full stop.

    >>> fold(" New  York. "), fold("+1.0")
    ('new york', '1')
    """
    text = unicodedata.normalize("NFKC", str(canonical(value))).replace("\0", " ")
    text = " ".join(text.casefold().split())
    return text.removesuffix(".") or text


def fold_name(name: Value) -> str:
    """Like `fold`, and "SibSp", "Sib Sp" and "sib_sp" are one column."""
    return re.sub("[ _]", "", fold(name))


def heading_words(name: str) -> list[str]:
    return [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])|#", name)]


class Lookup:
    """Finds a value among known ones: by its exact spelling first, then by its folded one."""

    def __init__(self, known: Sequence[Value], key: Callable[[Value], str] = fold) -> None:
        self._key = key
        self._exact = {str(value): index for index, value in enumerate(known)}
        self._folded = {key(value): index for index, value in reversed(list(enumerate(known)))}

    def __call__(self, value: Value) -> int:
        """The value's index, or -1."""
        index = self._exact.get(str(value).strip())
        return self._folded.get(self._key(value), -1) if index is None else index


class Vocabulary(dict[Value, int]):
    """The distinct values of a column, numbered as they turn up."""

    def code(self, value: Value) -> int:
        return self.setdefault(canonical(value), len(self))

    @property
    def is_overfull(self) -> bool:
        return len(self) > _MOST_WORDS


def merge_spellings(values: Sequence[Value], counts: Sequence[int]) -> dict[Value, int]:
    """The count of each distinct thing under its commonest spelling, commonest first."""
    merged: dict[Value, int] = {}
    commonest: dict[str, Value] = {}
    for count, value in sorted(zip(counts, values, strict=True), key=lambda pair: -pair[0]):
        key = fold(value)
        name = commonest.setdefault(key, value)
        # In short codes case carries meaning ("a" and "A", "Aa" and "AA"), unless it is a slip:
        # a spelling under a quarter as common as the usual one.
        is_code = len(key) <= 2 and key != "no" and str(value).isascii() and str(value).isalpha()
        if is_code and 4 * count >= merged.get(name, 0):
            name = value
        if count:
            merged[name] = merged.get(name, 0) + count
    return dict(sorted(merged.items(), key=lambda item: (-item[1], str(item[0]))))
