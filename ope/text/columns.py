"""Columns that a few indicators cannot describe: free text, and categories with very many values.

Both are called wide columns, because each is encoded as thousands of sparse ones.
"""

import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd

from ope.arrays import Bools, Floats, Ints
from ope.files.cells import cell_text, distinct_texts
from ope.text.encoders import SentenceEncoder, TextEncoder, Transformer
from ope.text.matrix import WideMatrix, selector
from ope.text.ngrams import NGrams, TermCounts
from ope.tuning import TUNING

Kind = Literal["plain", "categories", "text", "id"]

_SAMPLE = 1000  # distinct values that are looked at, to tell what a column holds
_ID_PART = "[A-Za-z0-9_:+-]*"
_ID = rf"{_ID_PART}\d{_ID_PART}( [\d:+-]+)?(\.\d{_ID_PART})?"  # such as call_8f3k2, a UUID, or a date with its time
_LONGEST_CATEGORY = 100  # characters; a longer value is known only by its words


def kind_of(column: pd.Series) -> Kind:
    """Return "text" or "categories" for a wide column, "id" if its values only label rows, and otherwise "plain"."""
    if not isinstance(column.dtype, pd.CategoricalDtype):
        return "plain"
    values = column.cat.categories.astype("str")
    sample = values[:: max(1, len(values) // _SAMPLE)]
    if len(values) <= TUNING.max_levels:
        is_prose = len(values) > 2 and np.mean(sample.str.count(r"\s")) >= 2
        return "text" if is_prose else "plain"
    if len(values) > column.count() / 2 and np.mean(sample.str.fullmatch(_ID)) > 0.9:
        return "id"
    return "text" if np.mean(sample.str.contains(r"[\s(/]")) > 0.2 or len(values) > len(column) / 2 else "categories"


@dataclass(frozen=True)
class WideField:
    """How one wide column is encoded: an indicator for each of its repeated `values`, then its encoder's columns."""

    name: str
    values: tuple[str, ...] = field(repr=False)
    encoder: TextEncoder

    @property
    def width(self) -> int:
        """The number of encoded columns."""
        return len(self.values) + self.encoder.width

    @cached_property
    def _position(self) -> dict[str, int]:
        return {value: k for k, value in enumerate(self.values)}

    def positions(self, texts: Sequence[str]) -> Ints:
        """Return each text's index among `values`, or -1, shape [texts]."""
        return np.array([self._position.get(text, -1) for text in texts], dtype=np.int64)

    def matrix(self, texts: Sequence[str], factors: tuple[Any, ...] | None = None) -> WideMatrix:
        """Encode the texts, shape [texts, width]. `factors` are the encoder's, if they are at hand."""
        same = selector(np.arange(len(self.values)), len(self.values))
        whole = WideMatrix((selector(self.positions(texts), len(self.values)), same, same))
        return WideMatrix.side_by_side([whole, WideMatrix(factors or self.encoder.factors(texts))])

    def linear_map(self, coefficients: Floats) -> Callable[[Sequence[str]], Floats]:
        """Return the function from texts to their `matrix` times `coefficients`, shape [texts, k]."""
        by_value = np.vstack([coefficients[: len(self.values)], np.zeros(coefficients.shape[1])])
        apply = self.encoder.linear_map(coefficients[len(self.values) :])
        return lambda texts: by_value[self.positions(texts)] + apply(texts)


def coded_texts(column: pd.Series) -> tuple[Ints, pd.Index]:
    """Return what `distinct_texts` does, but quickly for a log's own column, whose categories are distinct already."""
    is_coded = isinstance(column.dtype, pd.CategoricalDtype) and column.cat.categories.dtype == "str"
    if not is_coded or len(column) < len(column.cat.categories) / 2:
        return distinct_texts(column)
    texts = column.cat.categories.str.strip().append(pd.Index([""]))
    return column.cat.codes.to_numpy(np.int64) % len(texts), texts


def texts_of(column: pd.Series) -> tuple[Ints, list[str]]:
    """Return `distinct_texts`, with the texts as a list. It is quick for the one row of a live decision."""
    if len(column) == 1:
        return np.zeros(1, dtype=np.int64), [cell_text(column.iloc[0])]
    codes, texts = distinct_texts(column)
    return codes, texts.tolist()


def lengths_of(column: pd.Series) -> Floats:
    """Return each text's number of characters, shape [rows]."""
    if len(column) == 1:
        return np.array([len(cell_text(column.iloc[0]))], dtype=float)
    codes, texts = coded_texts(column)
    return texts.str.len().to_numpy(dtype=float)[codes]


def encode(fields: Sequence[WideField], rows: pd.DataFrame) -> WideMatrix:
    """Encode rows that the fields were not fitted on, shape [rows, the sum of their widths]."""
    pairs = ((each, *texts_of(rows[each.name])) for each in fields)
    return WideMatrix.side_by_side([each.matrix(texts).take(codes) for each, codes, texts in pairs])


@dataclass(frozen=True)
class EncodedColumn:
    """The distinct values of one wide column, encoded once. The last is "", which stands for a missing value."""

    name: str
    source: pd.Series
    text_encoder: Any

    @cached_property
    def texts(self) -> list[str]:
        return [*self.source.cat.categories.astype("str"), ""]

    @cached_property
    def counts(self) -> TermCounts:
        """The terms of `texts`. A tree needs them with any encoder, to find phrases for its rule."""
        return TermCounts.of(self.texts)

    @cached_property
    def field(self) -> WideField:
        rows = np.bincount(self.codes(self.source), minlength=len(self.texts))
        repeated = (self.texts[k] for k in np.flatnonzero(rows[:-1] >= TUNING.min_rows_per_value))
        values = tuple(text for text in repeated if len(text) <= _LONGEST_CATEGORY)
        if self.text_encoder is None:
            return WideField(self.name, values, NGrams.fit(self.counts, rows))
        if isinstance(self.text_encoder, SentenceEncoder):
            return WideField(self.name, values, self.text_encoder)
        return WideField(self.name, values, Transformer.fit(self.text_encoder, self.texts))

    @cached_property
    def matrix(self) -> WideMatrix:
        """The encoded `texts`."""
        encoder = self.field.encoder
        return self.field.matrix(
            self.texts, encoder.factors(self.texts, self.counts) if isinstance(encoder, NGrams) else None
        )

    def contains(self, phrase: str) -> Bools:
        """Return whether each of `texts` has the phrase."""
        return np.append(self.source.cat.categories.str.contains(phrase, regex=False), False)

    def codes(self, column: pd.Series) -> Ints:
        """Return the index in `texts` of each row of the column or of a part of it, shape [rows]."""
        return column.cat.codes.to_numpy(np.int64) % len(self.texts)


class WideColumns:
    """The wide columns of a log. A log's parts share this object, so each column is encoded at most once.

    The encoders see no outcome and no arm, so they can be fitted on the whole log without leaking between folds.
    """

    def __init__(self, rows: pd.DataFrame, text_encoder: Any = None) -> None:
        self._rows, self.text_encoder = rows, text_encoder
        self._kinds: dict[str, Kind] = {}
        self._encoded: dict[str, EncodedColumn] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        """A lock cannot be sent to a worker, and the encoded columns are not worth sending."""
        return WideColumns, (self._rows, self.text_encoder)

    def kind(self, name: str) -> Kind:
        """Return `kind_of` a column of the whole log."""
        if name not in self._kinds:
            self._kinds[name] = kind_of(self._rows[name]) if name in self._rows else "plain"
        return self._kinds[name]

    def among(self, names: Iterable[str]) -> tuple[str, ...]:
        """Return those of the columns that are wide."""
        return tuple(name for name in names if self.kind(name) in ("text", "categories"))

    def __getitem__(self, name: str) -> EncodedColumn:
        encoder = self.text_encoder if self.kind(name) == "text" else None
        return self._encoded.setdefault(name, EncodedColumn(name, self._rows[name], encoder))

    def matrix(self, names: Sequence[str], rows: pd.DataFrame) -> WideMatrix:
        """Encode these columns for some of the log's rows, shape [rows, the sum of their fields' widths]."""
        with self._lock:
            whole = [self[name].matrix for name in names]
        taken = (matrix.take(self[name].codes(rows[name])) for name, matrix in zip(names, whole, strict=True))
        return WideMatrix.side_by_side(list(taken))
