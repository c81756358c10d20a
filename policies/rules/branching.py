"""Trees as conditions."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from ope.arrays import Ints
from policies.rules.conditions import Condition, Constant, Feature, Junction, OneOf, Order, joined, negation


def either(test: Condition, opposite: Condition, yes: Condition, no: Condition) -> Condition:
    """`yes` where the test holds and `no` where its opposite does, in few words."""
    if yes == no:
        return yes
    if yes == Constant(True):
        return _merged("or", test, no)
    if no == Constant(True):
        return _merged("or", opposite, yes)
    return _merged("or", _merged("and", test, yes), _merged("and", opposite, no))


def _merged(word: str, *conditions: Condition) -> Condition:
    """As `joined`, with one list of values for each feature."""
    whole = joined(word, *conditions)
    if not (isinstance(whole, Junction) and whole.word == word):
        return whole
    parts: dict[object, Condition] = {}
    for part in whole.parts:
        key = part.feature if isinstance(part, OneOf) else part
        if isinstance(part, OneOf) and isinstance(earlier := parts.get(key), OneOf):
            values = (set.union if word == "or" else set.intersection)(set(earlier.values), part.values)
            part = OneOf(part.feature, tuple(sorted(values, key=str))) if values else Constant(False)
        parts[key] = part
    return joined(word, *parts.values())


def fitted_to(rows: pd.DataFrame, labels: Ints, most_leaves: int | None = None) -> Callable[[int], Condition]:
    """Where each label is, by a tree grown until it fits every row or runs out of leaves."""
    from sklearn.tree import DecisionTreeClassifier

    numbers = rows.select_dtypes("number")
    flags = [OneOf(Feature(str(name)), (None,)) for name in numbers if numbers[name].isna().any()]
    for name, column in rows.select_dtypes("category").items():
        flags += [OneOf(Feature(str(name)), (value,)) for value in column.dropna().unique()[:64]]
    # Ranks, since the tree works in single precision. A missing value is above no cut.
    ranks = numbers.rank(method="dense").fillna(0)
    inputs = np.column_stack([*(flag.holds(rows) for flag in flags), ranks])
    tree = DecisionTreeClassifier(criterion="entropy", max_leaf_nodes=most_leaves, random_state=0).fit(inputs, labels)

    def where(label: int, node: int = 0) -> Condition:
        below, above, column = tree.tree_.children_left[node], tree.tree_.children_right[node], tree.tree_.feature[node]
        if below < 0:
            return Constant(bool(tree.classes_[np.argmax(tree.tree_.value[node])] == label))
        if column < len(flags):
            return either(flags[column], negation(flags[column]), where(label, above), where(label, below))
        values = numbers.iloc[:, column - len(flags)]
        feature, least = Feature(str(values.name)), float(values[inputs[:, column] > tree.tree_.threshold[node]].min())
        test = Order(feature, ">=", least)
        opposite = negation(test) if values.isna().any() else Order(feature, "<", least)
        return either(test, opposite, where(label, above), where(label, below))

    return where
