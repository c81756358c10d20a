"""Logs in which each episode follows one known policy."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ope
import policies
from ope.log.regimes import Regimes
from ope.tuning import TUNING
from tests.helpers import warns
from tests.ope.test_exact import FRAME, OUTCOME, PROBABILITIES, STATE, STEP, WrongModel

REGIMES = {text: policies.rule(text) for text in ("never", "always", "write == 1", "random 0.5")}
FIXED = {name: REGIMES[name] for name in ("never", "always", "write == 1")}


def trial(episodes, seed, regimes=REGIMES, length=12, approval_effect=0.0, drawn=None):
    """One call in five draws an objection. Enforcing it adds 0.1 on a write, and takes 0.05 off on a read."""
    rng, count = np.random.default_rng(seed), episodes * length
    drawn = rng.choice(list(regimes), episodes) if drawn is None else drawn
    rows = pd.DataFrame({"episode": np.arange(count) // length, "step": np.arange(count) % length})
    rows = rows.assign(write=rng.integers(2, size=count), regime=np.repeat(drawn, length))
    review = np.select(
        [rows["regime"] == name for name in regimes], [p.probabilities(rows)[:, 1] for p in regimes.values()]
    )
    assigned, objects = rng.random(count) < review, rng.random(count) < 0.2
    effects = assigned * np.where(objects, np.where(rows["write"], 0.1, -0.05), approval_effect)
    outcome = np.bincount(rows["episode"], effects) + rng.normal(0, 0.3, episodes)
    verdicts = np.where(objects, "block", "approve")
    return rows.assign(assigned=1 * assigned, shadow_verdict=verdicts, outcome=outcome.repeat(length))


GAIN_OF_WRITES = 12 * 0.2 * 0.5 * 0.1


def writes_row(log, **options):
    return ope.evaluate(log, {"writes": REGIMES["write == 1"]}, **options).to_frame().iloc[0]


@pytest.fixture(scope="module")
def exact_log():
    """Each episode of the small world as often as its regime gives it, so that a mean is an expectation."""
    texts = {"never": 1, "always": 1, "state == 1": 2, "random 0.5": 1}
    regimes, parts = {text: policies.rule(text) for text in texts}, []
    for k, (name, weight) in enumerate(texts.items()):
        copies = weight * PROBABILITIES(regimes[name].probabilities(FRAME)[:, 1]) * 2**10
        assert (copies == copies.round()).all()
        rows = FRAME.loc[FRAME.index.repeat(copies[FRAME["episode"]])]
        parts.append(
            rows.assign(episode=(rows["episode"] * 10_000 + rows.groupby(level=0).cumcount()) * 10 + k, regime=name)
        )
    rows = pd.concat(parts).drop(columns="propensity")
    return ope.read_log(rows.assign(episode=rows["episode"].map("run-{:x}".format)), regimes=regimes)


@pytest.mark.parametrize("shadow", ["auto", "off"])
@pytest.mark.parametrize("estimator", ["auto", "tis", "sndr"])
def test_values_are_exact_with_a_wrong_model_for_regimes_and_for_other_policies(exact_log, quiet, estimator, shadow):
    reviews = {"always": 1.0 + 0 * STATE, "state == 1": 1.0 * (STATE == 1), "step >= 1": 1.0 * (STEP >= 1)}
    targets = {text: policies.rule(text) for text in reviews}
    table = ope.evaluate(exact_log, targets, estimator=estimator, shadow=shadow, model=WrongModel()).to_frame()
    assert (table["shadow"] == (shadow == "auto")).all()
    assert table["value"].tolist() == pytest.approx(
        [PROBABILITIES(each) @ OUTCOME for each in reviews.values()], abs=1e-10
    )
    counts = FRAME.groupby("episode")["assigned"].sum()
    assert table["reviews"].tolist() == pytest.approx([PROBABILITIES(each) @ counts for each in reviews.values()])


def test_the_test_of_approvals_finds_exactly_nothing_when_they_do_nothing(exact_log, quiet):
    result = ope.evaluate(exact_log, {"always": REGIMES["always"]}, model=WrongModel())
    effect = result._comparisons["always"].summary.approval_test.effect
    assert effect.value == pytest.approx(0, abs=1e-10)
    assert effect.se > 0


@given(st.integers(0, 2**32), st.integers(1, 5), st.integers(2, 4))
def test_the_mixture_multiplies_out_to_the_sum_over_regimes_of_share_times_probability(seed, n_regimes, n_arms):
    rng, length = np.random.default_rng(seed), 6
    table = rng.dirichlet(np.ones(n_arms), (length, n_regimes))
    table[:, 1:] = np.where(rng.random((length, n_regimes - 1, 1)) < 0.5, np.eye(n_arms)[0], table[:, 1:])
    shares, arm, rows = rng.dirichlet(np.ones(n_regimes)), rng.integers(n_arms, size=length), np.arange(length)
    mixture = Regimes(("",) * n_regimes, shares, np.zeros(1, int), rows, table, ()).mixture(np.array([0, length]), arm)
    assert mixture[rows, arm].prod() == pytest.approx(shares @ table[rows, :, arm].prod(axis=0))


def test_a_regimes_weight_is_at_most_one_over_its_share_at_any_length():
    rows = trial(120, 0, length=2000, drawn=np.tile(list(REGIMES), 30)).drop(columns="shadow_verdict")
    row = writes_row(ope.read_log(rows, regimes=REGIMES))
    assert row["max_weight"] == pytest.approx(4)
    assert row["trusted"]


def test_verdicts_pool_more_episodes_and_both_ways_cover_the_truth():
    log = ope.read_log(trial(2000, 1), regimes=REGIMES)
    pooled, alone = writes_row(log), writes_row(log, shadow="off")
    assert pooled["ess"] > 1.5 * alone["ess"]
    for row in (pooled, alone):
        assert row["trusted"]
        assert row["low"] < GAIN_OF_WRITES < row["high"]


def test_costs_count_every_review_even_where_episodes_are_pooled():
    rows = trial(2000, 2)
    log = ope.read_log(rows.assign(cost_usd=rows["assigned"] * (1 + 2 * rows["write"])), regimes=REGIMES)
    row = writes_row(log, outcomes=["cost_usd"])
    assert row["shadow"]
    assert abs(row["gain"] - 6 * 3) < 3 * row["se"] < 1.5


def test_a_policy_that_no_regime_could_follow_is_flagged():
    log = ope.read_log(trial(900, 3, FIXED), regimes=FIXED)
    with warns("policy_unsupported"):
        table = ope.evaluate(log, {"reads": policies.rule("write == 0"), "always": FIXED["always"]}).to_frame()
    assert table["trusted"].tolist() == [False, True]


def test_a_policy_that_only_exploration_could_follow_is_flagged_on_long_episodes():
    log = ope.read_log(trial(900, 3, length=30).drop(columns="shadow_verdict"), regimes=REGIMES)
    with pytest.warns(ope.LogWarning):
        assert not ope.evaluate(log, {"reads": policies.rule("write == 0")}).to_frame()["trusted"].any()


def test_effects_are_of_one_review_and_not_of_the_regime_that_it_signals():
    rows = trial(3000, 4)
    found = ope.effects(ope.read_log(rows, regimes=REGIMES), by="write", shadow="off").to_frame()
    assert (abs(found["effect"] - [-0.01, 0.02]) < 3 * found["se"]).all()
    assert found["n"].sum() == (rows["regime"] == "random 0.5").sum()
    with pytest.raises(ope.LogError, match="every regime is deterministic"):
        ope.effects(ope.read_log(trial(100, 4, FIXED), regimes=FIXED))


def test_the_dose_response_is_right_where_the_design_has_its_rates():
    regimes = policies.design({"always": REGIMES["always"]}, explore=0.6).regimes
    row = ope.dose_response(ope.read_log(trial(3000, 5, regimes), regimes=regimes)).to_frame().iloc[0]
    assert row["trusted"]
    assert row["low"] < 0.2 * 0.025 < row["high"]


def test_an_effect_of_approvals_is_found_with_no_stochastic_regime():
    log = ope.read_log(trial(1500, 6, FIXED, approval_effect=-0.02), regimes=FIXED)
    with warns("shadow_not_used"):
        row = writes_row(log)
    assert not row["shadow"]
    assert row["low"] < GAIN_OF_WRITES - 0.02 * 6 * 0.8 < row["high"]


def with_elapsed_time(rows):
    """A review of any kind takes a little time, which adds up over an episode until it shows the regime."""
    seconds = 0.3 * rows["assigned"] + np.random.default_rng(0).exponential(1.5, len(rows))
    return rows.assign(elapsed=seconds.groupby(rows["episode"]).cumsum() - seconds)


def test_no_model_reads_a_feature_that_shows_the_regime_through_its_approvals():
    log = ope.read_log(with_elapsed_time(trial(1500, 7, FIXED, length=30)), regimes=FIXED)
    result = ope.evaluate(log, {"writes": FIXED["write == 1"]})
    assert "elapsed" in log.features
    assert result.to_frame()["shadow"].all()
    assert result._sample._fit(True).nuisances.features == ("write",)


def test_the_whole_log_uses_full_weights_if_a_regime_reads_what_an_approval_changes():
    rows = trial(900, 8, FIXED)
    rows["reviews"] = rows.groupby("episode")["assigned"].cumsum() - rows["assigned"]
    log = ope.read_log(rows, regimes=FIXED | {"always": policies.rule("reviews < 100")})
    with warns("shadow_not_used"):
        assert not writes_row(log)["shadow"]


def test_shares_are_counted_before_missing_outcomes_are_left_out():
    rows = trial(400, 9, FIXED, drawn=np.tile(["never", "always"], 200))
    rows.loc[rows["episode"] % 4 == 1, "outcome"] = np.nan
    with pytest.warns(ope.LogWarning):
        row = ope.evaluate(ope.read_log(rows, regimes=FIXED), {"p": FIXED["always"]}, shadow="off").to_frame().iloc[0]
    assert row["max_weight"] == pytest.approx(2)


@pytest.mark.parametrize("by", ["order", "task", "phase"])
def test_shares_that_were_ramped_up_are_not_trusted(by):
    rng, late = np.random.default_rng(0), np.arange(1000) >= 500
    rows = trial(1000, 10, FIXED, drawn=np.where(rng.random(1000) < np.where(late, 0.5, 0.1), "write == 1", "never"))
    if by != "order":
        rows[by] = rows["episode"] // (20 if by == "task" else 500)
        rows["episode"] = rng.permutation(1000)[rows["episode"]]
    with warns("unequal_shares"):
        assert not writes_row(ope.read_log(rows, regimes=FIXED, phase="all"))["trusted"]


def test_the_regime_is_a_feature_only_if_no_regimes_are_given(quiet):
    rows = trial(200, 11)
    log = ope.read_log(rows, regimes=REGIMES)
    assert log.features == ("write",)
    with pytest.raises(ope.PolicyError, match="names the episode's regime"):
        ope.evaluate(log, {"p": policies.rule("regime == 'always'")})
    independent = np.random.default_rng(0).integers(2, size=len(rows))
    assert ope.read_log(rows.assign(propensity=0.5, assigned=independent)).features == ("regime", "write")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"assigned": 1}, r"data row 3, episode '0': assigned is 1, but the regime 'never' never chooses"),
        (
            {"regime": "always"},
            r"data row 3, episode '0': regime is 'always', but another row .* one regime throughout",
        ),
        ({"propensity": 0.25}, r"data row 3, episode '0': the logged probability of the arm is 0.75, but the regime"),
    ],
)
def test_a_row_that_contradicts_its_regime_gets_one_clear_error(change, message):
    rows = trial(20, 12, drawn=np.tile(list(REGIMES), 5))
    rows["propensity"] = np.where(rows["regime"] == "random 0.5", 0.1 + 0.2 + 0.2, rows["assigned"])
    assert ope.read_log(rows, regimes=REGIMES).n_episodes == 20
    rows = rows if "propensity" in change else rows.drop(columns="propensity")
    rows.loc[2, list(change)] = list(change.values())
    with pytest.raises(ope.LogError, match=message):
        ope.read_log(rows, regimes=REGIMES)


def test_an_unknown_regime_and_a_missing_column_get_clear_errors():
    rows = trial(20, 12, drawn=np.tile(list(REGIMES), 5))[::-1]
    with pytest.raises(ope.LogError, match=r"episode '3': regime is 'random 0.5', which is not one of the regimes"):
        ope.read_log(rows, regimes=FIXED)
    with pytest.raises(ope.LogError, match="has no 'regime' column"):
        ope.read_log(rows.drop(columns="regime"), regimes=REGIMES)
    with pytest.raises(ope.LogError, match="--regime"):
        ope.read_log(rows)


def test_a_feature_that_was_rounded_onto_a_threshold_is_no_error():
    regimes = {"off": policies.rule("never"), "on": policies.rule("risk > 0.3")}
    rows = trial(400, 13, FIXED, drawn=np.tile(["never", "always"], 200)).drop(columns="shadow_verdict")
    rows["risk"] = np.random.default_rng(0).integers(6, size=len(rows)) * 0.1  # 3 * 0.1 is just above 0.3
    rows = rows.assign(regime=rows["regime"].map({"never": "off", "always": "on"}))
    rows["assigned"] *= rows["risk"] > 0.3
    with warns("rounded_feature"):
        rounded = ope.read_log(rows.round({"risk": 6}), regimes=regimes)
    found, expected = (
        ope.evaluate(log, regimes, estimator="sntis") for log in (rounded, ope.read_log(rows, regimes=regimes))
    )
    assert found.gain("on") == expected.gain("on")


@pytest.mark.parametrize("name", ["trial", "log.csv", "log.jsonl", "log.parquet"])
def test_a_written_log_carries_its_regimes(tmp_path, name):
    log = ope.read_log(trial(300, 14), regimes=REGIMES)
    ope.write_log(log, tmp_path / name)
    again = ope.read_log(tmp_path / name)
    assert again.regimes.names == tuple(REGIMES)
    assert again.regimes.reads == ("write",)
    assert again.propensity == pytest.approx(log.propensity)


def test_a_damaged_column_of_regime_probabilities_is_refused():
    rows = ope.read_log(trial(20, 14), regimes=REGIMES).to_frame().astype({"regime_probabilities": "str"})
    rows.loc[4, "regime_probabilities"] = '{"probabilities":{"never":[0.5,0.2]},"reads":[]}'
    with pytest.raises(ope.LogError, match=r"data row 5, episode '0': regime_probabilities does not hold"):
        ope.read_log(rows)


@pytest.mark.parametrize("stored", [False, True], ids=["given", "stored"])
def test_by_partition_the_shares_are_those_of_the_whole_log(tmp_path, monkeypatch, stored):
    monkeypatch.setitem(vars(TUNING), "sample_rows", 6000)
    rows = trial(2000, 15).assign(task=lambda rows: rows["episode"] % 50)
    log = ope.read_log(rows, regimes=REGIMES)
    (log.to_frame() if stored else rows).to_parquet(tmp_path / "log.parquet", row_group_size=1999)
    scan = ope.scan_log(tmp_path / "log.parquet", partition_rows=4000, regimes=None if stored else REGIMES)
    columns = ["gain", "se", "ess", "max_weight"]
    parts, whole = (writes_row(each, estimator="tis", jobs=1)[columns].tolist() for each in (scan, log))
    assert parts == pytest.approx(whole)
    parts, whole = writes_row(scan, jobs=1), writes_row(log)
    assert parts["trusted"]
    assert parts["gain"] == pytest.approx(whole["gain"], abs=whole["se"])
    assert parts["se"] == pytest.approx(whole["se"], rel=0.2)


def test_the_command_line_reads_an_ab_test(stepin):
    trial(400, 16, {"A": FIXED["never"], "B": FIXED["write == 1"]}).rename(columns={"regime": "variant"}).to_csv(
        "ab.csv"
    )
    flags = ["--map", "variant=regime", "--regime", "A=never", "--regime", "B=write == 1"]
    (row,) = stepin("evaluate", "ab.csv", *flags, "--policy", "write == 1", "--json").rows
    assert row["trusted"]
    assert row["low"] < GAIN_OF_WRITES < row["high"]
    assert "B " in stepin("check", "ab.csv", *flags).stdout


A_AND_B = {"A": REGIMES["never"], "B": REGIMES["always"]}


def one_call(in_b, outcome, **columns):
    rows = {"episode": range(len(in_b)), "regime": np.where(in_b, "B", "A"), "assigned": 1 * in_b, "outcome": outcome}
    return pd.DataFrame(rows | columns)


def row_of_b(rows, regimes=A_AND_B, **options):
    return ope.evaluate(ope.read_log(rows, regimes=regimes), {"B": regimes["B"]}, **options).to_frame().iloc[0]


@pytest.mark.parametrize("seen_in", ["a region", "a time", "the ids", "the file", "users"])
def test_unequal_shares_are_found_wherever_they_show(quiet, seen_in):
    rng, position = np.random.default_rng(0), np.arange(2000)
    unit = position // 4 if seen_in == "users" else position
    rows = one_call(rng.random(2000)[unit] < np.where(position >= 1000, 0.5, 0.1), rng.normal(size=2000))
    rows["episode"] = [f"2026-{k:05}-x" if seen_in == "the ids" else rng.bytes(6).hex() for k in position]
    columns = {"a region": position // 1000, "a time": [f"T{k:05}" for k in position], "users": [f"u{k}" for k in unit]}
    rows = rows.assign(column=columns.get(seen_in, 0)).sample(frac=1, random_state=0) if seen_in != "the file" else rows
    if seen_in == "users":
        rows = rows.sort_index()
    assert "unequal_shares" in row_of_b(rows, cluster="column" if seen_in == "users" else None)["diagnostics"]


def test_a_second_name_for_the_regime_and_a_file_sorted_by_regime_are_no_sign_of_unequal_shares():
    rng = np.random.default_rng(0)
    rows = one_call(np.arange(1000) >= 500, rng.normal(size=1000), model=np.repeat(["small", "large"], 500))
    with warns("leakage"):
        assert row_of_b(rows.assign(episode=[rng.bytes(6).hex() for _ in range(1000)]))["trusted"]


def test_a_stochastic_regime_that_was_not_the_policy_that_ran_is_not_trusted(quiet):
    rng = np.random.default_rng(0)
    in_b, write = rng.random((2, 2000)) < [[0.5], [0.4]]
    rows = one_call(in_b, rng.normal(size=2000), write=1 * write).assign(assigned=1 * (in_b & write))
    assert "propensity_mismatch" in row_of_b(rows, A_AND_B | {"B": policies.rule("random 0.4")})["diagnostics"]


@pytest.mark.parametrize("text", ["0.3 < risk < 0.7", "0.3 <= risk <= 0.6", "risk == 0.3"])
def test_a_feature_that_has_been_through_a_32_bit_float_gives_the_same_result(text):
    rng, regimes = np.random.default_rng(0), A_AND_B | {"B": policies.rule(text)}
    rows = one_call(rng.random(1000) < 0.5, rng.normal(size=1000), risk=rng.integers(11, size=1000) / 10)
    rows["assigned"] *= regimes["B"].choose(rows)
    with warns("rounded_feature"):
        found = row_of_b(rows.assign(risk=rows["risk"].astype("float32").astype(float)), regimes, estimator="sntis")
    assert found["trusted"]
    assert found["gain"] == row_of_b(rows, regimes, estimator="sntis")["gain"]


def test_a_feature_that_was_rounded_onto_a_threshold_from_both_sides_is_not_trusted(quiet):
    rng, regimes = np.random.default_rng(0), A_AND_B | {"B": policies.rule("risk > 0.6")}
    rows = one_call(rng.random(2000) < 0.5, rng.normal(size=2000), risk=rng.random(2000))
    rows["assigned"] *= rows["risk"] > 0.6
    assert "propensity_mismatch" in row_of_b(rows.round({"risk": 1}), regimes)["diagnostics"]
    assert row_of_b(rows.round({"risk": 3}), regimes)["trusted"]


def test_a_stochastic_policy_that_several_regimes_cover_between_them_is_trusted():
    rng = np.random.default_rng(0)
    log = ope.read_log(one_call(rng.random(500) < 0.5, rng.normal(size=500)), regimes=A_AND_B)
    targets = {text: policies.rule(text) for text in ("random 0.5", "logged")}
    assert ope.evaluate(log, targets).to_frame()["trusted"].all()


@pytest.mark.parametrize("task_sd", [0, 3])
def test_pooling_is_no_less_precise_than_the_paired_difference_however_much_tasks_differ(task_sd):
    rng, task = np.random.default_rng(0), np.arange(1000) // 2
    in_b, write = rng.permuted(np.tile([True, False], (500, 1)), axis=1).ravel(), rng.random(1000) < 0.4
    outcome = 0.1 * (in_b & write) + rng.normal(0, task_sd, 500)[task] + rng.normal(0, 0.2, 1000)
    rows = one_call(in_b, outcome, task=task, write=1 * write).assign(assigned=1 * (in_b & write))
    row = row_of_b(rows, A_AND_B | {"B": REGIMES["write == 1"]})
    paired = ope.Estimate.from_scores(outcome[in_b] - outcome[~in_b])
    assert row["se"] < (1.1 if task_sd else 0.75) * paired.se
    assert row["low"] < 0.04 < row["high"]


def test_phases_that_ran_different_regimes_survive_being_read_and_written_together(tmp_path):
    rng = np.random.default_rng(0)
    rows = one_call(rng.random(100) < 0.5, 1.0)
    first = ope.read_log(rows.assign(phase="first"), regimes=A_AND_B).to_frame()
    second = ope.read_log(
        rows.assign(phase="second", episode=range(100, 200)), regimes=A_AND_B | {"C": REGIMES["never"]}
    ).to_frame()
    ope.write_log(ope.read_log(pd.concat([first, second])), tmp_path / "both.csv")
    assert ope.read_log(tmp_path / "both.csv", phase="first").regimes.names == ("A", "B")
    with pytest.raises(ope.LogError, match="cannot be pooled"):
        ope.read_log(tmp_path / "both.csv", phase="all")


def test_a_lucky_random_episode_cannot_throw_the_estimate_of_a_distant_policy_out_of_range(quiet):
    rows = trial(400, 17, length=14, drawn=np.tile(list(REGIMES), 100)).drop(columns="shadow_verdict")
    lucky = rows["episode"] == 3
    rows.loc[lucky, ["assigned", "outcome"]] = np.column_stack([1 - rows.loc[lucky, "write"], np.ones(14)])
    log, reads = ope.read_log(rows, regimes=REGIMES), {"reads": policies.rule("write == 0")}
    capped, unbiased = (ope.evaluate(log, reads, estimator=name).to_frame().iloc[0] for name in ("auto", "dr"))
    assert abs(capped["gain"]) < 0.3 < 10 < unbiased["gain"]
    assert "low_ess" in capped["diagnostics"]
