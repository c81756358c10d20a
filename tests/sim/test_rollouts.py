import numpy as np
import pandas as pd
import pytest

import ope
import sim
from policies import rule
from sim import rollouts

RULES = {name: rule(text) for name, text in sim.load_world("retail").candidates.items()}


def test_dr_gains_on_30000_episodes_match_the_truth(quiet):
    log = sim.simulate("retail", 30_000)
    truth = sim.truth("retail", RULES, episodes=100_000).to_frame()
    for shadow in ("auto", "off"):
        result = ope.evaluate(log, RULES, estimator="dr", cluster="episode", shadow=shadow).to_frame()
        assert result["shadow"].all() == (shadow == "auto")
        assert (abs(result["gain"] - truth["gain"]) < 3.5 * np.hypot(result["se"], truth["gain_se"])).all()
    assert ope.evaluate(log, RULES).to_frame()["reviews"].tolist() == pytest.approx(truth["reviews"], abs=0.05)


def test_an_episode_does_not_depend_on_its_batch(monkeypatch):
    whole = sim.simulate("retail", 300, seed=4).to_frame()
    monkeypatch.setattr(rollouts, "_BATCH_EPISODES", 37)
    pd.testing.assert_frame_equal(sim.simulate("retail", 300, seed=4).to_frame(), whole)


def test_seeds_and_streams_are_independent_and_the_coin_is_fair():
    def reviews(**options):
        runs = sim.rollout("retail", rule("logged"), 228 * 40, **options)
        return runs["reviews"] - runs.groupby("task")["reviews"].transform("mean")

    first = reviews()
    assert first.equals(reviews())
    assert max(abs(first.corr(other)) for other in (reviews(seed=1), reviews(stream="other"))) < 0.04
    health = ope.check(sim.simulate("retail", 5000, propensity=0.3)).to_frame().iloc[0]
    assert health["mean_propensity"] == pytest.approx(0.3)
    assert max(abs(health["assignment_z"]), health["max_imbalance_z"]) < 3.5


def test_an_approval_changes_nothing_but_cost_and_delay():
    reviewed, bare = (sim.simulate("retail", 1000, policy=rule(text)).to_frame() for text in ("always", "never"))
    objected = reviewed.loc[reviewed["verdict"].notna() & (reviewed["verdict"] != "approve"), "episode"]
    assert 200 < objected.nunique() < 800
    same = ["episode", "step", "tool", "risk", "errors", "repeats", "objections", "shadow_verdict", "outcome"]
    first, second = (rows.loc[~rows["episode"].isin(objected), same].astype(str) for rows in (reviewed, bare))
    assert first.fillna("").to_numpy().tolist() == second.fillna("").to_numpy().tolist()


def test_the_log_has_one_verdict_per_eligible_row():
    rows = sim.simulate("retail", 1000).to_frame()
    reviewed = rows[rows["assigned"] == 1]
    assert rows["shadow_verdict"].notna().equals(rows["eligible"])
    assert reviewed["verdict"].tolist() == reviewed["shadow_verdict"].tolist()
    assert set(reviewed["verdict"]) == {"approve", "replace", "ask", "block"}
    assert (rows["cost_delay"] > 0).equals(rows["assigned"] == 1)
    assert set(reviewed.loc[reviewed["executed"] == 0, "verdict"]) == {"approve"}  # timeouts


def test_a_trial_run_under_a_rule_follows_it():
    rows = sim.simulate("retail", 300, policy=rule("step >= 3 and risk > 0.4")).to_frame()
    assert (rows["assigned"] == rows["eligible"] & (rows["step"] >= 3) & (rows["risk"] > 0.4)).all()


def test_the_truths_standard_error_matches_its_spread():
    runs = pd.concat(sim.truth("retail", {"p": RULES["writes"]}, episodes=912, seed=s).to_frame() for s in range(50))
    assert runs["se"].mean() / runs["value"].std() == pytest.approx(1, abs=0.3)
    assert runs["gain_se"].mean() / runs["gain"].std() == pytest.approx(1, abs=0.3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"world": "retial"}, "Did you mean 'retail'"),
        ({"episodes": 0}, "from 1 to"),
        ({"episodes": 10**12}, "from 1 to"),
        ({"propensity": 50}, "probability"),
        ({"policy": rule("eror > 1")}, "Did you mean 'errors'"),
    ],
)
def test_bad_requests_are_explained(options, message):
    with pytest.raises(ope.InputError, match=message):
        sim.simulate(**{"world": "retail", "episodes": 10} | options)
