"""Telling a column of free text from one of categories, names or codes."""

import re
from collections.abc import Sequence

from torchsvm.data.spelling import heading_words
from torchsvm.data.strings.terms import UNSPACED, WORD, folded

_TEXT_HEADING = re.compile(
    r"(text|title|headline|subject|body|content|message|msg|comment|review|desc|description|note"
    r"|summary|abstract|query|question|answer|sentence|utterance|tweet|post|caption|feedback"
    r"|complaint|reason|remark|memo|keyword|product|item)s?"
)
_NAME_HEADING = re.compile(r"(first|last|full|sur|user)?name|author|address|street")
_CODE_HEADING = re.compile(r"id|code|key|no|number|ref|hash|url|link")
_UNSPACED = re.compile(f"[{UNSPACED}]")
_CODE = re.compile(r"[\d@_/\\]")
_SAMPLED_CELLS, _SAMPLED_CHARACTERS = 200, 500
# Words in the average cell from which a column is text: if all speaks for it, if nothing does,
# if they are capitalised as names are, and if the heading says that they are names.
_ANY, _PHRASE, _LONG_NAME, _LONGEST_NAME = 0.75, 2.5, 5.5, 8


def has_text_heading(name: str) -> bool:
    heading = heading_words(name)
    return any(map(_TEXT_HEADING.fullmatch, heading)) and not _CODE_HEADING.fullmatch(heading[-1])


def is_prose(name: str, cells: Sequence[str], is_alone: bool) -> bool:
    """Of some distinct `cells`. `is_alone`: the table has no other column to learn from."""
    length, heading = mean_words(cells), heading_words(name)
    if has_text_heading(name):
        return length >= _ANY
    if any(
        pattern.fullmatch(word) for word in heading for pattern in (_NAME_HEADING, _CODE_HEADING)
    ):
        return length >= _LONGEST_NAME
    words = _plain_words(_sample(cells))
    is_capitalised = 4 * sum(word.lstrip("(\"'")[0].isupper() for word in words) > 3 * len(words)
    return length >= (_ANY if is_alone else _LONG_NAME if is_capitalised else _PHRASE)


def mean_words(cells: Sequence[str]) -> float:
    """Numbers and codes do not count. In a script without spaces, two signs make a word."""
    sample = _sample(cells)
    return (len(_plain_words(sample)) + len(_UNSPACED.findall("".join(sample))) / 2) / len(sample)


def lacks_words(cells: Sequence[str]) -> bool:
    """Whether most cells are one run of letters, as DNA is."""
    sample = _sample(cells)
    return 4 * sum(len(re.findall(WORD, folded(cell))) == 1 for cell in sample) > 3 * len(sample)


def _sample(cells: Sequence[str]) -> list[str]:
    return [cell[:_SAMPLED_CHARACTERS] for cell in cells[:: 1 + len(cells) // _SAMPLED_CELLS]]


def _plain_words(cells: Sequence[str]) -> list[str]:
    spaced = _UNSPACED.sub(" ", " ".join(cells)).split()
    return [word for word in spaced if not _CODE.search(word) and any(map(str.isalpha, word))]
