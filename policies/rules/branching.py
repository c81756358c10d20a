"""Writing decision trees as conditions."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from ope.arrays import Ints
from policies.rules.conditions import ALWAYS, NEVER, Condition, Feature, Junction, Not, OneOf, Order, joined, negation


def either(test: Condition, opposite: Condition, yes: Condition, no: Condition) -> Condition:
    """Return a simplified condition that equals `yes` where `test` holds, and `no` where `opposite` holds."""
    if yes == no:
        return yes
    if yes == ALWAYS:
        return simplified("or", test, no)
    if no == ALWAYS:
        return simplified("or", opposite, yes)
    if isinstance(yes, OneOf) and isinstance(no, OneOf) and yes.feature == no.feature:
        # If one side's list holds the other's, name the shared values once.
        for side, longer, shorter in ((test, yes, no), (opposite, no, yes)):
            if set(shorter.values) < set(longer.values):
                rest = OneOf(longer.feature, tuple(each for each in longer.values if each not in shorter.values))
                return simplified("or", shorter, simplified("and", side, rest))
    return simplified("or", simplified("and", test, yes), simplified("and", opposite, no))


def simplified(word: str, *conditions: Condition) -> Condition:
    """Join the conditions as `joined` does, merging lists of one feature's values and dropping what is implied."""
    whole = joined(word, *conditions)
    if not (isinstance(whole, Junction) and whole.word == word):
        return whole
    parts: dict[object, Condition] = {}
    for part in whole.parts:
        key = part.feature if isinstance(part, OneOf) else part
        if isinstance(part, OneOf) and isinstance(earlier := parts.get(key), OneOf):
            values = (set.union if word == "or" else set.intersection)(set(earlier.values), part.values)
            part = OneOf(part.feature, tuple(sorted(values, key=str))) if values else NEVER
        parts[key] = part
    kept = list(parts.values())
    if word == "and":  # A condition that another implies says nothing more.
        kept = [part for part in kept if not any(other != part and _implies(other, part) for other in kept)]
    return joined(word, *kept)


def _implies(first: Condition, second: Condition) -> bool:
    """Return whether the first is a part of the second's `or`, or denies an `or` of which the second denies a part."""
    if isinstance(first, Not) and isinstance(second, Not):
        return _implies(second.inner, first.inner)
    return set(alternatives(first)) < set(alternatives(second))


def alternatives(condition: Condition) -> tuple[Condition, ...]:
    """Return the parts of an `or`, or else the condition alone."""
    return condition.parts if isinstance(condition, Junction) and condition.word == "or" else (condition,)


def fitted_to(rows: pd.DataFrame, labels: Ints, most_leaves: int | None = None) -> Callable[[int], Condition]:
    """Fit a classification tree to the labels, growing it until it fits every row or has `most_leaves` leaves.

    Returns:
        A function that takes a label, and returns the condition under which the tree predicts it.
    """
    from sklearn.tree import DecisionTreeClassifier

    numbers = rows.select_dtypes("number")
    flags = [OneOf(Feature(str(name)), (None,)) for name in numbers if numbers[name].isna().any()]
    for name, column in rows.select_dtypes("category").items():
        flags += [OneOf(Feature(str(name)), (value,)) for value in column.dropna().unique()[:64]]
    # Ranks survive the tree's single precision. A missing value gets rank 0, so it is never above a cut.
    ranks = numbers.rank(method="dense").fillna(0)
    inputs = np.column_stack([*(flag.holds(rows) for flag in flags), ranks])
    tree = DecisionTreeClassifier(criterion="entropy", max_leaf_nodes=most_leaves, random_state=0).fit(inputs, labels)

    def where(label: int, node: int = 0) -> Condition:
        below, above, column = tree.tree_.children_left[node], tree.tree_.children_right[node], tree.tree_.feature[node]
        if below < 0:
            return ALWAYS if tree.classes_[np.argmax(tree.tree_.value[node])] == label else NEVER
        if column < len(flags):
            return either(flags[column], negation(flags[column]), where(label, above), where(label, below))
        values = numbers.iloc[:, column - len(flags)]
        feature, least = Feature(str(values.name)), float(values[inputs[:, column] > tree.tree_.threshold[node]].min())
        test = Order(feature, ">=", least)
        opposite = negation(test) if values.isna().any() else Order(feature, "<", least)
        return either(test, opposite, where(label, above), where(label, below))

    return where
