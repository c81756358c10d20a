"""How a router reads text: a few linear scores of its encoding, and its length."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd

from ope.arrays import Bools, Floats
from ope.text.columns import WideField, lengths_of, texts_of
from policies.rules.conditions import Feature


@dataclass(frozen=True)
class TextScores:
    """Turns the wide features into standardized inputs: the scores, and then the logarithm of each one's length.

    Attributes:
        names: The wide features.
        fields: Their encodings. There are none if no score was worth keeping.
        coefficients: Little-endian single-precision floats, shape [the sum of the fields' widths, scores].
        centres: Subtracted from each input.
        spreads: What each is then divided by.
        never_empty: The features that training never saw empty.
        known: Scores that training has already computed, by feature, for each of its categories and then for "".
    """

    names: tuple[str, ...]
    fields: tuple[WideField, ...]
    coefficients: bytes = field(repr=False)
    centres: tuple[float, ...]
    spreads: tuple[float, ...]
    never_empty: tuple[str, ...]
    known: Mapping[str, Floats] = field(default_factory=dict, compare=False, repr=False)

    def __getstate__(self) -> dict[str, object]:
        """A worker builds the linear maps again."""
        return {name: value for name, value in vars(self).items() if name != "_maps"}

    @property
    def by_field(self) -> list[Floats]:
        """Each field's coefficients, shape [its width, scores]."""
        if not self.fields:
            return []
        table = np.frombuffer(self.coefficients, "<f4").reshape(-1, len(self.centres) - len(self.names)).astype(float)
        return np.split(table, np.cumsum([each.width for each in self.fields])[:-1])

    @cached_property
    def _maps(self) -> dict[str, Callable[[Sequence[str]], Floats]]:
        return {each.name: each.linear_map(table) for each, table in zip(self.fields, self.by_field, strict=True)}

    def unexpectedly_empty(self, inputs: Floats, among: tuple[str, ...]) -> Bools:
        """Mark the rows on which one of the features `among` those `never_empty` is empty. `inputs` end with ours."""
        columns = [
            k - len(self.names) for k, name in enumerate(self.names) if name in self.never_empty and name in among
        ]
        log_lengths = inputs[:, columns] * np.take(self.spreads, columns) + np.take(self.centres, columns)
        return np.asarray((log_lengths < 1e-6).any(axis=1))

    def inputs(self, frame: pd.DataFrame) -> Floats:
        """Return the inputs, shape [rows, scores + names]. A missing column raises `PolicyError`."""
        n_scores = len(self.centres) - len(self.names)
        inputs = np.zeros((len(frame), len(self.centres)))
        for k, name in enumerate(self.names):
            column = Feature(name).column(frame)
            inputs[:, n_scores + k] = np.log1p(lengths_of(column))
            if name in self.known:
                inputs[:, :n_scores] += self.known[name][column.cat.codes]
            elif n_scores:
                codes, texts = texts_of(column)
                inputs[:, :n_scores] += self._maps[name](texts)[codes]
        return (inputs - self.centres) / self.spreads
