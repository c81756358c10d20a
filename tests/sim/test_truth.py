"""The truth from paired rollouts: rescue, harm, and the effect of one review."""

import numpy as np
import pandas as pd
import pytest

import ope
import sim
from policies import rule


def test_rescue_and_harm_split_the_gain_and_use_common_random_numbers():
    def row(world):
        return sim.truth(world, {"always": rule("always")}, episodes=20_000).to_frame().iloc[0]

    both = row("retail")
    assert both["rescue"] - both["harm"] == pytest.approx(both["gain"])
    assert min(both["rescue"], both["harm"]) > 0.02
    # On unrelated random numbers, two runs of one policy would differ in a fifth of episodes.
    assert row("retail:reviewer.miss=1,reviewer.false_alarm=0")[["rescue", "harm"]].tolist() == [0, 0]
    flawless = row("tabular:reviewer.false_alarm=0")
    assert (flawless["rescue"] > 0.2, flawless["harm"]) == (True, 0)


@pytest.mark.long
def test_the_truths_standard_errors_match_their_spread():
    runs = pd.concat(sim.truth("retail", {"p": rule("write")}, episodes=912, seed=s).to_frame() for s in range(100))
    for column, error in (("value", "se"), ("gain", "gain_se"), ("rescue", "rescue_se"), ("harm", "harm_se")):
        assert runs[error].mean() / runs[column].std() == pytest.approx(1, abs=0.25)
    effects = pd.concat(sim.true_effects("retail", episodes=456, seed=s).to_frame() for s in range(100))
    assert effects["se"].mean() / effects["effect"].std() == pytest.approx(1, abs=0.25)


@pytest.mark.long
@pytest.mark.parametrize(
    ("world", "by", "estimand"),
    [
        ("retail", "write", "local"),
        ("retail", "write", "once"),
        ("phone", "point", "proximal"),
        ("coding", None, "once"),
    ],
)
def test_the_log_estimates_the_true_effects(world, by, estimand, quiet):
    truth = sim.true_effects(world, by, estimand=estimand, episodes=60_000).to_frame()
    found = ope.effects(sim.simulate(world, 10_000), by, estimand=estimand, cluster="episode").to_frame()
    both = found.merge(truth, on=["group", "arm"], suffixes=("", "_true"), validate="1:1")
    assert len(both) == len(found) == len(truth)
    assert (abs(both["effect"] - both["effect_true"]) < 3.5 * np.hypot(both["se"], both["se_true"])).all()
    assert (abs(both["effect"] / both["se"])).max() > 4


def test_the_truth_command_gives_each_kind_of_truth(stepin):
    rows = stepin("truth", "coding", "--policy", "always", "--outcome", "all", "--episodes", 500, "--json").rows
    assert {"outcome", "outcome_honest_refusal"} < {row["outcome"] for row in rows}
    assert all(row["rescue"] - row["harm"] == pytest.approx(row["gain"]) for row in rows[:1])
    rows = stepin("truth", "tabular", "--estimand", "once", "--by", "damage", "--episodes", 500, "--json").rows
    assert [(row["group"], row["effect"] > 1e-9) for row in rows] == [(0, True), (1, True), (2, False)]
    result = stepin("truth", "tabular", "--policy", "always", "--best", 0, "--episodes", 500, "--json")
    assert result.rows[1]["value"] > result.rows[0]["value"]
    assert "the best router is" in result.stderr
    assert "no policy" in stepin("truth", "retail", "--policy", "always", "--by", "tool", status=2).stderr
    assert "Did you mean" in stepin("truth", "coding", "--policy", "always", "--outcome", "test_pass", status=2).stderr
