"""Numbers that are written with a unit, such as "20.1 kg", or as a time of day."""

import math
import re
from collections import Counter

from torchsvm.data.errors import DataError
from torchsvm.data.notation import Notation, is_number

CLOCK = "hours since midnight"
_TIME = re.compile(r"(\d+):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?(?:\s?([ap])\.?m\.?)?", re.IGNORECASE)
PERCENT = "%"
_SIGN = re.compile("[$€£¥%]")
_WORD = r"(?:[^\W\d_]|°)+[23]?"
_UNIT_AFTER = re.compile(rf"(?P<number>.*?\d)\s?(?P<unit>{_WORD}(?:[ /]{_WORD})?)\.?")
_UNIT_BEFORE = re.compile(r"(?P<unit>USD|EUR|GBP|JPY|CNY|INR|CHF|CAD|AUD)\s?(?P<number>.+)")
_LONGEST_CELL = 50  # more is prose, and slow to search
_MOST_UNITS = 3  # more kinds of ending are addresses, ordinals or codes
_MANY_VALUES = 8  # fewer whole numbers may be the steps of a scale
_MORE_THAN_A_SCALE = 20  # with a unit, as in "2 years", a scale can have more steps


def _hours(cell: str) -> float | None:
    """Past 24 hours, "45:30" would be minutes and seconds."""
    if not (match := _TIME.fullmatch(cell)):
        return None
    hours, minutes, seconds = (float(part or 0) for part in match.groups()[:3])
    if hours > (12 if match[4] else math.inf if match[3] else 24):
        return None
    if match[4]:
        hours = hours % 12 + 12 * (match[4] in "pP")
    return hours + minutes / 60 + seconds / 3600


def _signs(text: str) -> list[str]:
    return _SIGN.findall(text.replace("\N{FULLWIDTH PERCENT SIGN}", PERCENT))


def split_unit(cell: str) -> tuple[str, str]:
    """The cell's number and its unit, or the cell and no unit.

    >>> split_unit("1,5 km/h"), split_unit("$12"), split_unit("1e5")
    (('1,5', 'km/h'), ('$12', '$'), ('1e5', ''))
    """
    if is_number(cell):
        return cell, "".join(_signs(cell)[:1])
    if len(cell) <= _LONGEST_CELL:
        match = _UNIT_AFTER.fullmatch(cell) or _UNIT_BEFORE.fullmatch(cell)
        if match and is_number(match["number"]):
            return match["number"], match["unit"]
    return cell, ""


def _fold(unit: str) -> str:
    """Without plural and letter case, except where case tells mW from MW, or Mb from MB."""
    if len(unit) <= 3 and (unit.startswith(("m", "M")) or unit.endswith(("b", "B"))):
        return unit
    return unit.casefold().removesuffix("s" * (len(unit) > 2))


def find_unit(sample: list[str]) -> str | None:
    """The unit ("" for none) if these distinct cells are numbers, but for a few to be reported.

    Mixed codes ("A/5 21171", "113803", "12B") and short scales ("1", "2", "3+") are not.
    """

    def are_most(numbers: list[str], many: int) -> bool:
        strays = len(sample) - len(numbers)
        is_measured = len(numbers) >= many or any("." in cell or "," in cell for cell in numbers)
        # Typing slips: a handful, and one in twenty of a large sample.
        is_few = strays < len(numbers) and strays <= 3 + len(sample) / 20
        return not strays or (is_measured and is_few)

    if are_most(numbers := list(filter(is_number, sample)), _MANY_VALUES):
        signs = Counter(_signs("".join(numbers)))
        return max(signs, key=signs.__getitem__, default="")
    if are_most([cell for cell in sample if _hours(cell) is not None], _MANY_VALUES):
        return CLOCK
    parts = [part for part in map(split_unit, sample) if is_number(part[0])]
    numbers, units = [number for number, _ in parts], Counter(unit for _, unit in parts if unit)
    kinds = len(set(map(_fold, units)))
    if not (0 < kinds <= _MOST_UNITS and are_most(numbers, _MORE_THAN_A_SCALE)):
        return None
    is_spaced = any(len(cell.split()) > 1 for cell in sample)
    is_many = len(set(numbers)) >= _MANY_VALUES
    if not all(map(str.isdecimal, numbers)):
        is_measured = True
    elif kinds == 1 and units.total() == len(numbers):
        is_measured = is_spaced or is_many
    else:
        is_measured = is_many and (is_spaced or not "".join(units).isupper())
    return units.most_common(1)[0][0] if is_measured else None


def without_unit(cell: str, notation: Notation) -> float:
    """The cell's number in a column of plain ones, where "14%" could be meant as 14 or as 0.14."""
    value = notation.number(cell)
    if notation.percent_is_unit and abs(value) > 0 and PERCENT in _signs(cell):
        raise DataError(f"{cell!r} is in '%', but this column has plain numbers. Convert it.")
    return value


def in_unit(cell: str, unit: str, notation: Notation, allow_bare: bool) -> float:
    """The cell's number in `unit`, NaN if it is missing. No other unit is taken for it."""
    if notation.is_missing(cell):
        return math.nan
    if unit == CLOCK:
        if (hours := _hours(cell)) is None:
            raise DataError(f"{cell!r} is not a time. Correct it, or name it in `missing`.")
        return hours
    number, written = split_unit(cell)
    value = notation.number(number)
    if written == PERCENT and not notation.percent_is_unit:
        written = ""
    allow_bare = allow_bare and unit != PERCENT  # 0.5 could be 0.5% or 50%
    is_unitless = not written and (allow_bare or value == 0 or math.isnan(value))
    if not (is_unitless or _fold(written) == _fold(unit)):
        raise DataError(
            f"{cell!r} is not in {unit!r}, the unit of this column. Convert it; in training, the "
            "column can also go in `categorical` or `ignore`."
        )
    return value
