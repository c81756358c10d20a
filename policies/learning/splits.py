"""The splits that a policy tree may choose from."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from ope.arrays import Bools, Floats
from ope.models.encoding import Field
from ope.text.columns import lengths_of
from ope.tuning import TUNING
from policies.learning.boosting import principal_components
from policies.learning.phrases import find_phrases
from policies.learning.training_set import TrainingSet
from policies.learning.tuning import LEARNING
from policies.rules.conditions import Condition, Feature, Length, OneOf, Order, joined, negation

_MAX_LISTED_CHARACTERS = 20_000  # in one list of values, so that a whole tree stays within the limit on a rule
_DIRECTIONS = 4  # of many arms, the principal components of the gains that splits are sought for


class Split(NamedTuple):
    """The two sides of a split.

    A category or a missing value that training never saw satisfies neither, so the tree keeps the baseline there.

    Attributes:
        yes: One side.
        no: The other.
        holds: Where `yes` holds, on the rows that the tree learns from.
        size: How many splits it counts as, when a tree's complexity is penalized.
    """

    yes: Condition
    no: Condition
    holds: Bools
    size: float = 1.0

    @property
    def is_exhaustive(self) -> bool:
        """Whether every row satisfies one side, whatever its values."""
        return self.no == negation(self.yes) or (isinstance(self.yes, Order) and isinstance(self.yes.feature, Length))


def candidate_splits(data: TrainingSet, limit: int) -> list[Split]:
    """Return at most `limit` splits.

    If there are too many, each numeric feature gets fewer cuts. If that is not enough, only the strongest are kept.
    """
    rows = data.weight > 0
    frame, informative = data.features[rows], data.informative[rows]
    gains = principal_components(data.smoothed, data.weight)[0][rows]
    gains = gains if gains.shape[1] == data.smoothed.shape[1] <= TUNING.few_treatments else gains[:, :_DIRECTIONS]
    wide, fields = data.wide.among(data.encoder.names), data.encoder.fields

    fixed = _phrase_splits(data, frame, gains, informative)
    for name in wide:
        fixed += _wide_category_splits(name, frame[name], gains, informative)
    for field in (each for each in fields if each.name not in wide):
        fixed += _category_splits(field, frame[field.name], gains) if field.levels else []
        if field.has_gaps and (missing := frame[field.name].isna().to_numpy()).any():
            fixed.append(_split(OneOf(Feature(field.name), (None,)), missing))
    numbers = [
        (Feature(each.name), each.has_gaps, frame[each.name].to_numpy(float)) for each in fields if each.levels is None
    ]
    numbers += [(Length(name), False, lengths_of(frame[name])) for name in wide if data.wide.kind(name) == "text"]
    for cuts in LEARNING.cuts:
        numeric = (_number_splits(feature, has_gaps, values, gains, cuts) for feature, has_gaps, values in numbers)
        if len(splits := [*fixed, *(split for own in numeric for split in own)]) <= limit:
            return splits
    centred = gains - gains.mean(axis=0)
    strength = [np.abs(split.holds @ centred).max() / np.sqrt(split.holds.var() + 1e-12) for split in splits]
    return [splits[k] for k in np.sort(np.argsort(strength, kind="stable")[-limit:])]


def _split(yes: Condition, holds: Bools, size: float = 1.0) -> Split:
    return Split(yes, negation(yes), holds, size)


def _phrase_splits(data: TrainingSet, frame: pd.DataFrame, gains: Floats, informative: Bools) -> list[Split]:
    """Return splits of the form "any of these phrases", for the phrases that mark the highest gains or the lowest."""
    texts = [data.wide[name] for name in data.wide.among(data.encoder.names)]
    splits: dict[Condition, Split] = {}
    for direction in [*gains.T, *-gains.T] if texts else []:
        found, holds = find_phrases(texts, frame, direction, informative), np.zeros(len(frame), dtype=bool)
        for count, (phrase, own) in enumerate(found, start=1):
            holds = holds | own
            any_of = joined("or", *(each for each, _ in found[:count]))
            splits.setdefault(any_of, _split(any_of, holds, 1 + LEARNING.phrase_penalty * (count - 1)))
            if count <= LEARNING.single_phrases:
                splits.setdefault(phrase, _split(phrase, own))
    return list(splits.values())


def _category_splits(field: Field, column: pd.Series, gains: Floats) -> list[Split]:
    """Return a split for each category alone, and for the top k categories by each treatment's mean gain."""
    feature, levels = Feature(field.name), field.levels or ()
    means = pd.DataFrame(gains, column.index).groupby(column, observed=True).mean().reindex(levels).fillna(0)
    rankings = [means[arm].sort_values(ascending=False, kind="stable").index for arm in means]
    sets = [(level,) for level in levels] + [tuple(sorted(r[:k])) for r in rankings for k in range(2, len(r) + 1)]
    splits = []
    for values in dict.fromkeys(sets):
        rest = tuple(level for level in levels if level not in values)
        if field.has_gaps or rest:
            yes = OneOf(feature, values)
            splits.append(Split(yes, negation(yes) if field.has_gaps else OneOf(feature, rest), _among(column, values)))
    return splits


def _wide_category_splits(name: str, column: pd.Series, gains: Floats, informative: Bools) -> list[Split]:
    """Return splits that list the values with the highest mean gains, or the lowest, in lists of growing length.

    A value is listed only if it has enough evidence. A rare one has that if the reviewer objected to it a few times.
    """
    codes, values = column.cat.codes.to_numpy(np.int64) + 1, column.cat.categories.astype("str")
    counts, evidence = (np.bincount(codes, each, len(values) + 1)[1:] for each in (None, informative))
    listable = np.flatnonzero((evidence >= LEARNING.min_informative_rows) | (counts >= TUNING.min_rows_per_level))
    lists: dict[tuple[str, ...], None] = {}
    for direction in [*gains.T, *-gains.T] if len(listable) else []:
        excess = np.bincount(codes, direction - direction.mean(), len(values) + 1)[1:]
        ranked = listable[np.argsort(-excess[listable] / counts[listable], kind="stable")]
        ranked = ranked[(excess[ranked] > 0) & (np.cumsum(values[ranked].str.len() + 4) <= _MAX_LISTED_CHARACTERS)]
        if len(ranked):
            sizes = np.cumsum(counts[ranked])
            clearest = 1 + np.argmax(np.cumsum(excess[ranked]) ** 2 / (sizes * (len(codes) - sizes + 1)))
            for count in sorted({clearest, *np.geomspace(1, len(ranked), LEARNING.list_lengths).round().astype(int)}):
                lists[tuple(sorted(values[ranked[:count]]))] = None
    # A phrase says more about new text than a list does, so it wins a tie.
    return [_split(OneOf(Feature(name), each), _among(column, each), 1 + np.log(1 + len(each)) / 4) for each in lists]


def _among(column: pd.Series, values: tuple[str, ...]) -> Bools:
    return np.append(column.cat.categories.isin(values), False)[column.cat.codes.to_numpy()]


def _number_splits(feature: Feature, has_gaps: bool, values: Floats, gains: Floats, count: int) -> list[Split]:
    """Return splits at up to `count` evenly spaced quantiles, and where the gains change most, however far out."""
    finite = np.isfinite(values)
    distinct, position, counts = np.unique(values[finite], return_inverse=True, return_counts=True)
    if not (has_gaps or isinstance(feature, Length)) and distinct.tolist() == [0.0, 1.0]:
        return [Split(OneOf(feature, (1.0,)), OneOf(feature, (0.0,)), values == 1)]
    if len(distinct) > count + 1:
        # Each cut is the number with the fewest digits near its quantile, so that rules read well.
        below, slack = np.cumsum(counts), 0.5 / (count + 1)
        shares = np.linspace(0, 1, count + 2)[1:-1, None] + [-slack, slack]
        cuts = {_shortest_between(*pair) for pair in distinct[np.searchsorted(below, shares * below[-1])]}
        for direction in gains[finite].T:
            excess = np.cumsum(np.bincount(position, direction - direction.mean()))[:-1]
            best = np.argmax(excess**2 / (below[:-1] * (below[-1] - below[:-1])))
            if not 2 * slack < below[best] / below[-1] < 1 - 2 * slack:
                cuts.add(_shortest_between(np.nextafter(distinct[best], np.inf), distinct[best + 1]))
    else:
        cuts = set(distinct[1:].tolist())
    above = {cut: Order(feature, ">=", cut) for cut in sorted(cuts)}
    return [
        Split(yes, negation(yes) if has_gaps else Order(feature, "<", cut), values >= cut) for cut, yes in above.items()
    ]


def _shortest_between(low: float, high: float) -> float:
    """Return their midpoint, rounded to the fewest significant digits that keep it between them."""
    candidates = (float(f"{(low + high) / 2:.{digits}g}") for digits in range(1, 18))
    return next((value for value in candidates if low <= value <= high), float(high))
