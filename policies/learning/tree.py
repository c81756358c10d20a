"""The shallow tree that earns the most, found by exhaustive search."""

import numpy as np
import pandas as pd

from ope.arrays import Bools, Floats, Ints
from policies.learning.lesson import Lesson
from policies.learning.splits import candidate_splits
from policies.routers.models import Trees
from policies.rules.branching import either
from policies.rules.conditions import Condition, Constant
from policies.rules.rule import Rule

MOST_SPLITS = {1: 2000, 2: 500, 3: 100}  # by depth; the search takes this number to that power
_LEAST_LEAF_SHARE, _LEAST_LEAF_ROWS = 0.01, 20
_SPLIT_PRICE = 0.002  # as a share of all that is at stake
_CHUNK_ROWS = 20_000


class TreeSearch:
    """Totals over every conjunction of splits are taken once. They give the best tree at any price."""

    def __init__(self, lesson: Lesson, depth: int) -> None:
        self._lesson, self._splits, self._found = (
            lesson,
            candidate_splits(lesson, MOST_SPLITS[depth]),
            dict[bytes, Rule](),
        )
        rows = lesson.weight > 0
        frame, exposure = lesson.features[rows], lesson.weight[rows, None] * lesson.allowed[rows, 1:]
        amounts = np.column_stack([exposure * lesson.smoothed[rows], exposure, np.ones(len(frame))])
        # Split 0 holds everywhere, and stands for not splitting.
        holds = np.column_stack([np.ones(len(frame), dtype=bool), *(split.yes.holds(frame) for split in self._splits)])
        self._totals = _totals(*_merged(holds, amounts), depth)
        self._least = max(_LEAST_LEAF_ROWS, _LEAST_LEAF_SHARE * len(frame))
        self._split_price = np.r_[0.0, np.ones(len(self._splits))] * _SPLIT_PRICE
        self._split_price *= np.abs(lesson.smoothed[rows]).max(axis=1) @ lesson.weight[rows] + 1e-300

    def arms(self, charges: Floats) -> Ints:
        return self._rule(charges).arms(self._lesson.features)

    def model(self, charges: Floats, lower_charges: Floats, share: float) -> Trees:
        return Trees(self._rule(charges), self._rule(lower_charges if share else charges), share)

    def _rule(self, charges: Floats) -> Rule:
        if (key := charges.tobytes()) not in self._found:
            gains, exposure = np.split(self._totals[:-1], 2)
            net = gains - charges.reshape(-1, *[1] * (gains.ndim - 1)) * exposure
            self._found[key] = self._lesson.support.confined(self._grown(np.concatenate([net, self._totals[-1:]])))
        return self._found[key]

    def _grown(self, node: Floats) -> list[Condition]:
        """Where each treatment is taken. `node` is [each treatment's net gain and then the rows, split, ...]."""
        if node.ndim == 1:
            return [Constant(bool(arm == np.argmax([0.0, *node[:-1]]))) for arm in range(1, len(node))]
        best = int(np.argmax(self._by_split(node, node.ndim - 1)))
        if best == 0:
            return self._grown(node.reshape(len(node), -1)[:, 0])
        split, sides = self._splits[best - 1], map(self._grown, (node[:, best], node[:, 0] - node[:, best]))
        return [either(split.yes, split.no, yes, no) for yes, no in zip(*sides, strict=True)]

    def _by_split(self, nodes: Floats, depth: int) -> Floats:
        """What each first split can earn with `depth` levels, which are the last axes of `nodes`."""
        whole = nodes.take([0], axis=-depth)
        earns = self._earns(nodes, depth - 1) + self._earns(whole - nodes, depth - 1) - self._split_price
        earns[..., 0] = self._earns(whole.reshape(*whole.shape[:-depth], -1)[..., 0], 0)
        return earns

    def _earns(self, nodes: Floats, depth: int) -> Floats:
        if depth:
            return self._by_split(nodes, depth).max(axis=-1)
        return np.where(nodes[-1] >= self._least, nodes[:-1].max(axis=0, initial=0), -np.inf)


def _merged(holds: Bools, amounts: Floats) -> tuple[Bools, Floats]:
    """Rows that every split treats alike, as one."""
    packed = np.ascontiguousarray(np.packbits(holds, axis=1))
    _, first, kind = np.unique(packed.view(f"V{packed.shape[1]}").ravel(), return_index=True, return_inverse=True)
    return holds[first], pd.DataFrame(amounts).groupby(kind).sum().to_numpy()


def _totals(holds: Bools, amounts: Floats, depth: int) -> Floats:
    """[amount, split, ...]: its sum over the rows where all `depth` splits hold."""
    if depth == 3:
        return np.stack([_totals(holds[rows], amounts[rows], 2) for rows in holds.T], axis=1)
    totals = np.zeros((amounts.shape[1], *[holds.shape[1]] * depth))
    for start in range(0, len(holds), _CHUNK_ROWS):
        chunk, part = holds[start : start + _CHUNK_ROWS].astype(float), amounts[start : start + _CHUNK_ROWS]
        totals += part.T @ chunk if depth == 1 else np.array([(chunk.T * column) @ chunk for column in part.T])
    return totals
