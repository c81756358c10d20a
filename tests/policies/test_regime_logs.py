"""Training, selection and confirmation on logs in which each episode follows one regime."""

import numpy as np
import pandas as pd
import pytest

import ope
import policies
import sim
from ope.inference.clusters import Clusters
from policies.learning.cross_fitting import CrossFitting
from policies.learning.holdout import split_log, unsplit_groups
from policies.learning.objective import Objective
from policies.learning.preparation import Preparation
from policies.planning.plan import plan_from
from tests.generators import TWO_CALLS, two_calls
from tests.helpers import warns

REGIMES = {name: policies.rule(text) for name, text in TWO_CALLS.items()}
AB = (0.5, 0.5, 0)
RISKY = policies.rule("risk > 0.5")


def read(rows):
    return ope.read_log(rows, regimes={name: REGIMES[name] for name in REGIMES if name in set(rows["regime"])})


def truth(world, router, episodes=1):
    return sim.truth(world, {"router": router}, episodes=episodes).to_frame().iloc[0]


@pytest.fixture(scope="module")
def tabular():
    return sim.simulate("tabular", 4000, design=policies.design({"risky": RISKY, "always": policies.rule("always")}))


def test_pseudo_outcomes_do_not_credit_a_review_with_the_later_ones_that_it_signals():
    log = read(two_calls(6000))
    (data,), _ = Preparation(
        CrossFitting.of(log, Objective.of(log, None, 0.0), None, None, "auto"), False
    ).training_sets(0)
    assert ((data.weight > 0) == (log.rows["regime"] == "mixed")).all()
    by_step = pd.Series(data.scores[:, 0])[data.weight > 0].groupby(data.features["step"]).mean()
    assert by_step.tolist() == pytest.approx([0, 0.3], abs=0.07)  # under the mixture, the first would be 0.21
    assert str(policies.train(log, cost=0.15, depth=1, holdout=0)) == "step == 1"


@pytest.mark.parametrize("learner", ["tree", "lightgbm", "torch", "recurrent"])
def test_every_learner_gains_what_it_reports(tabular, learner):
    if learner in ("torch", "recurrent"):
        pytest.importorskip("torch")
    router = policies.train(tabular, learner, cost=0.01, holdout=None if learner == "tree" else 0.4)
    true, held = truth("tabular", router, 3000), router.held_out
    assert true["gain"] - 0.01 * true["reviews"] > 0.05
    assert abs(held.gain - true["gain"]) < 3 * np.hypot(held.se, true["gain_se"])
    assert "regime" not in router.importance


@pytest.fixture(scope="module")
def swe():
    candidates = {name: policies.rule(text) for name, text in sim.load_world("swe").candidates.items()}
    return sim.simulate("swe", 1500, design=policies.design(candidates))


def test_the_balance_check_keeps_its_scale_on_long_episodes(swe):
    assert 0.5 < ope.check(swe).balance["z"].abs().max() < 4


def test_a_router_from_long_episodes_gains_what_it_reports(swe, quiet):
    router = policies.train(swe, cost=0.01)
    true = truth("swe", router, 4000)
    assert true["gain"] - 0.01 * true["reviews"] > 0.03
    assert abs(router.held_out.gain - true["gain"]) < 3 * router.held_out.se


@pytest.mark.parametrize("shadow", ["auto", "off"])
def test_a_budget_holds_although_few_long_episodes_follow_the_router(swe, shadow, quiet):
    router = policies.train(swe, budget=6.0, shadow=shadow, holdout=0)
    assert 3 < truth("swe", router, 1000)["reviews"] < 7


def test_a_cap_and_the_frontier_work_with_regimes(tabular):
    router = policies.train(tabular, cost=0.2, at_least={"outcome": 0.6})
    assert truth("tabular", policies.train(tabular, cost=0.2, holdout=0))["value"] < 0.6
    assert truth("tabular", router)["value"] > 0.6
    row = policies.frontier(tabular, depth=1).to_frame().iloc[-1]
    assert abs(row["gain"] - truth("tabular", policies.rule(row["rule"]))["gain"]) < 3 * row["se"]


def test_training_needs_a_stochastic_regime_and_never_reads_the_regime():
    for learn in (policies.train, policies.frontier):
        with pytest.raises(ope.LogError, match="explore"):
            learn(read(two_calls(200, shares=AB)))
    with pytest.raises(ope.LogError, match="names the episode's regime"):
        policies.train(read(two_calls(400)), features=["regime"])


@pytest.mark.parametrize("cluster", ["task", "episode", "team", "user"])
def test_no_fold_or_holdout_splits_a_block(cluster, quiet):
    rows = two_calls(1200)
    number = rows["episode"]
    rows = rows.assign(task=number // 12, regime_block=number // 4 % 3, team=number // 2, user=number % 37)
    log = read(rows)
    setup = CrossFitting.of(log, Objective.of(log, None, 0.0), None, cluster, "auto")
    block = pd.Series(log.block_of_episode)
    assert block.nunique() == 300
    assert pd.Series(setup.folds.of_unit).groupby(block).nunique().max() == 1
    _, test = split_log(log, setup.clusters, 0.5, 0, ["outcome"], log.features, True)
    assert log.by_episode("episode").isin(test.by_episode("episode")).groupby(block).nunique().max() == 1
    assert test.n_episodes == 600
    # Users cut across all the blocks, so they alone cannot be kept whole as well.
    groups = pd.Series(unsplit_groups(log, setup.clusters)).groupby(Clusters.of(log, cluster).of_episode)
    assert (groups.nunique().max() == 1) == (cluster != "user")


def select(log, candidates, **terms):
    plan = plan_from({"candidates": candidates} | terms)
    return policies.select(log, plan, registered=plan.digest)


def test_select_rejects_a_candidate_whose_arms_no_one_regime_takes():
    result = select(read(two_calls(2000, 1, AB)), {"first": "step == 0", "new": "always"})
    table = result.to_frame().set_index("policy")
    assert (result.choice, table.loc["new", "trusted"]) == ("new", True)
    assert table.loc["new", "low"] < 0.3 < table.loc["new", "high"]
    assert table.loc["first", "diagnostics"] == ["policy_unsupported"]
    assert np.isnan(table.loc["first", "utility"])


def test_select_rejects_a_candidate_that_is_unsupported_in_a_single_episode_wherever_it_falls():
    rows = two_calls(1000, shares=AB)
    rows.loc[1, "noise"] = 2.0
    log = read(rows)
    assert {select(log, {"nearly": "noise < 2"}, seed=seed).choice for seed in range(5)} == {None}


def test_confirm_takes_an_ab_test_against_any_of_its_regimes():
    log = read(two_calls(1500, shares=AB))
    row = policies.confirm(REGIMES["new"], log, cost=0.01).to_frame().iloc[0]
    assert (row["verdict"], row["extra_reviews"]) == ("confirmed", pytest.approx(2))
    assert row["gain"] == pytest.approx(0.3, abs=3 * row["se"])
    assert row["high"] - row["gain"] > 3 * row["se"]
    assert policies.confirm(REGIMES["old"], log, against={"new": REGIMES["new"]}).stop == "harm"
    with warns("policy_unsupported"):
        row = policies.confirm(policies.rule("step == 0"), log).to_frame().iloc[0]
    assert (row["verdict"], row["trusted"]) == ("undecided", False)


def test_confirm_takes_a_running_test_up_to_its_first_unfinished_episode(quiet):
    rows = two_calls(1500)
    running = rows["episode"].ge(900) & rows["regime"].eq("new") & rows["outcome"].eq(1)
    finished = rows[rows["episode"] < rows.loc[running, "episode"].min()]
    result = policies.confirm(REGIMES["new"], read(rows.assign(outcome=rows["outcome"].mask(running))))
    pd.testing.assert_frame_equal(result.to_frame(), policies.confirm(REGIMES["new"], read(finished)).to_frame())
    assert result.verdict == "confirmed"


def test_a_look_at_regimes_allows_for_a_rare_loss_as_any_ab_test_does(quiet):
    rows = two_calls(150, shares=AB)
    rows["outcome"] = np.random.default_rng(1).random(150).repeat(2)
    results = (policies.confirm(REGIMES["new"], log, planned=150) for log in (read(rows), ope.read_log(bare(rows))))
    with_regimes, with_labels = (result.to_frame().eval("(gain - low) / se")[0] for result in results)
    assert with_regimes == pytest.approx(with_labels, rel=0.05)
    assert with_regimes > 3.5  # the boundary alone is at 3.1 standard errors


def test_a_ramped_test_is_not_confirmed(quiet):
    regime = 1 * (np.random.default_rng(0).random(2000) < np.repeat([0.1, 0.5], 1000))
    rows = two_calls(2000, regime=regime)
    row = policies.confirm(REGIMES["new"], read(rows)).to_frame().iloc[0]
    assert (row["verdict"], "unequal_shares" in row["diagnostics"]) == ("undecided", True)
    with warns("unequal_shares"):
        policies.confirm(REGIMES["new"], ope.read_log(bare(rows)))


def bare(rows):
    return rows.rename(columns={"regime": "policy"}).assign(propensity=rows["assigned"])


@pytest.mark.parametrize("reader", [read, lambda rows: ope.read_log(bare(rows))], ids=["regimes", "policy column"])
def test_one_draw_for_each_user_is_confirmed_only_when_clustered_by_user(reader, quiet):
    user = np.arange(2000) % 80
    rows = two_calls(2000, regime=np.random.default_rng(0).integers(2, size=80)[user])
    log = reader(rows.assign(user=[f"u{each}" for each in user.repeat(2)]))
    row = policies.confirm(REGIMES["new"], log).to_frame().iloc[0]
    assert (row["verdict"], row["diagnostics"]) == ("undecided", ["clustered_draws"])
    assert policies.confirm(REGIMES["new"], log, cluster="user").verdict == "confirmed"


@pytest.mark.long
def test_a_useless_regime_is_rarely_confirmed_or_refuted_at_any_look(quiet):
    def is_ever_decided(seed):
        log = read(two_calls(1200, seed, AB, effect=0))
        looks = (log.select(np.arange(1200) < size) for size in (20, 200, 600, 1200))
        return any(policies.confirm(REGIMES["new"], look, planned=600).stop for look in looks)

    assert sum(map(is_ever_decided, range(40))) <= 3


def test_a_trend_that_both_regimes_meet_does_not_block_a_confirmation():
    rows = two_calls(1500, shares=AB)
    log = read(rows.assign(outcome=rows["outcome"] + rows["episode"] / 3000))
    with warns("drift"):
        assert policies.confirm(REGIMES["new"], log).verdict == "confirmed"
