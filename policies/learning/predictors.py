"""The regressors for smoothing: a router's own inputs, the shadow verdicts, and auxiliary predictors of each effect."""

import numpy as np

from ope.arrays import Bools, Floats, Ints
from ope.models.crossfit import Folds
from ope.models.trajectories import merged_arm
from ope.tuning import TUNING
from policies.learning.inputs import Inputs
from policies.learning.response import Response
from policies.learning.smoothing import Decisions
from policies.learning.tuning import LEARNING


def decisions_of(response: Response, inputs: Inputs, arm_features: Floats, folds: Folds) -> tuple[Ints, Decisions]:
    """Return the informative rows that this router may learn from, and their regressors. `folds` are by row."""
    rows = np.flatnonzero(response.informative & inputs.rows)
    auxiliary = _auxiliary_predictors(response, inputs, response.seen & inputs.rows)
    return rows, Decisions(
        features=[group[rows] for group in inputs.groups],
        predictors=[*_verdicts(response, rows), *(each[rows, :, None] for each in auxiliary)],
        categories=_categories(response, inputs)[rows],
        arm_features=arm_features,
        arm=response.data.arm[rows].astype(np.int64),
        propensity=response.propensity[rows],
        centred_arms=response.centred_arms(rows),
        weight=response.weight[rows],
        folds=folds.take(rows),
    )


def _auxiliary_predictors(response: Response, inputs: Inputs, seen: Bools) -> list[Floats]:
    """Return standardized predictors of each treatment's effect, each of shape [rows, treatments].

    They are the review's fitted effect on each proximal result, and its fitted probability of objecting. These are far
    easier to learn than the effect on the outcome, which often follows them. They are functions of the features alone,
    so using them adds no assumption. Each takes a model for every treatment, so a log with many arms has none.
    """
    log, approves, fit = response.log, response.like_control, inputs.cells.quick_fit
    if log.n_arms - 1 > TUNING.few_treatments:
        return []
    treatments, assigned = range(1, log.n_arms), merged_arm(log, approves)

    def proximal_effect(values: Floats, arm: int) -> Floats:
        rows = seen & np.isfinite(values) & ~approves[:, arm]
        return fit(values, 1.0 * (rows & (assigned == arm))) - fit(values, 1.0 * (rows & (assigned == 0)))

    def objection_rate(arm: int) -> Floats:
        found = response.objections(arm)
        return np.zeros(len(seen)) if found is None else fit(found[0], 1.0 * (found[1] & seen))

    proximals = (log.rows[name].to_numpy() for name in log.family("proximal")[: LEARNING.max_proximals])
    predictors = [np.column_stack([proximal_effect(values, arm) for arm in treatments]) for values in proximals]
    predictors.append(np.column_stack(list(map(objection_rate, treatments))))
    varying = (each for each in predictors if each[seen].std() > 1e-9 * abs(each[seen].mean()))
    return [each / each[seen].std() for each in varying]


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
    """Return each categorical feature's codes, with 0 for a missing value, shape [rows, features]. Text has none."""
    log = response.log
    names = [name for name in inputs.encoder.names if log.rows[name].dtype == "category"]
    codes = [
        log.rows[name].cat.codes + 1 for name in names if len(log.rows[name].cat.categories) <= LEARNING.max_categories
    ]
    return np.array(codes, dtype=np.int64).reshape(-1, len(log.rows)).T
