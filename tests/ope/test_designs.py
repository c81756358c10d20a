"""Questions beyond one review's effect: dose, session-level tests, compliance and ranks."""

import numpy as np
import pandas as pd
import pytest

import ope
from policies import rule
from tests.helpers import warns


def hard_tasks_run_long(episodes=6000, seed=0):
    """Each review adds 0.1, but hard tasks draw more of them, and after a review the next is likelier."""
    rng = np.random.default_rng(seed)
    hard, last, steps = rng.random(episodes) < 0.5, np.zeros(episodes), []
    for step in range(6):
        propensity = 0.3 + 0.2 * hard + 0.2 * last
        rows = {"episode": range(episodes), "step": step, "last": last, "propensity": propensity}
        last = 1.0 * (rng.random(episodes) < propensity)
        steps.append(pd.DataFrame(rows).assign(assigned=last)[hard | (step < 2)])
    rows = pd.concat(steps, ignore_index=True)
    outcome = 0.1 * rows.groupby("episode")["assigned"].sum() - hard + rng.normal(0, 0.3, episodes)
    return rows.assign(outcome=outcome.to_numpy()[rows["episode"]])


def test_the_structural_model_corrects_the_sign_of_the_naive_regression(quiet):
    rows = hard_tasks_run_long()
    result = ope.dose_response(ope.read_log(rows))
    structural, naive = result.to_frame().to_dict("records")
    assert abs(structural["per_review"] - 0.1) < 3 * structural["se"] < 0.04
    by_episode = rows.groupby("episode").agg({"assigned": "sum", "outcome": "first"})
    assert naive["per_review"] == pytest.approx(np.polyfit(by_episode["assigned"], by_episode["outcome"], 1)[0])
    assert naive["high"] < 0
    assert result.curve["reviews"].tolist() == pytest.approx([0, 1, 2, 3, 4], abs=0.15)


@pytest.mark.long
def test_the_structural_slopes_error_matches_its_spread(quiet):
    slopes = pd.concat(ope.dose_response(ope.read_log(hard_tasks_run_long(300, s))).table[:1] for s in range(50))
    assert np.sqrt((slopes["se"] ** 2).mean() / ((slopes["per_review"] - 0.1) ** 2).mean()) == pytest.approx(
        1, abs=0.25
    )


def sessions(episodes=3000):
    rng = np.random.default_rng(0)
    assigned = rng.random(episodes) < 0.3
    rows = {"episode": range(episodes), "assigned": assigned, "outcome": 0.5 * assigned + rng.normal(size=episodes)}
    return pd.DataFrame(rows).assign(propensity=0.3, step=0)


def test_one_draw_per_episode_is_the_usual_ab_test():
    rows = sessions()
    arms = rows.groupby("assigned")["outcome"]
    log = ope.read_log(rows)
    effect, gain = ope.effects(log).table.iloc[0], ope.evaluate(log, {"b": rule("always")}).table.iloc[0]
    assert effect["effect"] == pytest.approx(arms.mean().diff().iloc[1], abs=0.005)
    assert effect["se"] == pytest.approx(np.hypot(*arms.sem()), rel=0.03)
    assert gain["gain"] == pytest.approx(effect["effect"])


def test_a_sessions_draw_repeated_on_its_rows_counts_once(tmp_path):
    once = sessions()
    repeated = pd.concat(once.assign(step=step, shadow_verdict="approve") for step in range(4))
    with warns("session_level_test"):
        log = ope.read_log(repeated)
    ope.write_log(log, tmp_path / "trial")
    expected = ope.evaluate(ope.read_log(once), {"b": rule("always")}).table[["gain", "se", "ess"]]
    for each in (log, ope.read_log(tmp_path / "trial")):
        pd.testing.assert_frame_equal(ope.evaluate(each, {"b": rule("always")}).table[expected.columns], expected)


def test_runs_of_control_under_a_low_propensity_are_not_taken_for_sessions():
    rows = pd.DataFrame({"episode": np.arange(60) // 3, "step": np.arange(60) % 3, "assigned": 0, "outcome": 1})
    assert ope.read_log(rows.assign(propensity=0.01)).randomized.all()


def partial_uptake(seed=0, episodes=4000, uptake=0.6):
    """A review that runs adds 1. It fails to run more often where the result is low anyway."""
    rng = np.random.default_rng(seed)
    assigned, ease = rng.integers(2, size=episodes), rng.random(episodes)
    executed = assigned * (ease > 1 - uptake)
    result = executed + 2 * ease + rng.normal(size=episodes)
    rows = {"episode": range(episodes), "assigned": assigned, "executed": executed, "outcome": result}
    return pd.DataFrame(rows).assign(propensity=0.5, proximal=result)


@pytest.mark.parametrize("estimand", ["local", "once", "proximal"])
def test_effects_are_by_assignment_with_the_complier_effect_beside_them(estimand):
    row = ope.effects(ope.read_log(partial_uptake()), estimand=estimand).table.iloc[0]
    assert row["low"] < 0.6 < row["high"] < row["complier_low"] < 1 < row["complier_high"]
    assert row["fidelity"] == pytest.approx(0.6, abs=0.03)


@pytest.mark.long
def test_the_complier_effects_error_matches_its_spread():
    rows = pd.concat(
        ope.effects(ope.read_log(partial_uptake(seed, 150)), estimand="proximal").table for seed in range(150)
    )
    assert np.sqrt((rows["complier_se"] ** 2).mean()) == pytest.approx(rows["complier_effect"].std(), rel=0.15)


def test_there_is_no_complier_effect_when_hardly_a_review_ran_or_the_log_does_not_say():
    for rows in (partial_uptake(uptake=0.005), partial_uptake().drop(columns="executed")):
        assert np.isnan(ope.effects(ope.read_log(rows)).table.loc[0, "complier_effect"])


def test_groups_are_ranked_by_risk_and_by_effect():
    rng, names = np.random.default_rng(0), np.array(["doomed", "fixable", "safe", "safe too"])
    kind, assigned = rng.integers(4, size=12_000), rng.integers(2, size=12_000)
    success_rate = np.array([[0.2, 0.1], [0.5, 0.9], [0.9, 0.9], [0.9, 0.9]])[kind, assigned]
    rows = pd.DataFrame({"episode": range(12_000), "kind": names[kind], "assigned": assigned, "propensity": 0.5})
    rows["outcome"] = 1 * (rng.random(12_000) < success_rate)
    ranking = ope.effects(ope.read_log(rows), by="kind").ranking()
    assert ranking["group"].tolist()[:2] == ["doomed", "fixable"]
    assert ranking["unreviewed"].tolist() == pytest.approx([0.2, 0.5, 0.9, 0.9], abs=0.03)
    assert ranking[["effect_rank_best", "effect_rank_worst"]].to_numpy().tolist() == [[4, 4], [1, 1], [2, 3], [2, 3]]
    failures = ope.effects(ope.read_log(rows.eval("outcome = 1 - outcome")), by="kind", lower_is_better=["outcome"])
    pd.testing.assert_frame_equal(failures.ranking().filter(like="rank"), ranking.filter(like="rank"))
    with pytest.raises(ope.LogError, match="two or more groups"):
        ope.effects(ope.read_log(rows)).ranking()
