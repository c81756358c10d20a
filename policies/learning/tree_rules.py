"""Writing a policy tree as a rule that reads well."""

from collections.abc import Iterator

from policies.learning.splits import Split
from policies.routers.models import ActionMask
from policies.rules.branching import alternatives, either, simplified
from policies.rules.conditions import ALWAYS, NEVER, Condition, Constant, joined
from policies.rules.rule import Rule

Tree = int | tuple[Split, "Tree", "Tree"]  # an arm, or a split with the subtrees where it holds and where it does not


def as_rule(tree: Tree, mask: ActionMask, has_names: bool, ranking: list[int]) -> Rule:
    """Return the rule that takes the tree's arm wherever the mask allows it. `ranking` is for `restrict`.

    Each treatment gets one condition. If the rule must name its arms anyway, a list of the leaves in order is often
    shorter, since a later case need not deny the earlier ones.
    """
    taken = {arm for _, arm in _leaves(tree)}
    by_arm = mask.restrict(
        [_where(tree, arm) if arm in taken else NEVER for arm in range(1, len(mask.forbidden))], ranking
    )
    if not (has_names or taken - {0, 1}) or set(mask.forbidden) != {NEVER} or not _is_exhaustive(tree):
        return by_arm
    cases: list[tuple[Condition, int]] = []
    for condition, arm in _leaves(tree):
        if cases and cases[-1][1] == arm:
            condition = joined("or", cases.pop()[0], condition)
        cases.append((condition, arm))
    return min(by_arm, Rule.of(cases), key=lambda rule: len(str(rule)))


def _where(tree: Tree, arm: int) -> Condition:
    """Return the condition under which the tree takes the arm."""
    if isinstance(tree, int):
        return Constant(tree == arm)
    split, yes, no = tree
    return either(split.yes, split.no, _where(yes, arm), _where(no, arm))


def _leaves(tree: Tree, path: Condition = ALWAYS, false: tuple[Condition, ...] = ()) -> Iterator[tuple[Condition, int]]:
    """Yield each leaf's arm, with the condition for reaching it once the earlier leaves have been ruled out.

    `false` has the conditions that cannot hold on this path, and so need not be tested again.
    """
    if isinstance(tree, int):
        yield path, tree
        return
    split, yes, no = tree
    possible = [each for each in alternatives(split.yes) if each not in false]
    yield from _leaves(yes, simplified("and", path, joined("or", *possible)), false)
    yield from _leaves(no, path, (*false, *possible))


def _is_exhaustive(tree: Tree) -> bool:
    return isinstance(tree, int) or (tree[0].is_exhaustive and _is_exhaustive(tree[1]) and _is_exhaustive(tree[2]))
