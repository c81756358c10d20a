"""Compiling rules into decision diagrams that the kernel can follow.

Each comparison is evaluated on every value that its features can take, and the results are stored. The rule language
therefore has only one interpreter, in `policies`, and the kernel does nothing but look results up.
"""

from collections.abc import Collection

import numpy as np
import pandas as pd

from ope.arrays import Bools
from ope.errors import PolicyError, shown
from policies.rules.conditions import Cases, Condition, Constant, Junction, Not, features_of
from policies.rules.rule import Rule
from sim.errors import WorldError
from sim.grounding.features import Features, find_feature
from sim.kernel.layout import NODE, Program

_MAX_ANSWERS = 2**25


def check_arms(rule: Rule, n_arms: int) -> None:
    """Raise a `PolicyError` if the rule picks an arm that the world does not have."""
    if rule.n_arms > n_arms:
        raise PolicyError(
            f"The rule {shown(rule)} picks arm {rule.n_arms - 1}, but this world's arms are 0 to {n_arms - 1}. "
            "Use only those."
        )


def compile_cases(cases: Cases, features: Features, readable: Collection[str]) -> Program:
    """Return a program that leads to the leaf of the first (condition, leaf) pair that holds, or else to leaf 0.

    The conditions may read only the features in `readable`.
    """
    nodes: list[tuple[int, ...]] = [()]
    answers: list[Bools] = [np.zeros(0, dtype=bool)]
    lookups: dict[Condition, tuple[int, ...]] = {}

    def tabulate(comparison: Condition) -> tuple[int, ...]:
        """Store the answers of a comparison of one or two features, and return the first four fields of its NODE."""
        names = sorted({find_feature(name, readable) for name in features_of(comparison)})
        sizes, offset = [features.largest[name] + 1 for name in names], sum(map(len, answers))
        if offset + np.prod(sizes) > _MAX_ANSWERS:
            raise WorldError("The rule compares too many pairs of features for a world with so many turns. Shorten it.")
        grid = np.indices(sizes).reshape(len(names), -1, order="F")
        frame = pd.DataFrame({name: features.decode(name, codes) for name, codes in zip(names, grid, strict=True)})
        answers.append(comparison.holds(frame))
        return features.position[names[0]], features.position[names[-1]], sizes[0] * (len(names) - 1), offset

    def add(condition: Condition, yes: int, no: int) -> int:
        """Add nodes that lead to `yes` if the condition holds and to `no` if not. Return where to enter them."""
        if isinstance(condition, Constant):
            return yes if condition.value else no
        if isinstance(condition, Not):
            return add(condition.inner, no, yes)
        if isinstance(condition, Junction):
            rest = yes if condition.word == "and" else no
            for part in reversed(condition.parts):
                rest = add(part, rest, no) if condition.word == "and" else add(part, yes, rest)
            return rest
        if condition not in lookups:
            lookups[condition] = tabulate(condition)
        nodes.append((*lookups[condition], yes, no))
        return len(nodes) - 1

    start = ~0
    for condition, leaf in reversed(cases):
        start = add(condition, ~leaf, start)
    nodes[0] = (0, 0, 0, 0, start, start)
    return Program(np.array(nodes, NODE), np.concatenate(answers))
