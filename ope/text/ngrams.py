"""The default text encoder: TF-IDF of words and pairs of words, with each word's character n-grams.

A saved router relies on the patterns and constants here. Changing one needs a new version of its format.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from itertools import chain

import numpy as np
import pandas as pd

from ope.arrays import Floats, Ints, offsets_of
from ope.text.matrix import Sparse, selector

# A token is a flag such as --force, a word, a number, or one punctuation mark. In a command, all of them can matter.
# Chinese, Japanese and Thai put no spaces between words, so each of their characters is a token.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_TOKEN = rf"(?<![\w-])--?[^\W\d_{_UNSPACED}]+|[^\W\d_{_UNSPACED}]+|\d+|[^\s_]"
_LONG_NUMBER = re.compile(r"\d{4,}")  # most are ids, so only their length is kept
_CHARACTERS = (3, 4)  # the shortest and the longest character n-gram
_SPELLING_WEIGHT = 0.7  # of a word's character n-grams together, if the word itself has weight 1
_MIN_ROWS = 2  # nothing can be learned about a term from a single row


def _tokenizer() -> Callable[[str], list[str]]:
    from sklearn.feature_extraction.text import CountVectorizer

    return CountVectorizer(token_pattern=_TOKEN).build_tokenizer()


def _flatten(by_text: Sequence[list[str]]) -> tuple[Ints, Ints, list[str]]:
    """Return the text that each item is in, each item's index among the distinct ones, and those distinct items."""
    lengths = np.fromiter(map(len, by_text), np.int64, len(by_text))
    codes, distinct = pd.factorize(np.fromiter(chain.from_iterable(by_text), object, lengths.sum()))
    return np.repeat(np.arange(len(by_text)), lengths), codes, distinct.tolist()


def _presence(row: Ints, column: Ints, shape: tuple[int, int]) -> Sparse:
    """Return the matrix that has a 1 in each of these cells, however often a cell is listed."""
    from scipy.sparse import csr_array

    cells = np.sort(row * shape[1] + column)
    row, column = np.divmod(cells[np.diff(cells, prepend=-1) > 0], max(shape[1], 1))
    index = np.int32 if len(row) < 2**31 else np.int64
    starts = offsets_of(np.bincount(row, minlength=shape[0])).astype(index)
    return csr_array((np.ones(len(row), dtype=np.float32), column.astype(index), starts), shape=shape)


@dataclass(frozen=True)
class TermCounts:
    """The terms of some texts: their tokens in lower case, and each pair of adjacent tokens.

    `CountVectorizer` would drop unknown words, whose spelling is needed. It also makes a string of every pair that it
    meets, which takes most of its time, and here only the distinct pairs get one.

    Attributes:
        row_of_text: Each text's row in `present`, shape [texts]. Texts that differ only in long numbers share one.
        present: 1 where a term occurs, shape [rows, terms].
        terms: The term in each column.
    """

    row_of_text: Ints
    present: Sparse
    terms: list[str]

    @classmethod
    def of(cls, texts: Sequence[str], tokenize: Callable[[str], list[str]] | None = None) -> "TermCounts":
        """Count the terms. A caller that has many single texts can keep a `tokenize` and pass it in."""
        rows: dict[str, int] = {}
        plain = (_LONG_NUMBER.sub(lambda number: "0" * len(number[0]), text.lower()) for text in texts)
        row_of_text = np.array([rows.setdefault(text, len(rows)) for text in plain], dtype=np.int64)
        row, token, tokens = _flatten(list(map(tokenize or _tokenizer(), rows)))
        adjacent = row[1:] == row[:-1]
        pair, pairs = pd.factorize((token[:-1] * len(tokens) + token[1:])[adjacent])
        terms = tokens + [f"{tokens[each // len(tokens)]} {tokens[each % len(tokens)]}" for each in pairs.tolist()]
        cells = np.concatenate([row, row[1:][adjacent]]), np.concatenate([token, len(tokens) + pair])
        return cls(row_of_text, _presence(*cells, (len(rows), len(terms))), terms)


@dataclass(frozen=True)
class NGrams:
    """A fitted vocabulary. The encoded columns are its `terms` and then its `grams`.

    Attributes:
        terms: The tokens and pairs of tokens that training saw more than once.
        frequencies: The number of distinct training texts that have each term.
        n_texts: The number of distinct training texts.
        grams: The character n-grams of the training words. Through them, a new word resembles those spelled like it.
    """

    terms: tuple[str, ...] = field(repr=False)
    frequencies: tuple[int, ...] = field(repr=False)
    n_texts: int
    grams: tuple[str, ...] = field(repr=False)

    @classmethod
    def fit(cls, counts: TermCounts, rows: Ints) -> "NGrams":
        """Choose the vocabulary. `rows` has the number of log rows with each text, shape [texts]."""
        occurrences = np.bincount(counts.row_of_text, rows, counts.present.shape[0]) @ counts.present
        kept = np.flatnonzero(occurrences >= _MIN_ROWS)
        frequencies = np.bincount(counts.present.indices, minlength=len(counts.terms))[kept]
        *_, grams = _flatten(list(map(_spelling_analyzer(), counts.terms)))
        grams = grams or [""]  # `_spellings` puts an unknown n-gram in column 0, with a value of 0
        return cls(
            tuple(counts.terms[k] for k in kept), tuple(frequencies.tolist()), counts.present.shape[0], tuple(grams)
        )

    @property
    def width(self) -> int:
        """The number of encoded columns."""
        return len(self.terms) + len(self.grams)

    def factors(self, texts: Sequence[str], counts: TermCounts | None = None) -> tuple[Sparse, Sparse, Sparse]:
        """Return three matrices whose product is the encoded texts, shape [texts, width]."""
        from scipy.sparse import hstack

        counts = counts or TermCounts.of(texts, self._analyzers[0])
        weighted, position = self._weighted(counts)
        expansion = hstack([selector(position, len(self.terms)), self._spellings(counts.terms)], format="csr")
        return selector(counts.row_of_text, weighted.shape[0]), weighted, expansion

    def linear_map(self, coefficients: Floats) -> Callable[[Sequence[str]], Floats]:
        """Return the function from texts to their encoding times `coefficients`, shape [texts, k]."""
        own, by_gram = np.split(coefficients, [len(self.terms)])
        # A known word's n-grams are added to it once, here, which keeps a live decision quick.
        by_term = np.vstack([own + self._spellings(self.terms) @ by_gram, np.zeros(coefficients.shape[1])])

        def apply(texts: Sequence[str]) -> Floats:
            counts = TermCounts.of(texts, self._analyzers[0])
            weighted, position = self._weighted(counts)
            values = by_term[position]
            if new := [k for k in np.flatnonzero(position < 0) if _is_word(counts.terms[k])]:
                values[new] = self._spellings([counts.terms[k] for k in new]) @ by_gram
            return (weighted @ values)[counts.row_of_text]

        return apply

    def __getstate__(self) -> dict[str, object]:
        """Send only the vocabulary to a worker, which builds the cached tables again."""
        return {each.name: getattr(self, each.name) for each in fields(self)}

    @cached_property
    def _analyzers(self) -> tuple[Callable[[str], list[str]], Callable[[str], list[str]]]:
        return _tokenizer(), _spelling_analyzer()

    @cached_property
    def _positions(self) -> tuple[dict[str, int], dict[str, int]]:
        return {term: k for k, term in enumerate(self.terms)}, {gram: k for k, gram in enumerate(self.grams)}

    @cached_property
    def _idf(self) -> Floats:
        """The inverse document frequency of each term, and last that of an unknown one."""
        return 1 + np.log((1 + self.n_texts) / (1 + np.array([*self.frequencies, 1.0])))

    def _weighted(self, counts: TermCounts) -> tuple[Sparse, Ints]:
        """Return `counts.present` as TF-IDF rows of length 1, and the position of each of its terms, or -1."""
        position = np.array([self._positions[0].get(term, -1) for term in counts.terms], dtype=np.int64)
        return _unit_rows(counts.present, self._idf[position][counts.present.indices]), position

    def _spellings(self, terms: Sequence[str]) -> Sparse:
        """Return each term's known character n-grams, shape [terms, grams]."""
        from scipy.sparse import csr_array

        row, gram, grams = _flatten(list(map(self._analyzers[1], terms)))
        present = _presence(row, gram, (len(terms), len(grams)))
        position = np.array([self._positions[1].get(each, -1) for each in grams], dtype=np.int32)[present.indices]
        values = _SPELLING_WEIGHT * _unit_rows(present, present.data).data * (position >= 0)
        return csr_array((values, np.maximum(position, 0), present.indptr), shape=(len(terms), len(self.grams)))


def _is_word(term: str) -> bool:
    return len(term) > 2 and term.lstrip("-").isalpha()


def _spelling_analyzer() -> Callable[[str], list[str]]:
    """Return the function from a term to its character n-grams. Only a word has any."""
    from sklearn.feature_extraction.text import CountVectorizer

    analyze = CountVectorizer(analyzer="char_wb", ngram_range=_CHARACTERS).build_analyzer()
    return lambda term: analyze(term) if _is_word(term) else []


def _unit_rows(pattern: Sparse, values: Floats) -> Sparse:
    """Return the matrix that has these values in the pattern's cells, with each row scaled to length 1."""
    row = np.repeat(np.arange(pattern.shape[0]), np.diff(pattern.indptr))
    scaled = values / np.sqrt(np.bincount(row, values**2))[row]
    return type(pattern)((scaled.astype(np.float32), pattern.indices, pattern.indptr), shape=pattern.shape)
