"""A tree's printed rule takes the same arms as the tree, in few words."""

import numpy as np
import pandas as pd
import pytest

import policies
from policies.learning.splits import Split
from policies.learning.tree_rules import as_rule
from policies.routers.models import ActionMask
from policies.rules.conditions import NEVER, negation
from policies.rules.parsing import parse_condition

RNG = np.random.default_rng(0)
ROWS = pd.DataFrame(
    {
        "prompt": [" ".join(RNG.choice(list("abcde"), 2)) for _ in range(400)],
        "tool": RNG.choice(list("wxyz"), 400),
        "risk": RNG.random(400),
    }
)
SPLITS = [
    ("'a' in prompt", None),
    ("'a' in prompt or 'b' in prompt", None),
    ("'b' in prompt or 'c' in prompt or 'a' in prompt", None),
    ("tool == 'w'", "tool in ['x', 'y', 'z']"),
    ("tool in ['w', 'x']", "tool in ['y', 'z']"),
    ("risk >= 0.5", "risk < 0.5"),
]


def split(k):
    yes, no = (text and parse_condition(text) for text in SPLITS[k])
    return Split(yes, no or negation(yes), yes.holds(ROWS))


def written(tree, n_arms):
    return str(as_rule(tree, ActionMask((NEVER,) * n_arms), False, []))


def random_tree(rng, depth, n_arms, n_splits):
    if not depth:
        return int(rng.integers(n_arms))
    return split(rng.integers(n_splits)), *(random_tree(rng, depth - 1, n_arms, n_splits) for _ in range(2))


def arms_of(tree):
    return np.full(len(ROWS), tree) if isinstance(tree, int) else np.where(tree[0].holds, *map(arms_of, tree[1:]))


@pytest.mark.parametrize(("n_arms", "n_splits"), [(2, 6), (4, 6), (4, 3)])
def test_the_rule_takes_the_arms_of_any_tree(n_arms, n_splits):
    rng = np.random.default_rng(1)
    for _ in range(100):
        tree = random_tree(rng, rng.integers(2, 4), n_arms, n_splits)
        taken = policies.rule(written(tree, n_arms)).probabilities(ROWS).argmax(axis=1)
        assert taken.tolist() == arms_of(tree).tolist()


def test_the_rule_does_not_repeat_itself():
    assert (
        written((split(1), 1, (split(2), 2, 3)), 4)
        == "1 if 'a' in prompt or 'b' in prompt else 2 if 'c' in prompt else 3"
    )
    assert written((split(5), (split(4), 1, 0), (split(3), 1, 0)), 2) == "tool == 'w' or (risk >= 0.5 and tool == 'x')"
