import hashlib
import itertools
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import ope
import policies
import sim
from policies.planning.plan import as_toml, plan_from
from policies.planning.propensities import VarianceModel

ALWAYS = plan_from({"candidates": {"always": "always"}})


def variance_model(pilot, rules):
    candidates = {str(rule): str(rule) for rule in rules}
    return VarianceModel(pilot, plan_from({"candidates": candidates, "estimator": "dr", "shadow": "off"}))


def simulated_power(rates, episodes, trials=4000):
    """Return the share of even A/B tests whose interval is above 0."""
    ours, theirs = (
        np.random.default_rng(k).binomial(episodes // 2, rate, trials) / (episodes // 2) for k, rate in enumerate(rates)
    )
    return np.mean((ours - theirs) > 1.96 * np.sqrt((ours * (1 - ours) + theirs * (1 - theirs)) / (episodes // 2)))


def test_with_one_decision_the_size_is_that_of_an_ab_test():
    sizing = policies.size_trial(policies.BaseRates(0.5, 1), ALWAYS, 0.05, episode_cost=2, review_cost=1, rare=0.01)
    row = sizing.to_frame().iloc[0]
    assert simulated_power((0.525, 0.475), int(row["episodes"])) == pytest.approx(0.8, abs=0.025)
    assert simulated_power((0.01, 0.005), int(row["rare_episodes"])) == pytest.approx(0.8, abs=0.03)
    assert simulated_power((0.01, 0.005), int(row["episodes"])) == pytest.approx(row["rare_power"], abs=0.03)
    assert row["cost"] == pytest.approx(2.5 * row["episodes"], abs=1)


@pytest.mark.long
def test_planned_power_matches_the_spread_of_simulated_trials(quiet):
    plan = plan_from({"candidates": {"risky": "risk > 0.5"}, "cluster": "episode"})
    sources = (sim.simulate("tabular", 2280), lambda episodes, seed, _: sim.simulate("tabular", episodes, seed=seed))
    sizes = [int(policies.size_trial(source, plan, 0.1).to_frame().loc[0, "episodes"]) for source in sources]
    logs = (sim.simulate("tabular", sizes[1], seed=seed) for seed in range(100, 112))
    se = np.mean([ope.evaluate(log, plan.candidates, cluster="episode").gain("risky").se for log in logs])
    assert stats.norm.cdf(0.1 / se - 1.96) == pytest.approx(0.8, abs=0.05)
    assert sizes[0] == pytest.approx(sizes[1], rel=0.3)


def three_steps():
    rows = pd.DataFrame(itertools.product(range(40), range(3)), columns=["episode", "step"])
    return ope.read_log(
        rows.assign(propensity=0.5, assigned=np.random.default_rng(0).integers(2, size=120), outcome=1.0)
    )


def test_the_variance_model_is_the_exact_variance_of_the_weights():
    rule, propensities = policies.rule("step >= 1"), np.array([0.2, 0.6, 0.6])
    arms = np.array(list(itertools.product([0, 1], repeat=3)))
    probability = np.where(arms, propensities, 1 - propensities).prod(axis=1)
    contrast = ((arms == [0, 1, 1]).all(axis=1) * 1.0 - (arms == 0).all(axis=1)) / probability
    model = variance_model(three_steps(), [rule])
    assert model.variances(np.array([[0.8, 0.2], [0.4, 0.6]]))[0] == pytest.approx(probability @ contrast**2)


def test_the_design_randomizes_most_where_the_candidates_differ():
    model = variance_model(three_steps(), ["step == 2"])
    assert model.best_design(0.1).probabilities(pd.DataFrame({"step": range(3)}))[:, 1].tolist() == [0.1, 0.1, 0.5]


def test_with_several_arms_the_design_keeps_its_floor_and_beats_a_uniform_one():
    pilot = sim.simulate("phone", 500)
    rules = [
        policies.rule(text) for text in ("2 if risk > 0.6 else 0", "2 if write and risk > 0.5 else 1 if errors else 0")
    ]
    model = variance_model(pilot, rules)
    propensities = model.best_design(0.07).probabilities(model.features)
    assert (propensities.min(), np.abs(propensities.sum(axis=1) - 1).max()) == pytest.approx((0.07, 0))
    assert (
        model.variances(model.mean_by_pattern(propensities)).sum()
        < model.variances(np.full((len(model.patterns), 3), 1 / 3)).sum() / 3
    )


def test_a_written_plan_drives_a_trial_and_stops_it(stepin):
    stepin("simulate", "retail", "--episodes", 1000, "--out", "pilot")
    options = ("--pilot", "pilot", "--effect", 0.1, "--policy", "w=write", "--optimize", "--floor", 0.1)
    result = stepin("plan", *options, "--out", "plan.toml", "--json")
    plan, (row,) = policies.read_plan("plan.toml"), result.rows
    assert (plan.digest in result.stderr, row["episodes"] < row["episodes_before"]) == (True, True)
    assert plan.terms.limits.episodes == row["episodes_to_select"] > row["episodes"]

    def stop(world, episodes):
        stepin("simulate", world, "--episodes", episodes, "--plan", "plan.toml", "--out", "log", "--overwrite")
        return stepin("check", "log", "--plan", "plan.toml", "--json").rows[0]["stop"]

    assert stop("retail", 200) is None
    rows = ope.read_log("log").rows.query("eligible")
    assert rows["propensity"].equals(rows["write"].map({0: 0.1, 1: 0.5}))
    assert (rows["assigned"].sum() / 200) == pytest.approx(row["reviews"] / row["episodes"], rel=0.15)
    assert "episodes of the" in stop("retail", plan.terms.limits.episodes)
    assert "is below" in stop("retail:agent.stop=0.3", 200)
    assert (
        "own coin"
        in stepin(
            "simulate", "retail", "--episodes", 9, "--plan", "plan.toml", "--propensity", 0.3, "--out", "x", status=2
        ).stderr
    )


def test_stop_conditions_wait_for_finished_episodes_and_can_watch_costs(quiet):
    plan = plan_from({"candidates": {"a": "always"}, "stop": {"outcome": {"below": 0.1}, "delay": {"above": 5.0}}})
    rows = sim.simulate("tabular", 300).to_frame()
    assert "mean cost_delay" in plan.stop_reason(ope.read_log(rows))
    rows.loc[rows["episode"] == "0", "outcome"] = np.nan
    assert plan.stop_reason(ope.read_log(rows)) is None
    with pytest.raises(ope.LogError, match="declared outcome"):
        policies.confirm(policies.rule("always"), ope.read_log(rows))


def test_a_plan_survives_its_file_whatever_its_names(tmp_path):
    terms = {"candidates": {'a "b"\n\\ é\x7f': "kind == 'x\"y'"}, "vetoes": {"cost.x": {"most_gain": 1e-9}}}
    plan = plan_from(terms | {"coin": {"size > 1": [0.2, 0.8], "always": [0.5, 0.5]}})
    (tmp_path / "plan.toml").write_text(as_toml(plan.terms), encoding="utf-8")
    assert policies.read_plan(tmp_path / "plan.toml").terms == plan.terms


def test_the_hash_of_a_plan_never_changes():
    assert (
        ALWAYS.digest
        == hashlib.sha256(b'{"baseline": "never", "candidates": {"always": "always"}, "coin": []}').hexdigest()
    )


def with_regimes(policy="step > 1", share=0.25, **more):
    regimes = {"never": {"policy": "never", "share": 1 - share}, "late": {"policy": policy, "share": share}}
    return plan_from({"candidates": {"late": "step > 1"}, "regimes": regimes, **more})


def test_the_hash_covers_what_the_regimes_mean():
    same = (with_regimes(), with_regimes("(step>1)"), with_regimes(format_version=1), with_regimes(format_version=2))
    others = (with_regimes("step > 2"), with_regimes(share=0.5), plan_from({"candidates": {"late": "step > 1"}}))
    assert len({plan.digest for plan in same}) == 1
    assert len({plan.digest for plan in (same[0], *others)}) == 4


def test_a_plan_is_written_in_the_lowest_version_that_holds_it():
    plain, by_user = (
        plan_from({"candidates": {"always": "always"}} | more) for more in ({"format_version": 2}, {"cluster": "user"})
    )
    first_lines = [as_toml(plan.terms).splitlines()[0] for plan in (plain, by_user, with_regimes())]
    assert first_lines == ["format_version = 1", "format_version = 2", "format_version = 2"]
    assert plain.digest == ALWAYS.digest


def test_a_trial_follows_the_regimes_of_its_plan(stepin):
    plan = with_regimes()
    Path("plan.toml").write_text(as_toml(plan.terms))
    stepin("simulate", "tabular", "--episodes", 2000, "--plan", "plan.toml", "--out", "log")
    stored, in_memory = ope.read_log("log"), sim.simulate("tabular", 2000, plan=plan)
    assert (stored.config["plan"], stored.fingerprint) == (plan.digest, in_memory.fingerprint)
    assert stored.regimes.shares == pytest.approx([0.75, 0.25], abs=0.03)
    for other in ({"propensity": 0.5}, {"policy": policies.rule("always")}, {"design": plan.design}):
        with pytest.raises(sim.WorldError, match="own regimes"):
            sim.simulate("tabular", 10, plan=plan, **other)


def test_simulate_designs_regimes_for_the_policies_that_it_is_given(stepin):
    command = ("simulate", "tabular", "--episodes", 200, "--out", "log", "--explore", 0)
    assert "--design" in stepin(*command, status=2).stderr
    stepin(*command, "--design", "late=step > 1", "--design", "always")
    assert ope.read_log("log").regimes.names == ("never", "late", "always")


def test_a_stop_condition_is_clustered_by_the_column_that_the_plan_names(quiet):
    user = np.arange(600) % 12
    rows = pd.DataFrame({"episode": range(600), "user": user, "outcome": 1.0 * (user < 4), "propensity": 0.5})
    log = ope.read_log(rows.assign(assigned=np.random.default_rng(0).integers(2, size=600)))
    terms = {"candidates": {"a": "always"}, "stop": {"outcome": {"below": 0.5}}}
    assert plan_from(terms).stop_reason(log) is not None
    assert plan_from(terms | {"cluster": "user"}).stop_reason(log) is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no candidates"),
        ("[candidate]\na = 'always'", "Did you mean 'candidates'"),
        ("[candidates]\na = 'always'\nholdout = 0.3", "above the first [table]"),
        ("[candidates]\na = 'x = 1'", "Write == to compare"),
        ("format_version = 4", "Upgrade stepin"),
        ("candidates.a = 'always'\nvetoes.x.most = 1", "'vetoes.x.most' is not a setting"),
        ("candidates.a = 'always'\nvetoes.x = {}", "sets no limit"),
        ("candidates.a = 'always'\ncoin.write = [0.5, 0.5]", "End it with"),
        ("candidates.a = 'always'\ncoin.always = [0.5, 0.6]", "adding up to 1"),
        ("candidates.a = 'always'\nutility.outcome = nan", "finite"),
        ("candidates.a = 'always'\nregimes.a = 'always'", "no policy and share in regimes.a"),
        ("candidates.a = 'always'\nregimes.a.share = 1", "no policy and share in regimes.a"),
        ("candidates.a = 'always'\nregimes.a = { policy = 'always', shares = 1 }", "Did you mean 'share'"),
        ("candidates.a = 'always'\nregimes.a = { policy = 'always', share = 0.9 }", "add up to 0.9"),
        ("candidates.a = 'always'\nregimes.a = { policy = 'always', share = -1 }", "above 0"),
        ("candidates.a = 'always'\nregimes.a = { policy = 'logged', share = 1 }", "cannot be 'logged'"),
        ("candidates.a = 'always'\nregimes.' a' = { policy = 'always', share = 1 }", "no space"),
        ("candidates.a = 'always'\nregimes.a = { policy = 'always', share = 1 }\ncoin.always = [0.5, 0.5]", "keep one"),
    ],
)
def test_a_mistake_in_a_plan_is_explained(text, message, stepin):
    Path("plan.toml").write_text(text)
    assert re.search(f"plan.toml: .*{re.escape(message)}", stepin("plan", "plan.toml", status=2).stderr)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--effect", 0.1], "one of --pilot"),
        (["--effect", 0, "--success", 0.5, "--decisions", 2], "above 0"),
        (["--effect", 0.1, "--success", 70, "--decisions", 2], "between 0 and 1"),
        (["--effect", 0.1, "--success", 0.5, "--decisions", 2, "--policy", "write"], "Use a pilot"),
        (["--effect", 0.1, "--world", "tabular", "--optimize", "--floor", 0.6], "at most 0.5"),
    ],
)
def test_a_bad_request_for_a_size_writes_nothing(options, message, stepin):
    assert message in stepin("plan", *options, "--out", "plan.toml", status=2).stderr
    assert not Path("plan.toml").exists()
