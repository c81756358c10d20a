"""Live trials in which each episode follows one regime."""

import json
import re
import shutil
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ope
import policies
import stepin
from policies import rule
from stepin import Call, Trial
from tests.helpers import warns

STORED = Path(__file__).parents[2] / "stored/1"
LOOK = Call("look", {"bad": 0})
PAIR = {"never": rule("never"), "always": rule("always")}
THREE = PAIR | {"writes": rule("write == 1")}
PLAN = """
candidates.always = "always"
limits.episodes = 6
regimes.none = { policy = "never", share = 0.5 }
regimes.all = { policy = "always", share = 0.5 }
"""


def equal(regimes):
    return policies.Design(regimes, dict.fromkeys(regimes, 1 / len(regimes)))


def reviewer(request):
    return "block" if request.call.arguments["bad"] else "approve"


def play(trial, count, tasks=None, calls=3):
    """Half of the calls write. A write is bad 40% of the time, and a read 10%. Each bad call that runs costs 0.2."""
    rng = np.random.default_rng(0)
    for number in range(count):
        task = number % tasks if tasks else None
        with trial.episode(task) as episode:
            outcome = (task or 0) % 3  # tasks differ by much more than regimes do
            for _ in range(rng.integers(2 * calls + 1)):  # on average `calls`, and sometimes none
                write = int(rng.random() < 0.5)
                bad = int(rng.random() < (0.4 if write else 0.1))
                ran = episode.decide(Call("act", {"bad": bad}), {"write": write}).call is not None
                outcome -= 0.2 * (bad and ran)
            episode.finish(outcome)


def run(db, count, tasks=None, judge=reviewer, **settings):
    with Trial(db, judge, **{"seed": 0} | settings) as trial:
        play(trial, count, tasks)
    return trial.phase


def episodes(rows):
    return rows.drop_duplicates("episode").sort_values("post_started", kind="stable")


def tables(rows):
    return [json.loads(cell)["probabilities"] for cell in rows["regime_probabilities"]]


def version(db):
    with closing(sqlite3.connect(db)) as connection:
        return connection.execute("PRAGMA user_version").fetchone()[0]


@pytest.mark.long
def test_a_known_effect_is_recovered_from_blocks_with_the_right_shares(db, quiet):
    design = policies.design({"always": rule("always"), "writes": rule("write == 1")})
    run(db, 480, tasks=40, design=design, shadow=True)
    log = ope.read_log(db)
    first = episodes(log.to_frame())
    counts = pd.crosstab([first["task"], first["regime_block"]], first["regime"])[list(design.regimes)]
    due = len(design.regimes) * pd.Series(design.shares)
    assert counts.sum(axis=1).tolist() == [6] * 80
    assert ((counts - due).abs() < 1).all(axis=None)
    assert counts.mean().to_numpy() == pytest.approx(due.to_numpy(), abs=0.17)  # three standard errors
    assert not log.faults

    truth = {"always": 3 * 0.25 * 0.2, "writes": 3 * 0.2 * 0.2}
    results = [ope.evaluate(log, {name: THREE[name] for name in truth}, shadow=each) for each in ("auto", "off")]
    for result, shadow in zip(results, (True, False), strict=True):
        table = result.to_frame().set_index("policy").loc[list(truth)]
        assert (table["shadow"] == shadow).all()
        assert (abs(table["gain"] - pd.Series(truth)) < 3 * table["se"]).all()
        assert (table["se"] < 0.04).all()


def test_each_row_has_every_regimes_probabilities_and_follows_its_own(db, rows):
    regimes = THREE | {"coin": rule("random 0.25")}
    settings = {"barrier": lambda call: call.tool == "wipe", "eligible": "tool != 'skip'", "seed": 0}
    with Trial(db, reviewer, design=equal(regimes), **settings) as trial:
        for _ in range(4):
            with trial.episode() as episode:
                for tool, write in [("look", 0), ("look", 1), ("skip", 1), ("wipe", 1)]:
                    episode.decide(Call(tool, {"bad": 0}), {"write": write})
        for _ in range(4):
            trial.episode().finish(1)
    frame = rows()
    review, control = [0, 1], [1, 0]
    read = {"never": control, "always": review, "writes": control, "coin": [0.75, 0.25]}
    nobody = dict.fromkeys(regimes, control)
    found = frame.sort_values(["post_started", "step"])
    assert tables(found) == [read, read | {"writes": review}, nobody, nobody] * 4 + [nobody] * 4
    assert frame["propensity"].tolist() == [t[name][1] for t, name in zip(tables(frame), frame["regime"], strict=True)]
    assert episodes(frame)["regime"].value_counts().tolist() == [2] * 4  # episodes with no call count too


def test_a_seed_repeats_the_draws_and_tasks_and_files_have_their_own(tmp_path, quiet):
    def draws(file, seed):
        (path := tmp_path / file).parent.mkdir(exist_ok=True)
        with Trial(path, reviewer, design=equal(THREE), seed=seed) as trial:
            for number in range(36):
                trial.episode(number % 2).finish(1)
        return episodes(ope.read_log(path).to_frame())["regime"].tolist()

    first = draws("a.db", 1)
    assert first == draws("again/a.db", 1)
    assert first not in (draws("b.db", 1), draws("other/a.db", 2))
    assert first[::2] != first[1::2]
    both = episodes(ope.read_log([tmp_path / "a.db", tmp_path / "b.db"]).to_frame())
    assert both.groupby(["task", "regime_block"]).size().tolist() == [3] * 24


WRITER = """
import os, sys, policies, stepin
children = []
for _ in range(3):
    if not (pid := os.fork()):
        regimes = {name: policies.rule(name) for name in ("never", "always", "step > 0")}
        design = policies.Design(regimes, dict.fromkeys(regimes, 1 / 3))
        with stepin.Trial(sys.argv[1], lambda _: "approve", design=design) as trial:
            for number in range(24):
                trial.episode(number % 2).finish(1)
        os._exit(0)
    children.append(pid)
sys.exit(any([os.waitpid(pid, 0)[1] for pid in children]))
"""


@pytest.mark.parametrize("writers", ["threads", "processes"])
def test_writers_with_different_seeds_fill_the_same_blocks(db, rows, writers):
    def write(_):
        with Trial(db, reviewer, design=equal(THREE)) as trial:
            for number in range(24):
                trial.episode(number % 2).finish(1)

    if writers == "threads":
        with ThreadPoolExecutor(3) as threads:
            list(threads.map(write, range(3)))
    else:
        subprocess.run([sys.executable, "-c", WRITER, db], check=True)
    frame = rows()
    counts = pd.crosstab([frame["task"], frame["regime_block"]], frame["regime"])
    assert counts.to_numpy().tolist() == [[1, 1, 1]] * 24


def test_a_resumed_episode_keeps_its_regime_and_takes_no_second_place_in_its_block(db, rows):
    for seed in range(3):
        with Trial(db, reviewer, design=equal(PAIR), seed=seed) as trial:
            for id in range(6):
                trial.episode(id=id).decide(LOOK)
    assert rows()["assigned"].tolist() == (rows()["regime"] == "always").tolist()
    assert rows().groupby("regime_block")["assigned"].agg(["size", "sum"]).to_numpy().tolist() == [[6, 3]] * 3


def test_retrying_only_the_failures_does_not_tie_a_regime_to_the_hard_tasks(db, rows):
    """If the retry took the other place in the block, each would run the regime that had not just failed."""
    with Trial(db, reviewer, design=equal(PAIR), seed=0) as trial:
        for task in range(100):
            for attempt in (1, 2):
                trial.episode(task, id=task, attempt=attempt).finish(0)
            trial.episode(task).finish(0)
    regime = episodes(rows())["regime"].to_numpy().reshape(100, 3)
    assert (regime[:, 0] == regime[:, 1]).mean() == pytest.approx(0.5, abs=0.15)
    assert (regime[:, 0] != regime[:, 2]).all()


def test_an_episode_known_only_from_a_file_of_outcomes_gets_a_regime_by_its_share(stepin, db, rows):
    with Trial(db, reviewer, design=policies.Design(PAIR, {"never": 0.8, "always": 0.2})) as trial:
        trial.episode(id="seen").decide(LOOK)
    Path("late.csv").write_text("episode,outcome\nseen,1\n" + "".join(f"quiet{k},1\n" for k in range(300)))
    stepin("finish", db, "late.csv")
    assert (rows()["regime"] == "always").mean() == pytest.approx(0.2, abs=0.07)
    assert rows()["regime_block"].nunique() == 301


def test_a_limit_on_reviews_makes_later_rows_ineligible_under_every_regime(db, rows):
    with Trial(db, reviewer, design=equal(PAIR), max_reviews=2) as trial:
        running = [trial.episode(), trial.episode()]
        for _ in range(4):
            for episode in running:
                episode.decide(LOOK)
        assert trial.episode().decide(LOOK).reason == "stopped"
    frame = rows()
    stopped = frame[frame["post_reason"] == "stopped"]
    assert (frame["assigned"].sum(), frame["episode"].nunique(), stopped["regime"].nunique()) == (2, 2, 2)
    assert tables(stopped) == [{"never": [1, 0], "always": [1, 0]}] * len(stopped)


@pytest.mark.parametrize("how", ["live", "replayed"])
def test_shadow_reviews_are_made_exactly_where_some_regime_could_review(db, rows, how):
    asked = []

    def first(request):
        asked.append(1)
        return reviewer(request)

    def second(request):
        asked.append(2)
        return reviewer(request)

    regimes = {"never": rule("never"), "writes": rule("write == 1"), "late": rule("2 if step > 3 else 0")}
    run(db, 45, judge=[first, second], design=equal(regimes), shadow=how == "live", eligible="step != 1")
    assert (stepin.replay(db, [first, second]).loc[0, "calls"] == 0) == (how == "live")
    frame = rows()
    for arm, possible in ((1, frame["write"] == 1), (2, frame["step"] > 3)):
        needed = possible & frame["eligible"]
        assert frame[f"shadow_verdict_{arm}"].notna().tolist() == needed.tolist()
        assert asked.count(arm) == needed.sum() > (frame["assigned"] == arm).sum() > 0
    assert ope.evaluate(ope.read_log(db), {"writes": regimes["writes"]}).to_frame().loc[0, "shadow"]


def test_a_partial_replay_picks_episodes_whatever_their_regime(db, rows):
    with Trial(db, reviewer, design=equal(PAIR), seed=0) as trial:
        for number in range(160):
            with trial.episode(id=number) as episode:
                episode.finish(episode.decide(Call("act", {"bad": number % 5 == 0})).call is None)
    stepin.replay(db, reviewer, limit=40)
    assert rows().groupby("regime")["shadow_pick"].mean().tolist() == pytest.approx([0.5, 0.5], abs=0.2)
    row = ope.evaluate(ope.read_log(db), {"always": PAIR["always"]}).to_frame().iloc[0]
    assert row["shadow"]
    assert row["gain"] == pytest.approx(0.2, abs=3 * row["se"])


class Undeclared:
    def probabilities(self, features):
        return np.tile([0.0, 1.0], (len(features), 1))


@pytest.mark.parametrize(
    "settings",
    [
        {"design": equal(PAIR | {"capped": rule("Reviews < 2")})},
        {"design": equal(PAIR), "eligible": "reviews < 5"},
        {"design": equal(THREE), "changed_by_approval": ["write"]},
        {"design": equal(PAIR | {"own": Undeclared()})},
    ],
)
def test_verdicts_are_set_aside_if_an_approval_could_change_what_a_regime_does(db, quiet, settings):
    with warns("shadow_not_used"):
        run(db, 30, shadow=True, **settings)
    with warns("shadow_not_used"):
        table = ope.evaluate(ope.read_log(db), {"always": PAIR["always"]}).to_frame()
    assert not table.loc[0, "shadow"]


def test_a_feature_that_a_rule_spells_otherwise_does_not_cost_the_verdicts(db, quiet):
    run(db, 30, shadow=True, design=equal(PAIR | {"writes": rule("Write == 1")}))
    assert ope.read_log(db).regimes.reads == ("write",)


class AfterTwoWrites:
    features, remembers = ("write",), True

    def probabilities(self, features):
        review = 0.7 * (features.groupby("episode")["write"].cumsum().to_numpy() >= 2)
        return np.column_stack([1 - review, review])


def test_the_stored_probabilities_are_those_that_the_policies_give_on_the_log(db, quiet):
    rng = np.random.default_rng(0)

    def features(call):
        return {"risk": rng.integers(1, 8) / 10, "tool": rng.choice(["cut", "fit", "weld"])}

    regimes = {name: policies.load(STORED / f"{name}.json") for name in ("recurrent", "lightgbm", "tree")}
    regimes["memory"] = AfterTwoWrites()
    run(db, 24, design=equal(regimes), features=features, eligible="step != 1")
    stored, applied = (ope.read_log(db, regimes=each).regimes for each in (None, regimes))
    assert stored.table[:, :, 1].max(axis=0).tolist() == [1, 1, 1, 0.7]
    assert stored.table[stored.pattern] == pytest.approx(applied.table[applied.pattern])


def test_each_change_of_design_opens_a_phase_that_can_be_read_alone(db, quiet):
    changes = [
        {"propensity": 0.5, "features": lambda call: {"regime": call.arguments["bad"]}},
        {"design": equal(PAIR)},
        {"design": equal(PAIR | {"always": rule("step > 0")})},
        {"design": equal(THREE), "judge": [reviewer, reviewer]},
        {"design": policies.Design(PAIR, {"never": 0.25, "always": 0.75})},
    ]
    phases = [run(db, 11, **change) for change in changes]
    assert len(set(phases)) == 5
    assert run(db, 1, design=equal(PAIR), seed=5) == phases[1]
    per_call, pair, *_ = logs = [ope.read_log(db, phase=phase) for phase in phases]
    assert [log.regimes and len(log.regimes.names) for log in logs] == [None, 2, 2, 3, 2]
    assert len(set(per_call.block_of_episode)) == 11
    assert "regime_feature" in per_call.features
    assert np.bincount(pair.block_of_episode).tolist() == [2] * 6  # its last block waited for it
    assert ope.check(ope.read_log(db)).to_frame().loc[0, "episodes"] == 56


@pytest.mark.parametrize(
    ("before", "after", "reason"),
    [
        ({"design": equal(PAIR)}, {"design": equal(PAIR), "config": "v2"}, "every call"),
        ({"design": equal(PAIR)}, {"design": equal(THREE)}, "other design"),
        ({"design": equal(PAIR)}, {"propensity": 1}, "other design"),
        ({"propensity": 1}, {"design": equal(PAIR)}, "other design"),
    ],
)
def test_an_episode_reopened_under_another_design_is_no_longer_randomized(db, rows, before, after, reason):
    with Trial(db, reviewer, **before) as first, Trial(db, reviewer, **after) as second:
        arms = [first.episode(id=id).decide(LOOK).arm for id in "ab"]
        with warns("other_phase"):
            later = [second.episode(id=id).decide(LOOK, {"write": 1}) for id in "ab"]
    assert [each.reason for each in later] == [reason] * 2
    assert [each.arm for each in later] == (arms if reason == "every call" else [0, 0])
    assert len(rows()) == 4


def test_a_plans_regimes_are_followed_up_to_its_limit(db, rows):
    Path("plan.toml").write_text(PLAN)
    run(db, 9, plan="plan.toml")
    assert episodes(rows())["regime"].value_counts().to_dict() == {"none": 3, "all": 3}
    assert rows()["assigned"].tolist() == (rows()["eligible"] & (rows()["regime"] == "all")).tolist()
    assert ope.read_log(db).config["plan"] == policies.read_plan("plan.toml").digest


def test_a_stop_condition_counts_the_episodes_of_every_design_under_its_plan(db, quiet):
    Path("plan.toml").write_text('candidates.always = "always"\nstop.outcome.above = 0.1')
    for regimes, count in ((PAIR, 6), (THREE, 100)):
        with Trial(db, reviewer, plan="plan.toml", design=equal(regimes)) as trial:
            for number in range(count):
                trial.episode().finish(number % 5 > 0)
    assert "above 0.1" in ope.read_log(db).status["stopped"]


def test_a_running_episode_keeps_its_regime_and_later_ones_wait_for_it(db, quiet):
    run(db, 20, design=equal(PAIR))
    with Trial(db, reviewer, design=equal(PAIR)) as trial:
        trial.episode().decide(LOOK)
        play(trial, 5)
        log = ope.read_log(db)
    assert np.bincount(log.regimes.of_episode).tolist() == [13, 13]
    assert np.bincount(log.settled().regimes.of_episode).tolist() == [10, 10]


def test_a_released_file_changes_its_version_only_when_an_episode_gets_a_regime(db, quiet):
    shutil.copy(STORED / "live.db", db)
    before = ope.read_log(db).to_frame()
    run(db, 2)
    run(db, 2, design=equal(PAIR), dry_run=True)
    with Trial(db, reviewer) as per_call, Trial(db, reviewer, design=equal(PAIR)) as trial:
        assert version(db) == 1
        play(trial, 4)
        play(per_call, 2)  # a connection that was open before the upgrade
    assert version(db) == 2
    after = ope.read_log(db, phase=before["phase"][0]).to_frame()
    assert after[before.columns].astype(str).equals(before.astype(str))
    assert ope.read_log(db, phase=trial.phase).regimes.shares.tolist() == [0.5, 0.5]


def test_regimes_may_have_any_name_and_keep_no_secret(db, rows):
    names = ["token", "None", "NA", "null", "1.0", "a, b"]
    regimes = dict.fromkeys(names, rule("always")) | {"uses hunter22": rule("tool == 'hunter22'")}
    run(db, 7, design=equal(regimes), redact=["hunter22"])
    assert set(rows()["regime"]) == {*names, "uses [redacted]"}
    assert not any(b"hunter22" in file.read_bytes() for file in db.parent.glob("trial.db*"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"design": policies.design(PAIR), "propensity": 0.5}, "Both propensity and design"),
        ({"design": policies.design(PAIR), "router": rule("always")}, "Both router and design"),
        ({"design": PAIR}, "policies.design"),
        ({"plan": "plan.toml", "propensity": 0.5}, "Both propensity and the plan's [regimes]"),
        ({"plan": "plan.toml", "design": policies.design(PAIR)}, "Both design and the plan's [regimes]"),
        ({"design": equal(PAIR | {"text": "write == 1"})}, "'text' is not a policy"),
        ({"design": equal(PAIR | {"second": rule("2 if step > 1 else 0")})}, "arm 2, which has no reviewer"),
        ({"design": equal(PAIR), "redact": list(PAIR)}, "the same name"),
    ],
)
def test_a_bad_design_is_refused_before_the_file_is_made(db, settings, message):
    Path("plan.toml").write_text(PLAN)
    with pytest.raises(ope.InputError, match=re.escape(message)):
        Trial(db, reviewer, **settings)
    assert not db.exists()


@pytest.mark.parametrize(("features", "message"), [({}, "regime 'writes'"), ({"write": 1, "regime": 1}, "Rename it")])
def test_a_call_that_one_regime_cannot_decide_fails_under_every_regime(db, rows, features, message):
    with Trial(db, reviewer, design=equal(THREE)) as trial:
        for _ in THREE:
            with pytest.raises(ope.InputError, match=message):
                trial.episode().decide(LOOK, features)
    assert not rows()["eligible"].any()
