"""Rules in a form that the kernel can follow.

Each comparison is put to every value that its features can take, and the answers are stored. So the rule language
has one interpreter, and the kernel only looks up.
"""

from collections.abc import Collection

import numpy as np
import pandas as pd

from ope.arrays import Bools
from policies.rules.conditions import Cases, Condition, Constant, Junction, Not, features_of
from sim.errors import WorldError
from sim.grounding.features import Features
from sim.kernel.layout import NODE, Program

_MAX_ANSWERS = 2**25


def program(cases: Cases, features: Features, readable: Collection[str]) -> Program:
    """It leads to the number of the first case that holds, and to 0 if none does."""
    builder, start = _Builder(features, readable), ~0
    for condition, leaf in reversed(cases):
        start = builder.entry(condition, ~leaf, start)
    builder.nodes[0] = (0, 0, 0, 0, start, start)
    return Program(np.array(builder.nodes, NODE), np.concatenate(builder.answers))


class _Builder:
    def __init__(self, features: Features, readable: Collection[str]) -> None:
        self.features, self.readable = features, readable
        self.nodes: list[tuple[int, ...]] = [()]
        self.answers: list[Bools] = [np.zeros(0, dtype=bool)]
        self._lookups: dict[Condition, tuple[int, ...]] = {}

    def entry(self, condition: Condition, yes: int, no: int) -> int:
        """A node from which the walk ends at `yes` if the condition holds, and else at `no`."""
        if isinstance(condition, Constant):
            return yes if condition.value else no
        if isinstance(condition, Not):
            return self.entry(condition.inner, no, yes)
        if isinstance(condition, Junction):
            rest = yes if condition.word == "and" else no
            for part in reversed(condition.parts):
                rest = self.entry(part, rest, no) if condition.word == "and" else self.entry(part, yes, rest)
            return rest
        if condition not in self._lookups:
            self._lookups[condition] = self._lookup(condition)
        self.nodes.append((*self._lookups[condition], yes, no))
        return len(self.nodes) - 1

    def _lookup(self, comparison: Condition) -> tuple[int, ...]:
        features, offset = self.features, sum(map(len, self.answers))
        names = sorted({features.find(name, self.readable) for name in features_of(comparison)})
        sizes = [features.largest[name] + 1 for name in names]
        if offset + np.prod(sizes) > _MAX_ANSWERS:
            raise WorldError("The rule compares too many pairs of features for a world with so many turns. Shorten it.")
        grid = np.indices(sizes).reshape(len(names), -1, order="F")
        frame = pd.DataFrame({name: features.values(name, codes) for name, codes in zip(names, grid, strict=True)})
        self.answers.append(comparison.holds(frame))
        return features.position[names[0]], features.position[names[-1]], sizes[0] * (len(names) - 1), offset
