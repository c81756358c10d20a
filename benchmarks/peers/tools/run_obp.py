from obp import ope
from protocol import cost, learner, serve, trials


def inputs(log, q):
    arrays = {"action_dist": log["target"][:, :, None], "estimated_rewards_by_reg_model": q}
    return {
        "reward": log["reward"],
        "action": log["arm"],
        "pscore": log["pscore"],
        "position": 0 * log["arm"],
        **arrays,
    }


def cross_fitted(log, model):
    regression = ope.RegressionModel(model, n_actions=2)
    return regression.fit_predict(log["x"], log["arm"], log["reward"], n_folds=5, random_state=0)


def given(log):
    estimators = {
        "tis": ope.InverseProbabilityWeighting(),
        "sntis": ope.SelfNormalizedInverseProbabilityWeighting(),
        "dm": ope.DirectMethod(),
        "dr": ope.DoublyRobust(),
        "sndr": ope.SelfNormalizedDoublyRobust(),
        "switch-dr": ope.SwitchDoublyRobust(lambda_=2.0),
        "shrinkage-dr": ope.DoublyRobustWithShrinkage(lambda_=4.0),
    }
    return {name: each.estimate_policy_value(**inputs(log, log["q"][:, :, None])) for name, each in estimators.items()}


def end_to_end(log):
    """Its one interval is the bootstrap, here with a hundredth of its usual draws."""
    estimator = ope.DoublyRobust()
    return cost(
        lambda model: estimator.estimate_interval(**inputs(log, cross_fitted(log, model)), n_bootstrap_samples=100)
    )


def defaults(logs):
    fitted = [inputs(log, cross_fitted(log, learner(1))) for log in trials(logs)]
    return {"dr": [list(ope.DoublyRobust().estimate_interval(**each, random_state=0).values()) for each in fitted]}


serve(given, end_to_end, defaults)
