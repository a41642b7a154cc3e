"""How one file writes numbers, dates and missing values."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime

from torchsvm.data.errors import DataError
from torchsvm.data.options import ReadOptions
from torchsvm.data.spelling import Value

ALWAYS_MISSING = ("", "?", "NaN")
USUALLY_MISSING = (
    *("NA", "N/A", "null", "<NA>", "NaT", "\\N"),
    *("#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NAME?"),
)
_MISSING_FEATURES = (*ALWAYS_MISSING, *USUALLY_MISSING, "-", ".", "None")
SECONDS_A_DAY = 86_400
ISO = "ISO 8601"
_DATES = (
    *(ISO, "%Y/%m/%d", "%d.%m.%Y", "%d.%m.%y", "%d-%m-%Y", "%m-%d-%Y"),
    *("%d/%m/%Y", "%m/%d/%Y", "%d/%m/%y", "%m/%d/%y"),
    *("%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d, %Y", "%B %d, %Y"),
)
_TIMES = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
_NUMBER = {
    decimal: re.compile(
        rf"""(?P<bracket>\()? (?P<sign>[+-])? (?:[$€£¥][ ]?)?
        (?P<digits> (?=[{decimal}]?\d) (?:[1-9]\d{{0,2}} (?:[{group}'\ ]\d{{3}})+ | \d*)
            (?:[{decimal}]\d*)? (?:e[+-]?\d+)? | inf(?:inity)? )
        [ ]? (?P<unit>[%$€£¥])? (?(bracket)\)|(?P<minus>-)?)""",
        re.VERBOSE | re.IGNORECASE,
    )
    for decimal, group in (".,", ",.")
}


def parse_number(text: str, decimal: str) -> float | None:
    """The number that `text` spells under this decimal mark, if any.

    >>> parse_number("1.234,5", ","), parse_number("($12.50)", "."), parse_number("5%", ".")
    (1234.5, -12.5, 0.05)
    """
    plain = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-").strip()
    if not (match := _NUMBER[decimal].fullmatch(plain)):
        return None
    digits = re.sub("[,' ]" if decimal == "." else "[.' ]", "", match["digits"])
    value = float(digits.replace(",", ".")) / (100 if match["unit"] == "%" else 1)
    return -value if match["bracket"] or match["minus"] or match["sign"] == "-" else value


def is_number(text: str) -> bool:
    """Whether `text` is a number under either decimal mark."""
    return any(parse_number(text, decimal) is not None for decimal in ".,")


def parse_date(text: str, date_format: str) -> float | None:
    """Days since 1970, if `text` is a date in this format. A time without a zone counts as UTC."""
    for time in ("",) if date_format == ISO else _TIMES:
        with suppress(ValueError, re.error):
            if date_format == ISO:
                moment = datetime.fromisoformat(text)
            else:
                moment = datetime.strptime(text, date_format + time)
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() / SECONDS_A_DAY
    return None


class Notation:
    """One file's conventions: given as options, or settled by the first cells that show them."""

    def __init__(self, options: ReadOptions) -> None:
        self.decimal = options.decimal
        self.point_may_group = False  # in a file from a region where 1.234 can mean 1234
        self.percent_is_unit = True
        self.told_missing = list(map(str, options.missing))
        self.markers = (*_MISSING_FEATURES, *self.told_missing)
        self.missing_labels = options.missing_labels
        numbers = (parse_number(word, self.decimal or ".") for word in self.told_missing)
        self.missing_numbers = [number for number in numbers if number is not None]
        self._missing = {marker.strip().casefold() for marker in self.markers}
        self._always_missing = {m.strip().casefold() for m in (*ALWAYS_MISSING, *self.told_missing)}
        self._given_date_format = options.date_format
        self._date_formats: dict[str, str] = {}

    def is_missing(self, text: str, is_declared: bool = False) -> bool:
        """A word such as NA is a value like any other where it is declared to be one."""
        return text.strip().casefold() in (self._always_missing if is_declared else self._missing)

    def settle_decimal(self, cells: Iterable[str]) -> None:
        """Take the decimal mark under which more of these cells are numbers, if there is one."""
        if self.decimal is None:
            marked = [cell for cell in cells if "." in cell or "," in cell]
            point, comma = (sum(parse_number(c, d) is not None for c in marked) for d in ".,")
            if point != comma:
                self.decimal = "." if point > comma else ","

    def number(self, text: str) -> float:
        """The cell's number, NaN if it is missing. The error leaves the place to the caller."""
        if self.is_missing(text):
            return math.nan
        value = parse_number(text, self.decimal or ".")
        if value is None:
            raise DataError(
                f"{text!r} is not a number. Correct it, or name it in the option `missing`; in "
                "training, the column can also go in `categorical` or `ignore`."
            )
        if self.decimal is None and ("," in text or self.point_may_group):
            other = parse_number(text, ",")
            if other is not None and other != value:
                raise DataError(
                    f"{text!r} could be {value:g} or {other:g}. Set `decimal` to '.' or ','."
                )
        return math.nan if value in self.missing_numbers else value

    def word(self, value: Value) -> Value:
        """A label or category, with a decimal comma turned into the point that others expect."""
        is_fraction = self.decimal == "," and re.fullmatch(r"[+-]?\d+,\d+", str(value))
        return str(value).replace(",", ".") if is_fraction else value

    def date_format(self, column: str, cells: Sequence[str], usual: str = "") -> str | None:
        """The format that reads most of the column's cells. `usual` settles a tie."""
        if column in self._date_formats:
            return self._date_formats[column]
        given = [self._given_date_format] if self._given_date_format else []
        readings = {
            candidate: [parse_date(cell, candidate) for cell in cells]
            for candidate in dict.fromkeys([*given, usual or ISO, *_DATES])
            if any(parse_date(cell, candidate) is not None for cell in cells[:3])  # saves time
        }
        fewest = min((days.count(None) for days in readings.values()), default=len(cells))
        if 2 * fewest >= len(cells):
            return None
        best, *rivals = (name for name, days in readings.items() if days.count(None) == fewest)
        for rival in () if best in (*given, usual) else rivals:
            for cell, day, other in zip(cells, readings[best], readings[rival], strict=True):
                if day != other:
                    raise DataError(
                        f"{cell!r} could have the day or the month first. "
                        f"Set `date_format` to {best!r} or {rival!r}."
                    )
        return self._date_formats.setdefault(column, best)

    def date(self, text: str, date_format: str) -> float:
        """The cell's days since 1970, NaN if it is missing."""
        days = math.nan if self.is_missing(text) else parse_date(text, date_format)
        if days is None:
            raise DataError(
                f"{text!r} is not a date in the format {date_format}. "
                "Correct it, or set `date_format`."
            )
        return days
