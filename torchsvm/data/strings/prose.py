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
_NAME_HEADING = re.compile(r"(first|last|full|sur|user)?name|author|address|street|id|code|key")
_UNSPACED = re.compile(f"[{UNSPACED}]")
_CODE = re.compile(r"[\d@_/\\]")
_SAMPLED_CELLS, _SAMPLED_CHARACTERS = 200, 500
# Words in the average cell from which a column is text: if all speaks for it, if nothing does,
# if they are capitalised as names are, and if the heading says that they are names.
_ANY, _PHRASE, _LONG_NAME, _LONGEST_NAME = 0.75, 2.5, 5.5, 8


def is_prose(name: str, cells: Sequence[str], is_alone: bool) -> bool:
    """Of some distinct `cells`. `is_alone`: the table has no other column to learn from."""
    sample = _sample(cells)
    spaced = _UNSPACED.sub(" ", " ".join(sample)).split()
    words = [word for word in spaced if not _CODE.search(word) and any(map(str.isalpha, word))]
    length = (len(words) + len(_UNSPACED.findall("".join(sample))) / 2) / len(sample)
    heading = heading_words(name)
    if is_alone or any(map(_TEXT_HEADING.fullmatch, heading)):
        return length >= _ANY
    if any(map(_NAME_HEADING.fullmatch, heading)):
        return length >= _LONGEST_NAME
    is_capitalised = 4 * sum(word.lstrip("(\"'")[0].isupper() for word in words) > 3 * len(words)
    return length >= (_LONG_NAME if is_capitalised else _PHRASE)


def lacks_words(cells: Sequence[str]) -> bool:
    """Whether most cells are one run of letters, as DNA is."""
    sample = _sample(cells)
    return 4 * sum(len(re.findall(WORD, folded(cell))) == 1 for cell in sample) > 3 * len(sample)


def _sample(cells: Sequence[str]) -> list[str]:
    return [cell[:_SAMPLED_CHARACTERS] for cell in cells[:: 1 + len(cells) // _SAMPLED_CELLS]]
