import numpy as np
import scipy.stats
from protocol import cost, learner, seconds, serve, trials
from scope_rl.ope import discrete

ESTIMATORS = {
    "tis": discrete.TrajectoryWiseImportanceSampling,
    "pdis": discrete.PerDecisionImportanceSampling,
    "dr": discrete.DoublyRobust,
    "sntis": discrete.SelfNormalizedTIS,
    "snpdis": discrete.SelfNormalizedPDIS,
    "sndr": discrete.SelfNormalizedDR,
    "dm": discrete.DirectMethod,
}


def interval(name, log, q, **how):
    found = ESTIMATORS[name]().estimate_interval(
        step_per_trajectory=int(log["steps"]),
        action=log["arm"],
        reward=log["reward"],
        pscore=log["pscore"],
        evaluation_policy_action_dist=log["target"],
        state_action_value_prediction=q,
        **how,
    )
    return list(found.values())


def cross_fitted(log, model):
    """scope-rl fits only neural Qs. This fits the learner as stepin does: five folds, of at most 200,000 rows."""
    steps, rng = int(log["steps"]), np.random.default_rng(0)
    to_go = log["reward"].reshape(-1, steps)[:, ::-1].cumsum(axis=1)[:, ::-1].ravel()
    rows = np.arange(len(to_go))
    x, fold, q = np.column_stack([log["x"], rows % steps]), rows // steps % 5, np.zeros((len(rows), 2))
    for k in range(5):
        train = np.sort(rng.permutation(rows[fold != k])[:200_000])
        model.fit(np.column_stack([x[train], log["arm"][train]]), to_go[train])
        for arm in (0, 1):
            q[fold == k, arm] = model.predict(np.column_stack([x[fold == k], np.full((fold == k).sum(), arm)]))
    return q


def given(log):
    found = {name: interval(name, log, log["q"], ci="ttest") for name in ESTIMATORS}
    quantile = scipy.stats.t.ppf(0.95, len(log["arm"]) // log["steps"] - 1)  # its "95%" t interval is a 90% one
    errors = {f"{name}, se": (found[name][2] - found[name][0]) / quantile for name in ("tis", "pdis", "dr")}
    return {name: figures[0] for name, figures in found.items()} | errors


def core(log):
    return {
        name: seconds(lambda name=name: interval(name, log, log["q"], ci="ttest"), 5) for name in ("dr", "pdis", "tis")
    }


def end_to_end(log):
    return cost(lambda model: interval("dr", log, cross_fitted(log, model), ci="ttest"))


def defaults(logs):
    fitted = [(log, cross_fitted(log, learner(1))) for log in trials(logs)]
    return {name: [interval(name, log, q, random_state=0) for log, q in fitted] for name in ("snpdis", "dr", "sndr")}


serve(given, core, end_to_end, defaults)
