import numpy as np
import pandas as pd
import pytest

import ope
import policies
from ope.analysis.partitioned import survey
from ope.errors import gathered_warnings
from tests import generators

RULES = {name: policies.rule(text) for name, (text, _) in generators.HELPDESK_RULES.items()}
EXACT = "value value_se value_low gain se low high df ess reviews support max_weight gain_ess p_value episodes clusters"


def trial(episodes=3000, **settings):
    rows = generators.helpdesk(episodes, 5, **settings).drop(columns="reviews")
    return rows.sort_values(["episode", "step"], ignore_index=True)


@pytest.fixture
def scan(tmp_path):
    """Row groups end in the middle of episodes."""

    def of(rows, **how):
        rows.to_parquet(tmp_path / "log.parquet", row_group_size=997)
        return ope.scan_log(tmp_path / "log.parquet", partition_rows=3000, **how)

    return of


def both(scan, rows, rules=RULES, how=None, **asked):
    how = how or {}
    return [
        ope.evaluate(log, rules, jobs=1, **asked).to_frame() for log in (scan(rows, **how), ope.read_log(rows, **how))
    ]


@pytest.mark.parametrize("estimator", ["tis", "pdis"])
@pytest.mark.parametrize("tasks", [None, 60])
def test_with_no_model_to_differ_partitions_give_the_figures_of_the_whole_log(scan, quiet, estimator, tasks):
    rows = trial(tasks=tasks)
    rows.loc[rows["episode"] % 17 == 0, "outcome"] = np.nan
    rows = rows.iloc[np.argsort(rows["episode"] + 40 * rows["step"], kind="stable")]  # as concurrent runs are logged
    parts, whole = both(scan, rows, estimator=estimator)
    columns = [*EXACT.split(), "missing_low", "missing_high", "missing_outcomes", "note"]
    loose = ["se", "low", "high", "p_value"]  # their allowance for one surprise takes the sample's mean
    pd.testing.assert_frame_equal(parts[columns].drop(columns=loose), whole[columns].drop(columns=loose), rtol=1e-9)
    pd.testing.assert_frame_equal(parts[loose], whole[loose], rtol=0.01, atol=1e-4)
    np.testing.assert_allclose(parts["band_low"], whole["band_low"], atol=0.002)


def test_dr_by_partition_finds_the_truth_and_its_model_cuts_the_error(scan):
    scanned = scan(trial(9000))
    found, plain = (ope.evaluate(scanned, RULES, estimator=name, jobs=1).to_frame() for name in ("auto", "tis"))
    base, *values = (
        generators.helpdesk_truth(decide, 60_000)[0]
        for decide in (generators.never, *(decide for _, decide in generators.HELPDESK_RULES.values()))
    )
    assert (np.abs(found["gain"] - (np.array(values) - base)) < 3 * np.hypot(found["se"], 0.003)).all()
    assert (found["se"] < 0.85 * plain["se"]).all()
    assert (found["shadow_low"] < found["low"]).all()


def test_no_episode_is_scored_by_a_model_that_saw_it(scan, quiet):
    from sklearn.neighbors import KNeighborsRegressor

    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"episode": range(6000), "x": rng.random(6000), "propensity": 0.5})
    rows = rows.assign(assigned=rng.integers(0, 2, 6000), outcome=rng.normal(size=6000))
    row = ope.evaluate(scan(rows), {"a": RULES["always"]}, model=KNeighborsRegressor(1), jobs=1).to_frame().iloc[0]
    assert row["se"] > 2.2 / np.sqrt(6000)  # a model that recalled each outcome would leave 1.41


def test_a_rare_event_keeps_its_allowance(scan, quiet):
    rows = trial()
    parts, whole = both(scan, rows.assign(outcome=1 * (rows["episode"] != 70)), estimator="tis")
    np.testing.assert_allclose(parts[["value_low", "low", "high"]], whole[["value_low", "low", "high"]], atol=2e-4)


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (
            lambda rows: rows.assign(
                shadow_verdict=rows["shadow_verdict"].mask((rows.index > 4000) & (rows.index < 4004))
            ),
            "have none",
        ),
        (lambda rows: trial(6000, approval_effect=-0.15), "approved reviews change outcome"),
    ],
)
def test_a_fault_in_verdicts_that_the_sample_misses_brings_back_full_weights(scan, monkeypatch, spoil, reason):
    monkeypatch.setattr(survey, "_SAMPLED_PARTITIONS", 1)
    rows = spoil(trial())
    with gathered_warnings(pass_on=False) as warnings:
        found = ope.evaluate(scan(rows), RULES, estimator="tis", jobs=1).to_frame()
        full = ope.evaluate(ope.read_log(rows), RULES, estimator="tis", shadow="off").to_frame()
    assert reason in warnings[0].message
    np.testing.assert_allclose(found["gain"], full["gain"])


def test_maps_phases_and_an_unsupported_baseline_work_as_in_memory(scan, quiet):
    rows = trial().rename(columns={"episode": "Run"})
    rows["phase"] = np.where(rows["Run"] < 2000, "old", "new")
    forced = rows["eligible"] & (rows["size"] > 2)
    rows.loc[forced, ["propensity", "assigned", "verdict"]] = 1.0, 1, ""
    rules, how = {"always": RULES["always"]}, {"map": {"run": "episode"}, "phase": "new"}
    parts, whole = both(scan, rows, rules, how, estimator="tis")
    assert parts.loc[0, "episodes"] == 1000
    assert parts.loc[0, "value"] == pytest.approx(whole.loc[0, "value"])
    assert np.isnan(parts.loc[0, "gain"])
    with pytest.raises(ope.LogError, match="holds 2 phases"):
        ope.evaluate(scan(rows, map=how["map"]), rules, jobs=1)


def test_a_bad_cell_is_named_by_its_row_in_the_file(scan):
    rows = trial()
    rows.loc[7010, ["eligible", "propensity"]] = True, 50
    with pytest.raises(ope.LogError, match=r"log.parquet, data row 7011, episode .*propensity is '50'"):
        ope.evaluate(scan(rows), RULES, jobs=1)


def test_what_partitions_cannot_do_is_refused(scan, monkeypatch, tmp_path):
    rows = trial()
    for asked in ({"estimator": "snmm"}, {"bounds": "betting"}):
        with pytest.raises(ope.LogError, match="needs the whole log in memory"):
            ope.evaluate(scan(rows), RULES, **asked)
    with pytest.raises(ope.LogError, match=r"is a duplicate of log.parquet, data row 1\b"):
        ope.evaluate(scan(pd.concat([rows, rows[:1]])), RULES, jobs=1)
    monkeypatch.setattr(survey, "_MOST_STRAY_ROWS", 1000)
    with pytest.raises(ope.LogError, match="Sort it by episode"):
        ope.evaluate(scan(rows.sample(frac=1, random_state=0)), RULES, jobs=1)
    rows.to_csv(tmp_path / "log.csv")
    with pytest.raises(ope.LogError, match="only Parquet"):
        ope.scan_log(tmp_path / "log.csv")


def test_a_folder_of_parquet_files_is_one_log(tmp_path, quiet):
    rows = trial(600)
    for k, part in rows.groupby(rows.index // 800):
        part.to_parquet(tmp_path / f"part-{k}.parquet")
    found = [
        ope.evaluate(log(tmp_path), RULES, estimator="tis", jobs=1).to_frame() for log in (ope.scan_log, ope.read_log)
    ]
    np.testing.assert_allclose(found[0]["gain"], found[1]["gain"])
    assert found[0].loc[0, "episodes"] == 600
