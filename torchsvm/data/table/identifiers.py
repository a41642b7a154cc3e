"""Telling a column of numbers that only names the rows from one that measures them."""

import re

import numpy as np

from torchsvm.data.spelling import heading_words

_CERTAIN = re.compile(r"(?i:(^|[\W_])(id|index)$|^id[\W_]|^unnamed: 0(\.\d+)*$)|[a-z]I[dD]$")
# Last words that may also end the name of a measurement, as in "Reynolds number".
_LIKELY = re.compile(
    r"no|nr|num|number|#|code|key|ref|serial|seq|idx|row|record|entry|case|obs|sample|subject"
    r"|(patient|participant|respondent|customer|client|user|member|student|employee)(id|no)?"
    r"|mrn|order|invoice|ticket|account"
)
_QUANTITY = re.compile(
    r"(year|yr|month|week|day|date|hour|minute|second|sec|time|timestamp|t|age|dose|temp"
    r"|temperature|depth|height|weight|length|distance|size|score|price|amount|count)s?"
)
# Years, dates as 20240131, and seconds since 1970 rise in steps of one too.
_TIMES = ((1800, 2100), (1900_01_01, 2100_12_31), (1e9 + 1e6, 2.2e9))
_ENOUGH = 20  # fewer values may be in order by chance
_NEARLY_ALL = 0.9  # real tables have some duplicated or misplaced rows
_MOST_REPEATS = 5  # rows for each value, as in a patient's visits; more make it a group


def is_identifier(name: str, numbers: np.ndarray, is_alone: bool) -> bool:
    """`is_alone`: the table has no other column to learn from."""
    numbers = numbers[~np.isnan(numbers)]
    if not (np.isfinite(numbers).all() and (numbers == np.round(numbers)).all()):
        return False
    if _CERTAIN.search(name) and len(np.unique(numbers)) > _NEARLY_ALL * len(numbers):
        return True
    words = heading_words(name)
    if is_alone or len(numbers) < _ENOUGH or any(map(_QUANTITY.fullmatch, words)):
        return False
    steps = np.diff(numbers) * np.sign(numbers[-1] - numbers[0])
    low, high = numbers.min(), numbers.max()
    if _CERTAIN.search(name) or any(map(_LIKELY.fullmatch, words[-1:])):
        distinct, fewest = len(np.unique(numbers)), max(_ENOUGH, len(numbers) / _MOST_REPEATS)
        # In order, perhaps with a few rows for each; or a count of the rows, shuffled.
        is_ordered = (steps >= 0).mean() > _NEARLY_ALL and distinct >= fewest
        return bool(is_ordered or distinct > max(_NEARLY_ALL * len(numbers), (high - low) / 2))
    is_time = any(start <= low and high <= stop for start, stop in _TIMES)
    # A sorted measurement has ties or wide gaps. A count has neither, bar some removed rows.
    return bool(low >= 0 and not is_time and (steps > 0).all() and np.median(steps) == 1)
