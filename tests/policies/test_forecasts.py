from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ope
import policies
import sim
from policies.planning.plan import plan_from
from policies.planning.recommending import by_design
from stepin.planning import recommended_design

ALWAYS = plan_from({"candidates": {"always": "always"}})
RETAIL = plan_from({"candidates": {"writes": "write == 1", "risky": "risk > 0.5"}, "cluster": "episode"})
LONG = ("--success", 0.5, "--decisions", 30, "--effect", 0.05)


def designs_of(sizing):
    return by_design(sizing.designs).set_index(["design", "shadow"])


def recommended(sizing):
    (row,) = designs_of(sizing).query("recommended").index
    return row


def test_with_one_decision_every_design_is_an_ab_test():
    sizing = policies.size_trial(policies.BaseRates(0.5, 1), ALWAYS, 0.05)
    assert sizing.designs["se"].tolist() == pytest.approx([np.sqrt(1 / 1000)] * 4)
    assert (recommended(sizing), sizing.design) == (("per-call", False), None)


def test_branches_are_predicted_well_and_never_recommended(quiet):
    predicted = designs_of(policies.size_trial(sim.simulate("retail", 1500), RETAIL, 0.05)).loc["branches"]
    assert not predicted["recommended"].any()
    assert predicted.loc[True, "se"] < predicted.loc[False, "se"]
    log = sim.simulate("retail", 2000, design=policies.design(RETAIL.candidates, explore=0), branches=True)
    episodes = len(set(log.branches.first_of_call)) / (len(log.rows) / log.n_episodes)
    measured = np.sqrt((ope.evaluate(log, RETAIL.candidates, cluster="root").table["se"] ** 2).mean() * episodes / 1000)
    assert predicted.loc[True, "se"] == pytest.approx(measured, rel=0.2)


def test_shadow_reviews_are_paid_for():
    def size(review_cost):
        return policies.size_trial(
            policies.BaseRates(0.5, 5, 0.05), ALWAYS, 0.05, episode_cost=1, review_cost=review_cost
        )

    rows = designs_of(size(0.1)).drop("branches", level="design")
    assert ((rows["reviews"] + rows["shadow_reviews"]) / rows["episodes"]).tolist() == pytest.approx(
        [5, 2.5] * 3, abs=0.01
    )
    assert rows["cost"].tolist() == pytest.approx((rows["episodes"] * ([1.5, 1.25] * 3)).tolist(), abs=1)
    assert recommended(size(0.1))[1]
    often = policies.size_trial(policies.BaseRates(0.5, 30, 0.3), ALWAYS, 0.05, review_cost=1)
    assert not recommended(often)[1]


def test_a_design_that_would_not_be_trusted_is_not_recommended_however_precise(quiet):
    pilot = sim.simulate("swe", 300)
    plan = plan_from({"candidates": {"submit": "tool == 'submit'"}, "shadow": "off"})
    rows = designs_of(policies.size_trial(pilot, plan, 0.05))
    per_call, chosen = rows.loc["per-call", False], rows.query("recommended").iloc[0]
    assert per_call["episodes"] < 1.5 * chosen["episodes"]  # precise enough to be preferred
    assert (per_call["trusted"], per_call["note"] != "", chosen["trusted"]) == (False, True, True)


def test_a_large_effect_still_gets_a_trial_that_is_trusted(quiet):
    sizing = policies.size_trial(sim.simulate("retail", 500), RETAIL, 0.6)
    chosen = designs_of(sizing).query("recommended").iloc[0]
    assert chosen["trusted"]
    small, enlarged = (
        ope.evaluate(
            sim.simulate("retail", int(episodes), seed=1, design=sizing.design),
            RETAIL.candidates,
            shadow=bool(chosen.name[1]),
        )
        for episodes in (sizing.table["episodes"].max(), chosen["episodes"])
    )
    assert (small.table["trusted"].any(), enlarged.table["trusted"].all()) == (False, True)


@pytest.mark.parametrize("pilot_has_regimes", [False, True])
def test_a_pilot_predicts_the_design_that_it_did_not_use(pilot_has_regimes, quiet):
    regimes = policies.design(RETAIL.candidates)
    used, other = (regimes, None) if pilot_has_regimes else (None, regimes)
    pilot = sim.simulate("retail", 1000, seed=1, design=used)
    sizing, log = policies.size_trial(pilot, RETAIL, 0.05), sim.simulate("retail", 1000, seed=2, design=other)
    for shadow in (True, False):
        row = designs_of(sizing).loc["per-call" if pilot_has_regimes else "regimes", shadow]
        real = ope.evaluate(log, RETAIL.candidates, cluster="episode", shadow=shadow).to_frame()["se"]
        assert row["se"] == pytest.approx(np.sqrt((real**2).mean()), rel=0.25)
        assert row["reviews"] / row["episodes"] == pytest.approx((log.arm > 0).sum() / 1000, rel=0.15)
    assert sizing.baseline_value == pytest.approx(
        sim.rollout("retail", RETAIL.baseline, 5000)["outcome"].mean(), abs=0.05
    )


@pytest.mark.parametrize("verdicts_on_reads", [True, False])
def test_a_pilot_that_never_reviewed_some_calls_still_predicts_the_use_of_verdicts(verdicts_on_reads, quiet):
    writes = policies.design({"writes": policies.rule("write == 1")}, explore=0)
    rows = sim.simulate("retail", 1000, design=writes).to_frame()
    rows["shadow_verdict"] = rows["shadow_verdict"].where((rows["write"] == 1) | verdicts_on_reads)
    found, expected = (
        designs_of(policies.size_trial(pilot, ALWAYS, 0.05))["se"]
        for pilot in (ope.read_log(rows), sim.simulate("retail", 1000))
    )
    assert found["per-call", True] < 0.75 * found["per-call", False]
    assert found["regimes", True] == pytest.approx(expected["regimes", True], rel=0.2)


def test_no_design_is_recommended_if_nothing_can_be_sized(quiet):
    sizing = policies.size_trial(sim.simulate("tabular", 200), plan_from({"candidates": {"same": "never"}}), 0.1)
    assert (sizing.designs.empty, sizing.design) == (True, None)


def test_a_gain_that_differs_by_task_limits_every_design(quiet):
    task, arm = np.arange(4000) % 40, np.random.default_rng(0).integers(2, size=4000)
    rows = pd.DataFrame({"episode": range(4000), "task": task, "assigned": arm, "outcome": 1.0 * (arm == task % 2)})
    designs = policies.size_trial(ope.read_log(rows.assign(propensity=0.5)), ALWAYS, 0.1).designs
    # Each task's gain is 1 or -1, and there are 10 tasks to 1,000 episodes.
    assert designs["se"].tolist() == pytest.approx([np.sqrt(1 / 10)] * 4, rel=0.1)


def test_a_plan_with_regimes_is_sized_for_them(quiet):
    regimes = {name: {"policy": text, "share": 0.5} for name, text in (("off", "never"), ("on", "write == 1"))}
    plan = plan_from(RETAIL.terms.model_dump() | {"regimes": regimes})
    pilot = sim.simulate("retail", 1000)
    with pytest.warns(ope.LogWarning) as caught:
        table = policies.size_trial(pilot, plan, 0.05).to_frame()
    assert ("cannot_size" in [each.message.code for each in caught], np.isnan(table.loc[1, "episodes"])) == (True, True)
    log = sim.simulate("retail", int(table.loc[0, "episodes"]), seed=1, plan=plan)
    se = ope.evaluate(log, {"writes": plan.candidates["writes"]}, cluster="episode").gain("writes").se
    assert se == pytest.approx(0.05 / 2.8, rel=0.25)
    with pytest.raises(ValueError, match="has regimes"):
        policies.size_trial(pilot, plan, 0.05, floor=0.1)


@pytest.mark.parametrize(
    "terms", [{"candidates": {"a": "logged"}}, {"candidates": {"a": "always"}, "estimator": "tis"}]
)
def test_a_plan_that_regimes_cannot_serve_is_still_sized(terms, quiet):
    sizing = policies.size_trial(sim.simulate("tabular", 500), plan_from(terms), 0.1)
    assert (sizing.designs.empty, sizing.design, sizing.table.loc[0, "episodes"] > 0) == (True, None, True)


def test_the_recommended_regimes_are_written_with_their_own_limits(stepin):
    (row,) = stepin("plan", *LONG, "--out", "plan.toml", "--json").rows
    (chosen,) = (each for each in row["designs"] if each["recommended"])
    plan = policies.read_plan("plan.toml")
    assert (chosen["design"], plan.coin) == ("regimes", None)
    assert plan.design.shares == pytest.approx(policies.design(plan.candidates).shares)
    assert plan.terms.limits.episodes == chosen["episodes_to_select"] < row["episodes"]
    assert plan.terms.limits.reviews == pytest.approx(1.1 * 15 * plan.terms.limits.episodes, rel=0.01)


@pytest.mark.parametrize(
    "own",
    [
        "coin.always = [0.4, 0.6]",
        "regimes.a = { policy = 'never', share = 0.6 }\nregimes.b = { policy = 'always', share = 0.4 }",
    ],
)
def test_a_draft_keeps_its_own_design(own, stepin):
    Path("draft.toml").write_text(f"candidates.always = 'always'\nshadow = 'off'\n{own}")
    ope.write_log(sim.simulate("tabular:horizon=12", 500), "pilot")
    (row,) = stepin("plan", "draft.toml", "--pilot", "pilot", "--effect", 0.05, "--out", "plan.toml", "--json").rows
    draft, written = (policies.read_plan(name).terms for name in ("draft.toml", "plan.toml"))
    assert (written.coin, written.regimes) == (draft.coin, draft.regimes)
    assert written.limits.episodes == row["episodes_to_select"]


def test_a_study_gets_regimes_only_where_they_are_needed():
    for world, needs_regimes in (("retail", False), ("swe", True)):
        candidates = {name: policies.rule(text) for name, text in sim.load_world(world).candidates.items()}
        assert (recommended_design(world, candidates, 2280, seed=0) is not None) == needs_regimes
