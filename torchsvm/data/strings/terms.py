"""Text as tf-idf features of its terms, which are hashed so that no vocabulary has to be held."""

import unicodedata
from base64 import b64decode, b64encode
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from scipy import sparse

from torchsvm.data.preprocessing import Column

# Stored models depend on everything from here to `_vectoriser`.
HASHES = 1 << 24  # so many that a common term hardly ever shares its number with another
UNKNOWN = HASHES  # stands for all other terms, with the length that they would have together
LETTERS = "letters"  # the `unit` of a column whose cells are not made of words
LETTER_RUNS = 2, 5
# Thai, Lao, Burmese, Khmer, kana, Han and Hangul run words together, so each sign is a word.
UNSPACED = (
    r"\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
    r"\U00020000-\U0003ffff"
)
_SIGNS = UNSPACED + r"\u2600-\u27bf\U0001f300-\U0001faff"  # with emoji
# Words are what lies between these, because \w would break them at every Indic vowel.
_GAPS = (
    r"\s\x00-/:-@\[-`{-\xbf\u060c\u061b\u061f\u06d4\u0964\u0965\u0f0b\u0f0d\u1361\u1362"
    r"\u2000-\u200b\u200e-\u25ff\u3000-\u303f\ufe00-\ufe0f"
)
WORD = f"[^{_GAPS}{_SIGNS}]+|[{_SIGNS}]"

FEW_TERMS = 1 << 15  # up to here, even those of a single row are kept
SEARCHED_ENTRIES = 1 << 19  # searching for more takes longer than filling a table of all hashes


def folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def _vectoriser(column: Column) -> Any:
    from sklearn.feature_extraction.text import HashingVectorizer

    terms: dict[str, Any] = {"token_pattern": WORD, "ngram_range": (1, 2)}
    if column.unit == LETTERS:
        terms = {"analyzer": "char_wb", "ngram_range": LETTER_RUNS}
    counting = {"alternate_sign": False, "norm": None, "dtype": np.float32}
    return HashingVectorizer(preprocessor=folded, n_features=HASHES, **terms, **counting)


def count_terms(column: Column, texts: Sequence[str]) -> sparse.csr_array:
    """``(texts, HASHES)``"""
    if not len(texts):
        return sparse.csr_array((0, HASHES), dtype=np.float32)
    return sparse.csr_array(_vectoriser(column).transform(texts))


def terms_by_hash(column: Column, texts: Iterable[str]) -> dict[int, str]:
    from sklearn.utils import murmurhash3_32

    analyse = _vectoriser(column).build_analyzer()
    return {abs(murmurhash3_32(term)) % HASHES: term for text in texts for term in analyse(text)}


def choose_terms(
    counts: Iterable[sparse.csr_array], most: int, finds_outliers: bool
) -> dict[str, str]:
    """`Column.terms` and `Column.idf` for those that are in the most of these rows.

    Without its unknown words, a strange text would look like the most ordinary one. So a model that
    `finds_outliers` keeps rare terms, and gets `UNKNOWN` as its last.
    """
    rows_with, rows = np.zeros(HASHES, np.int32), 0
    for block in counts:
        np.add.at(rows_with, block.indices, np.int32(1))
        rows += block.shape[0]
    # For each number of rows, the terms that are in at least so many.
    at_least = np.bincount(rows_with[rows_with > 0], minlength=3)[::-1].cumsum()[::-1]
    fewest = 1 if finds_outliers or at_least[1] <= FEW_TERMS or not at_least[2] else 2
    kept = np.flatnonzero(rows_with >= max(fewest, int((at_least > most).sum()) - 1))
    kept = np.sort(kept[np.argsort(-rows_with[kept], kind="stable")[:most]])
    idf = np.log((1 + rows) / (1 + rows_with[kept])) + 1
    if finds_outliers and len(kept):
        kept, idf = np.r_[kept, UNKNOWN], np.r_[idf, np.log(1 + rows) + 1]
    packed = {"terms": kept.astype("<i4"), "idf": idf.astype("<f4")}
    return {name: b64encode(values.tobytes()).decode() for name, values in packed.items()}


@lru_cache(maxsize=16)
def decoded(column: Column) -> tuple[np.ndarray, np.ndarray]:
    """Its terms' hashes and idf."""
    return np.frombuffer(b64decode(column.terms), "<i4"), np.frombuffer(
        b64decode(column.idf), "<f4"
    )


class TfIdf:
    """From a column's counts to its features, as `TfidfTransformer(sublinear_tf=True)` gives."""

    def __init__(self, column: Column) -> None:
        self.hashes, self.idf = decoded(column)
        self._entries = 0

    @cached_property
    def _table(self) -> np.ndarray:
        table = np.zeros(HASHES + 1, np.int32)
        table[self.hashes] = np.arange(1, len(self.hashes) + 1)
        return table

    def _places(self, hashes: np.ndarray) -> np.ndarray:
        """From 1, and 0 for an unknown term."""
        self._entries += len(hashes)
        if self._entries > SEARCHED_ENTRIES:
            return self._table.take(hashes)
        places = self.hashes.searchsorted(hashes, "right").astype(np.int32)
        return places * (self.hashes[places - 1] == hashes)

    def __call__(self, counts: sparse.csr_array) -> sparse.csr_array:
        from sklearn.utils.sparsefuncs_fast import inplace_csr_row_normalize_l2

        places = self._places(counts.indices)
        unknown = counts.data * (places == 0) if self.hashes[-1] == UNKNOWN else None
        kept = np.flatnonzero(places)
        places, ends = places[kept] - 1, kept.searchsorted(counts.indptr).astype(np.int32)
        values = (np.log(counts.data[kept]) + 1) * self.idf[places]
        x = sparse.csr_array((values, places, ends), (counts.shape[0], len(self.idf)))
        if unknown is not None:
            sums = np.diff(np.r_[0, unknown.cumsum(dtype=float)][counts.indptr])
            last = (np.sqrt(sums) * self.idf[-1]).astype(np.float32)[:, None]
            x = sparse.hstack([x[:, :-1], sparse.csr_array(last)], format="csr")
        inplace_csr_row_normalize_l2(x)
        return x
