import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ope
import policies
from tests.generators import helpdesk, sure_fix

SMALL = "runs_per_task = 3\ntruth_runs_per_task = 4\nconfirm_runs_per_task = 4\n"


def study(folder, threads):
    names = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS", "LOKY_MAX_CPU_COUNT", "PYTHONHASHSEED")
    command = [sys.executable, "-m", "stepin", "study", "--out", str(folder)]
    subprocess.run(command, env=os.environ | dict.fromkeys(names, str(threads)), check=True, capture_output=True)
    return (folder / "results.json").read_bytes()


def text_of(page):
    return " ".join(re.sub(r"<style.*?</style>|<[^>]+>", " ", page, flags=re.DOTALL).split())


@pytest.mark.long
def test_the_default_study_is_the_same_at_any_thread_count(tmp_path):
    assert study(tmp_path / "one", threads=1) == study(tmp_path / "four", threads=4)


def test_the_default_study_is_whole_and_true(stepin):
    stepin("study", "--out", folder := Path("study"))
    results, page = json.loads((folder / "results.json").read_text()), (folder / "report.html").read_text()

    table = pd.DataFrame(results["policies"]).set_index("policy")
    assert (len(table), table.index[0], table.index[-1]) == (10, "never", "learned router")
    assert table["episodes"].tolist() == [2280] * 9 + [1140]
    assert (table["direct_episodes"] == 456).all()
    others = table.iloc[1:]
    assert (abs(others["gain"] - others["true_gain"]) < 3.5 * np.hypot(others["se"], others["true_gain_se"])).all()
    assert (abs(others["direct_gain"] - others["true_gain"]) < 3.5 * others["direct_se"]).all()

    answer = results["answer"]
    assert (answer["verdict"], answer["deploy"]) == ("confirmed", True)
    assert answer["low"] < table.loc[answer["policy"], "true_gain"] < answer["high"]
    assert [row["against"] for row in results["confirmation"]] == ["never", "always"]
    assert ope.read_log(folder / "log").n_episodes == 2280
    assert str(policies.load(folder / "router.json")) == table.loc["learned router", "rule"]

    assert text_of(page).index("Deploy this rule") < 200
    assert f"{100 * answer['gain']:+.1f} points" in page
    assert page.count("<svg") == 3
    assert not re.search(r"<script|<link|src=|href=\"[^#]|@import", page)


def test_when_reviews_cost_too_much_the_answer_is_to_keep_the_baseline(stepin):
    Path("study.toml").write_text(SMALL + 'cost = 1\n[policies]\nlate = "step >= 4"\n')
    rows = stepin("study", "study.toml", "--seed", 3, "--out", "out", "--json").rows
    results = json.loads(Path("out/results.json").read_text())
    assert rows == results["policies"]
    assert [(row["policy"], row["chosen"]) for row in rows] == [
        ("never", True),
        ("late", False),
        ("learned router", False),
    ]
    assert (results["config"]["seed"], results["answer"]["deploy"]) == (3, False)
    assert "Keep running without review" in Path("out/report.html").read_text()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("sed = 1", "Did you mean 'seed'"),
        ("propensity = 50", "'propensity' is '50'"),
        ("seed = true", "'seed' is 'True'"),
        ("world = retail", "line 1"),
        ('[policies]\nnever = "always"', "are taken"),
    ],
)
def test_a_bad_setting_is_named_and_nothing_is_written(stepin, settings, message):
    Path("study.toml").write_text(settings)
    assert message in stepin("study", "study.toml", "--out", "out", status=2).stderr
    assert not Path("out").exists()


def report(stepin, rows, *flags):
    rows.to_csv("log.csv", index=False)
    result = stepin("report", "log.csv", *flags, "--json")
    return pd.DataFrame(result.rows).set_index("policy"), Path("report.html").read_text()


def test_a_report_on_a_users_log_allows_for_picking_the_best_and_claims_no_confirmation(stepin):
    table, page = report(stepin, helpdesk(3000, 0), "--policy", "always", "mine=kind != 'look up'", "--cost", 0.01)
    text, chosen = text_of(page), table[table["chosen"]].iloc[0]
    assert "Not confirmed" in text
    assert "Where a review helps, by kind" in text
    assert not re.search("truth|Direct|Confirmation", text)
    low, high = map(float, re.search(r"interval (\S+) to (\S+)\)", text).groups())
    assert low < 100 * chosen["low"] - 0.1 < 100 * chosen["high"] + 0.1 < high


def test_a_rule_whose_value_passes_one_by_noise_is_still_recommended(stepin):
    table, page = report(stepin, sure_fix(0), "--policy", "always", "second=step == 1", "--cost", 0.1)
    assert table.loc["second", "value"] > 1
    assert table.index[table["chosen"]].tolist() == ["second"]
    assert "Deploy this rule" in page
    assert "interval n/a" not in text_of(page)


def test_a_report_recommends_nothing_when_review_does_nothing(stepin):
    _, page = report(stepin, helpdesk(2000, 0, power=0), "--policy", "always", "size > 0", "--cost", 0.01)
    assert "Deploy" not in page


def test_a_users_text_stays_text_in_the_page(stepin):
    markup = "<script>alert(1)</script>$\\bad{$"
    rows = helpdesk(800, 0).replace({"refund": markup, "e-mail": "{{ 7 * 7 }}\u8fd4\u91d1"})
    _, page = report(stepin, rows.rename(columns={"kind": "<b>kind"}), "--policy", f"`<b>kind` == {markup!r}")
    assert not re.search("<script|<b>", page)
    assert page.count("&lt;script&gt;") >= 4
    assert "{{ 7 * 7 }}\u8fd4\u91d1" in page


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        (helpdesk(12, 0), "No router was trained"),
        (helpdesk(1, 0), "cannot compare"),
        (
            helpdesk(400, 0).assign(outcome=lambda rows: (rows["outcome"] * 250.5).mask(rows["episode"] < 40)),
            "missing outcomes",
        ),
    ],
    ids=["tiny", "one episode", "missing outcomes"],
)
def test_a_report_on_an_awkward_log_says_what_is_wrong(stepin, rows, words):
    text = text_of(report(stepin, rows)[1])
    assert words in text
    assert not re.search(r"\bnan\b|None", text)


def test_a_report_on_mandatory_reviews_asks_for_a_baseline_that_keeps_them(stepin):
    rows = helpdesk(1000, 0, decide=lambda f: np.where(f["kind"] == "refund", 1.0, 0.5))
    rows.to_csv("log.csv", index=False)
    baseline = re.search('--baseline "(.*?)"', stepin("report", "log.csv", status=2).stderr)[1]
    table, _ = report(stepin, rows, "--baseline", baseline)
    assert table["gain"].notna().all()
    assert table.index[0] == "kind in ['refund']"


def test_a_report_does_not_say_deploy_when_the_propensities_are_wrong(stepin):
    rows = helpdesk(3000, 0, decide=lambda f: np.full(len(f["size"]), 0.5))
    assert "Deploy" in report(stepin, rows)[1]
    page = report(stepin, rows.assign(propensity=0.4), "--overwrite")[1]
    assert ("Deploy" in page, "do not follow the logged propensities" in page) == (False, True)


def test_a_study_by_a_plan_selects_on_a_second_trial_and_confirms_that_choice(stepin, tmp_path):
    plan = 'candidates = { always = "always", risky = "risk > 0.5" }\nvetoes.reviews.most_value = 2.3\nholdout = 0.0'
    (tmp_path / "plan.toml").write_text(plan)
    (tmp_path / "study.toml").write_text(
        'world = "tabular"\nplan = "plan.toml"\ntruth_runs_per_task = 2\ncluster = "episode"'
    )
    stepin("study", "study.toml", "--out", "out")
    results = json.loads((tmp_path / "out/results.json").read_text())
    rows = {row["policy"]: row for row in results["selection"]}
    assert [name for name, row in rows.items() if row["chosen"]] == ["risky"] == [results["answer"]["policy"]]
    assert "reviews" in rows["learned router"]["reason"]
    assert "Rejected: its reviews" in (tmp_path / "out/report.html").read_text()
