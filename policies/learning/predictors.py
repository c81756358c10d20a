"""The regressors for smoothing: a router's own inputs, the shadow verdicts, and auxiliary predictors of each effect."""

from collections.abc import Iterator

import numpy as np

from ope.arrays import Floats, Ints
from ope.models.crossfit import Folds
from ope.tuning import TUNING
from policies.learning.inputs import Inputs
from policies.learning.response import Response
from policies.learning.smoothing import Decisions
from policies.learning.tuning import LEARNING


def decisions_of(response: Response, inputs: Inputs, arm_features: Floats, folds: Folds) -> tuple[Ints, Decisions]:
    """Return the informative rows that this router may learn from, and their regressors. `folds` are by row.

    The auxiliary predictors are each treatment's fitted probability of objecting, and its fitted effect on each
    proximal result. These are far easier to learn than the effect on the outcome, which often follows them. They are
    functions of the features alone, so using them adds no assumption. They take a model for every treatment, so a log
    with many arms has none.
    """
    rows, auxiliary = np.flatnonzero(response.informative & inputs.rows), []
    is_unexpected = np.zeros_like(active := response.active[rows])
    if response.log.n_arms - 1 <= TUNING.few_treatments:
        rates = _objection_rates(response, inputs)[rows]
        auxiliary = [*_proximal_effects(response, inputs, rows), rates]
        if not response.verdicts.columns.empty:  # A treatment is then active only where it objects.
            usual = (rates * active).sum(axis=0) / np.maximum(active.sum(axis=0), 1)
            is_unexpected = active & (rates < LEARNING.unexpected_objection_rate * usual)
    varying = [each for each in auxiliary if each.size and each.std() > 1e-9 * abs(each.mean())]
    return rows, Decisions(
        features=inputs.groups(rows),
        predictors=[*_verdicts(response, rows), *((each / each.std())[:, :, None] for each in varying)],
        categories=_categories(response, inputs)[rows],
        arm_features=arm_features,
        arm=response.data.arm[rows].astype(np.int64),
        propensity=response.propensity[rows],
        centred_arms=response.centred_arms(rows),
        is_unexpected=is_unexpected,
        weight=response.weight[rows],
        folds=folds.take(rows),
    )


def _objection_rates(response: Response, inputs: Inputs) -> Floats:
    """Return each treatment's fitted probability of objecting, or 0 if it has no verdicts, shape [rows, treatments]."""
    rates = np.zeros(response.active.shape)
    for arm in range(1, response.log.n_arms):
        if (found := response.objections(arm)) is not None:
            rates[:, arm - 1] = inputs.cells.quick_fit(found[0], 1.0 * (found[1] & inputs.rows))
    return rates


def _proximal_effects(response: Response, inputs: Inputs, rows: Ints) -> Iterator[Floats]:
    """Yield each treatment's fitted effect on each proximal result, shape [len(rows), treatments]."""
    log, cells, drawn = response.log, inputs.cells.take(rows), response.data.arm[rows]

    def effect(values: Floats, arm: int) -> Floats:
        known = np.isfinite(values) & response.active[rows, arm - 1]
        return cells.quick_fit(values, 1.0 * (known & (drawn == arm))) - cells.quick_fit(
            values, 1.0 * (known & (drawn == 0))
        )

    for name in log.family("proximal")[: LEARNING.max_proximals]:
        yield np.column_stack([effect(log.rows[name].to_numpy()[rows], arm) for arm in range(1, log.n_arms)])


def _verdicts(response: Response, rows: Ints) -> list[Floats]:
    """Return doubled indicators of each treatment's kind of objection, and how many other treatments object.

    They have shape [rows, treatments, kinds] and [rows, treatments, 1]. Without shadow verdicts, the list is empty.
    """
    if response.verdicts.columns.empty:
        return []
    verdicts, n_treatments = response.verdicts.iloc[rows].astype("str"), response.log.n_arms - 1
    kinds = verdicts.stack().value_counts().drop("approve", errors="ignore").index[: LEARNING.max_verdict_kinds]
    indicators = np.zeros((len(rows), n_treatments, len(kinds)))
    for arm in range(1, n_treatments + 1):
        if (column := verdicts.get(f"shadow_verdict_{arm}", verdicts.get("shadow_verdict"))) is not None:
            for k, kind in enumerate(kinds):
                indicators[:, arm - 1, k] = column == kind
    objects = indicators.sum(axis=2, keepdims=True)
    return [2 * indicators, 2 * (objects.sum(axis=1, keepdims=True) - objects)] if len(kinds) else []


def _categories(response: Response, inputs: Inputs) -> Ints:
    """Return each categorical feature's codes, with 0 for a missing value, shape [rows, features]."""
    log = response.log
    names = [name for name in inputs.encoder.names if log.rows[name].dtype == "category"]
    codes = [
        log.rows[name].cat.codes + 1 for name in names if len(log.rows[name].cat.categories) <= LEARNING.max_categories
    ]
    return np.array(codes, dtype=np.int64).reshape(-1, len(log.rows)).T
