import numpy as np
import pandas as pd
import pytest

import ope
import policies

MINE = policies.rule("step > 1")


def rollout_of(values, seed=0, episodes=2000):
    """Success chances for never, our policy and always, which review 0, 1 and 5 times."""
    rng = np.random.default_rng(seed)

    def rollout(policy):
        k = ["never", str(MINE), "always"].index(str(policy))
        outcome = rng.random(episodes) < values[k]
        return pd.DataFrame({"task": np.arange(episodes) % 100, "outcome": outcome, "reviews": [0, 1, 5][k]})

    return rollout


@pytest.mark.parametrize(
    ("values", "cost", "verdicts", "overall"),
    [
        ((0.5, 0.8, 0.8), 0.03, ["confirmed", "confirmed"], "confirmed"),
        ((0.5, 0.8, 0.8), 0.0, ["confirmed", "undecided"], "undecided"),
        ((0.5, 0.6, 0.9), 0.01, ["confirmed", "refuted"], "refuted"),
        ((0.5, 0.6, 0.6), 0.2, ["refuted", "confirmed"], "refuted"),
    ],
)
def test_a_policy_must_beat_both_rivals_net_of_cost(values, cost, verdicts, overall):
    result = policies.confirm(MINE, rollout_of(values), cost=cost)
    table = result.to_frame()
    assert (table["verdict"].tolist(), result.verdict) == (verdicts, overall)
    assert table["net_gain"].tolist() == pytest.approx(table["gain"] - cost * np.array([1, -4]))


def test_always_is_not_asked_to_beat_itself():
    assert policies.confirm(policies.rule("always"), rollout_of((0.5, 0.5, 0.8))).verdict == "confirmed"


def test_a_useless_policy_is_rarely_confirmed():
    verdicts = [policies.confirm(MINE, rollout_of((0.6, 0.6, 0.1), seed, 300)).verdict for seed in range(200)]
    assert verdicts.count("confirmed") <= 10


def test_rollouts_that_drop_episodes_are_refused():
    whole = rollout_of((0.5, 0.5, 0.5))
    with pytest.raises(ope.InputError, match="same order"):
        policies.confirm(MINE, lambda policy: whole(policy).query("outcome"))
    with pytest.raises(ope.InputError, match="declared outcome"):
        policies.confirm(MINE, lambda policy: whole(policy).assign(outcome=np.nan))
