import asyncio
import io
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import ope
import policies
import sim
import stepin
from ope.log.live.snapshot import snapshot
from stepin import Call, Trial, Verdict
from tests.helpers import warns

LOOK, PAY = Call("look", {"id": 7}), Call("pay", {"amount": 500})
KEY = "sk-" + "a1B2" * 8


def approve(request):
    return Verdict("approve")


def decide_once(db, reviewer, call=PAY, use_async=False, **settings):
    with Trial(db, reviewer, **{"propensity": 1} | settings) as trial, trial.episode() as episode:
        decision = asyncio.run(episode.adecide(call)) if use_async else episode.decide(call)
        episode.finish(1)
    return decision


def test_the_drawn_arm_is_on_disk_before_the_reviewer_is_asked(db, rows):
    seen = []
    decide_once(db, lambda request: seen.append(rows().iloc[0]) or "approve")
    assert seen[0][["assigned", "propensity", "post_review", "tool"]].tolist() == [1, 1, "pending", "pay"]
    assert rows().loc[0, ["verdict", "executed", "outcome"]].tolist() == ["approve", 1, 1]


@pytest.mark.parametrize("use_async", [False, True])
@pytest.mark.parametrize(
    ("verdict", "call", "message"),
    [
        (Verdict("approve"), PAY, None),
        (Verdict("replace", arguments={"amount": 5}), Call("pay", {"amount": 5}), None),
        (Verdict("replace", arguments={"amount": 5000}), None, "Too much."),
        (Verdict("ask", "Why?"), None, "Why?"),
        (Verdict("block", "No."), None, "No."),
    ],
)
def test_each_verdict_is_carried_out_and_a_replacement_must_pass_the_barrier(
    db, rows, verdict, call, message, use_async
):
    async def reviewer(request):
        return verdict

    decision = decide_once(
        db, reviewer, use_async=use_async, barrier=lambda c: c.arguments["amount"] > 999 and "Too much."
    )
    assert (decision.call, decision.message, rows().loc[0, "verdict"]) == (call, message, verdict.kind)


def test_the_barrier_and_eligibility_come_before_randomization_and_give_their_reasons(db, rows):
    settings = {"barrier": lambda call: call.tool == "wipe", "eligible": "write == 1 and step < 3"}
    with Trial(db, approve, 1, **settings) as trial, trial.episode() as episode:
        calls = [(Call("wipe"), 1), (LOOK, 0), (PAY, 1), (PAY, 1)]
        decisions = [episode.decide(call, {"write": write}) for call, write in calls]
    assert [each.call for each in decisions] == [None, LOOK, PAY, PAY]
    assert rows()["post_reason"].tolist() == ["barrier", "not by the rule", "rule", "not by the rule"]
    assert rows()["assigned"].tolist() == [0, 0, 1, 0]


def test_a_rest_of_episode_block_is_not_randomized_again_and_built_in_features_count_earlier_calls(db, rows):
    def reviewer(request):
        return Verdict("block", "Never.", rest_of_episode=True) if request.call.tool == "pay" else "approve"

    with Trial(db, reviewer, 1) as trial:
        with trial.episode(id="a") as episode:
            episode.decide(LOOK).record("not found", error=True)
            messages = [episode.decide(call).message for call in (PAY, PAY, LOOK)]
        assert trial.episode(id="b").decide(PAY).eligible
    assert messages == ["Never.", "Never.", None]
    found = rows().head(4)[["eligible", "errors", "repeats", "reviews"]].astype(int).to_numpy().T.tolist()
    assert found == [[1, 1, 0, 1], [0, 1, 1, 1], [0, 0, 1, 1], [0, 1, 2, 2]]
    assert ope.read_log(db).changed_by_approval == ("reviews",)


@pytest.mark.parametrize("use_async", [False, True])
@pytest.mark.parametrize("fallback", ["approve", "block"])
@pytest.mark.parametrize("fault", ["timeout", "error", "nonsense"])
def test_a_failed_review_takes_the_fallback_and_stays_in_its_arm(db, rows, fault, fallback, use_async):
    release = threading.Event()
    reviewer = {"timeout": lambda _: release.wait(), "error": lambda _: 1 / 0, "nonsense": lambda _: None}[fault]
    timeout = 0.02 if fault == "timeout" else 60
    decision = decide_once(db, reviewer, use_async=use_async, timeout=timeout, fallback=fallback)
    release.set()
    status = fault.replace("nonsense", "error")
    assert decision.call == (PAY if fallback == "approve" else None)
    expected = [1, 0, status, "approve" if fallback == "approve" else status]
    assert rows().loc[0, ["assigned", "executed", "post_review", "verdict"]].tolist() == expected


def test_a_cancelled_review_stays_in_its_arm_and_a_crash_takes_the_declared_outcome(db, rows):
    async def run():
        async def reviewer(request):
            running.cancel()
            await asyncio.sleep(60)

        running = asyncio.current_task()
        with Trial(db, reviewer, 1, crash_outcome=0) as trial, trial.episode(id="a") as episode:
            await episode.adecide(PAY)

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(run())
    assert rows().loc[0, ["assigned", "verdict", "outcome"]].tolist() == [1, "cancelled", 0]


def test_every_attempt_is_kept_and_an_unfinished_one_has_a_missing_outcome(db, rows):
    with Trial(db, approve, crash_outcome=0) as trial:
        with pytest.raises(ZeroDivisionError), trial.episode("t", id="a"):
            _ = 1 / 0
        with trial.episode("t", id="a", attempt=2) as episode:
            episode.finish(1, safe=True)
        with trial.episode("t", id="b"):
            pass
        assert ope.check(ope.read_log(db)).to_frame().loc[0, ["episodes", "missing_outcomes"]].tolist() == [3, 1]
        trial.finish("b", 0.5)
    assert rows().set_index("episode")["outcome"].to_dict() == {"a": 0, "b": 0.5, "a#2": 1}


def test_a_restart_counts_no_episode_twice(db, rows):
    def run(names, outcome=1, key=None, call=PAY, attempt=None):
        with Trial(db, lambda request: Verdict("approve", costs={"tokens": 12}), 1) as trial:
            for name in names:
                with trial.episode(id=name, attempt=attempt) as episode:
                    episode.decide(call, key=key)
                    episode.finish(outcome)

    run("AB")
    run("ABC")
    assert rows()[["episode", "cost_tokens"]].to_numpy().tolist() == [["A", 12], ["B", 12], ["C", 12]]
    for change in ({"outcome": 0}, {"call": LOOK}, {"key": "new"}):
        with pytest.raises(ope.LogError, match=r"attempt[ =]2"):
            run("A", **change)
    run("A", outcome=0, attempt=2)
    assert len(rows()) == 4


def test_a_key_keeps_its_arm_and_verdict_across_trial_objects_and_cannot_name_another_call(db, rows):
    asked = []

    def reviewer(request):
        asked.append(request)
        return Verdict("replace", arguments={"amount": len(asked)})

    def run(seed):
        with Trial(db, reviewer, seed=seed) as trial, trial.episode(id="a") as episode:
            return [episode.decide(PAY, key=key) for key in range(40)]

    first = run(1)
    assert [(each.arm, each.call) for each in run(2)] == [(each.arm, each.call) for each in first]
    assert 10 < len(asked) == sum(each.arm for each in first) < 30
    with Trial(db, reviewer) as trial, pytest.raises(ope.InputError, match="belongs to another call"):
        trial.episode(id="a").decide(LOOK, key=0)
    assert len(rows()) == 40


def test_one_seed_gives_other_draws_in_another_file_episode_or_attempt(tmp_path):
    def draws(file, **episode):
        with Trial(tmp_path / file, approve, seed=1) as trial, trial.episode(**episode) as running:
            return tuple(running.decide(LOOK).arm for _ in range(30))

    runs = [draws("a.db"), draws("a.db"), draws("a.db", id=1), draws("b.db", id=1), draws("a.db", id=1, attempt=2)]
    assert len(set(runs)) == 5


def test_parallel_calls_each_get_a_step_and_a_batch_gets_one_draw(db, rows):
    def reviewer(request):
        return Verdict("replace", arguments=[{"n": k} for k in range(len(request.calls))])

    with Trial(db, reviewer, 1) as trial, trial.episode() as episode, ThreadPoolExecutor(8) as threads:
        steps = [each.step for each in threads.map(episode.decide, [LOOK] * 24)]
        assert episode.decide([PAY, LOOK]).calls == (Call("pay", {"n": 0}), Call("look", {"n": 1}))
    assert sorted(steps) == list(range(24))
    assert rows()["tool"].tolist() == ["look"] * 24 + ["look+pay"]


def test_several_arms_are_drawn_with_their_own_propensities_on_each_row(db, rows):
    def propensities(features):
        return [0.2, 0.2, 0.6] if features["step"] % 2 else [0.9, 0.1, 0.0]

    with Trial(db, [approve, lambda _: "block"], propensities, seed=0) as trial, trial.episode() as episode:
        assert all((each.call is None) == (each.arm == 2) for each in (episode.decide(LOOK) for _ in range(400)))
    for _, part in rows().groupby("propensity_0"):
        expected = part[["propensity_0", "propensity_1", "propensity_2"]].mean().to_numpy()
        assert np.bincount(part["assigned"], minlength=3) / len(part) == pytest.approx(expected, abs=0.09)


def test_a_saved_router_is_followed_within_its_floor(db, rows, quiet):
    router = policies.train(sim.simulate("retail", 1000), cost=0.03, depth=1, features=["write"], holdout=0)
    router.save("router.json")
    with Trial(db, approve, router="router.json", floor=0.1) as trial, trial.episode() as episode:
        propensities = [episode.decide(LOOK, {"write": write}).propensity for write in (0, 1)]
    assert propensities == pytest.approx([0.1, 0.9]) == rows()["propensity"].tolist()


def test_a_dry_run_counts_eligible_points_and_reviews_none(db, stepin):
    with Trial(db, dry_run=True, eligible=lambda request: request.call.tool == "pay") as trial, trial.episode() as run:
        assert [run.decide(call).call for call in (LOOK, PAY, PAY)] == [LOOK, PAY, PAY]
    (row,) = stepin("check", db, "--json").rows
    assert (row["eligible_per_episode"], row["assignment_rate"]) == (2, 0)


def test_a_change_of_configuration_opens_a_phase_and_a_new_seed_does_not(db):
    def phase(reviewer=approve, **settings):
        with Trial(db, reviewer, **settings) as trial:
            trial.episode().finish(1)
            return trial.phase

    assert phase(seed=1) == phase(seed=2)
    changes = [{}, {"config": {"prompt": "v2"}}, {"eligible": "step > 0"}, {"propensity": 0.3}, {"fallback": "block"}]
    assert len({*(phase(**change) for change in changes), phase(lambda _: "approve"), phase(lambda _: "block")}) == 7
    with pytest.raises(ope.LogError, match="7 phases"):
        ope.evaluate(ope.read_log(db), {"always": policies.rule("always")})


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="compiled code differs between versions of Python")
def test_phase_hashes_are_those_of_the_first_release(db):
    with (
        Trial(db, stepin.terminal_reviewer) as terminal,
        Trial(db, dry_run=True, eligible="step > 0", crash_outcome={"Safe": 0}) as dry_run,
    ):
        assert (terminal.phase, dry_run.phase) == ("p5d480faf55a", "p47877dbd701")


def test_an_episode_reopened_under_other_settings_stays_in_its_phase(db, rows):
    with Trial(db, approve) as first, Trial(db, approve, config="v2") as second:
        first.episode(id="a").decide(LOOK)
        with warns("other_phase"):
            second.episode(id="a").decide(PAY)
    assert rows()["phase"].tolist() == [first.phase] * 2


@pytest.mark.parametrize("declared", ["from the start", "afterwards", "never"])
def test_a_declared_direction_reaches_evaluate_with_no_flag(db, quiet, declared):
    settings = {"lower_is_better": ["incident"]}
    with Trial(db, lambda _: "block", seed=0, **(settings if declared == "from the start" else {})) as trial:
        for number in range(200):
            with trial.episode() as episode:
                ran = episode.decide(PAY).call is not None
                episode.finish(number % 3 > 0, incident=ran and number % 2)
    if declared == "afterwards":
        Trial(db, **settings).close()
    table = ope.evaluate(ope.read_log(db), {"always": policies.rule("always")}, outcomes="all").to_frame()
    table = table.set_index("outcome")
    assert table.loc["outcome_incident", "better"] == ("higher" if declared == "never" else "lower")
    assert table.loc["outcome_incident", "gain"] == pytest.approx(-0.5, abs=0.15)
    assert table.loc["outcome", "better"] == "higher"


@pytest.mark.parametrize("misspelled", ["incidnet", "outcome_incidnet"])
def test_a_direction_that_matches_no_outcome_warns_once_an_episode_has_finished(db, quiet, misspelled):
    def reviewer(request):
        return Verdict("approve", costs={"tokens": 9})

    spelled_rightly = ["outcome", "Wait Time", "outcome_refunds", "tokens", "proximal"]
    with Trial(db, reviewer, 1, lower_is_better=[misspelled, *spelled_rightly]) as trial, trial.episode() as episode:
        episode.decide(PAY, {"incidnet": 1}).record(proximal=1)  # A feature of that name is no outcome.
        assert "direction_conflict" not in [each.code for each in ope.read_log(db).warnings]
        episode.finish(1, incident=0, wait_time=2, refunds=1)
    with warns("direction_conflict") as caught:
        log = ope.read_log(db)
    (message,) = map(str, caught)
    assert repr(misspelled) in message
    assert "Did you mean 'incident'?" in message
    assert log.lower_is_better == ("cost_tokens", "outcome", "outcome_refunds", "outcome_wait_time", "proximal")


def test_a_stop_condition_keeps_its_side_when_lower_is_better(db, quiet):
    Path("plan.toml").write_text('candidates.always = "always"\nstop.outcome.above = 0.1\nstop.outcome.below = -1.0')
    with Trial(db, approve, plan="plan.toml", lower_is_better=["outcome"]) as trial:
        for number in range(100):
            trial.episode().finish(number % 5 > 0)
    assert "above 0.1" in ope.read_log(db).status["stopped"]


def test_a_stop_condition_on_a_column_that_no_episode_has_warns(db):
    Path("plan.toml").write_text('candidates.always = "always"\nstop.incident.above = 0.1')
    with Trial(db, approve, plan="plan.toml") as trial, warns("stop_not_tested"):
        for number in range(11):
            trial.episode().finish(number % 2)


def test_declaring_a_direction_opens_no_phase_and_later_runs_keep_the_declaration(db):
    def stored_after_a_run(**settings):
        with Trial(db, approve, **settings) as trial:
            trial.episode().finish(1, incident=0, delay=2)
        ((phase, config),) = snapshot(db).phases.items()
        return phase, config.get("lower_is_better", "absent")

    phase, declared = stored_after_a_run()
    assert declared == "absent"
    assert stored_after_a_run(lower_is_better="incident") == (phase, ["incident"])
    assert stored_after_a_run() == (phase, ["incident"])
    assert stored_after_a_run(lower_is_better=["delay"]) == (phase, ["delay", "incident"])


@pytest.mark.parametrize(
    ("terms", "stopped"),
    [
        ("limits.reviews = 25", "25 reviews"),
        ("limits.episodes = 12", "12 episodes"),
        ("stop.outcome.below = 0.9", "is below 0.9"),
    ],
)
def test_a_plans_limits_and_stop_conditions_bind_every_writer(db, quiet, terms, stopped):
    Path("plan.toml").write_text(f'candidates.always = "always"\n{terms}')

    def work(number):
        with Trial(db, approve, plan="plan.toml", seed=0) as trial, trial.episode(id=number) as episode:
            arms = sum(episode.decide(LOOK).arm for _ in range(3))
            episode.finish(number % 5 == 0)
            return arms

    with ThreadPoolExecutor(4 if "limits" in terms else 1) as threads:  # others would finish during the first look
        reviews = list(threads.map(work, range(100)))
    log = ope.read_log(db)
    assert stopped in log.status["stopped"]
    assert log.n_episodes + log.status["episodes_after_stop"] == 100
    assert (sum(reviews[-10:]), log.config["plan"]) == (0, policies.read_plan("plan.toml").digest)
    assert sum(reviews) == log.arm.sum()
    assert {"25 reviews": sum(reviews) == 25, "12 episodes": log.n_episodes == 12}.get(stopped, log.n_episodes <= 80)


def test_secrets_reach_neither_the_file_nor_the_reviewer_and_come_back_in_a_replacement(db, tmp_path):
    seen, token = [], object()
    call = Call("fetch", {"url": f"https://x.test/?k={KEY}", "password": "hunter2!", "own": "acme-77", "x": token})

    def reviewer(request):
        seen.append(request)
        return Verdict(
            "replace", f"saw {KEY}", arguments={**request.call.arguments, "url": request.call.arguments["url"] + "&n=1"}
        )

    with Trial(db, reviewer, 1, redact=[re.compile(r"acme-\d+")], config={"api_key": "topsecret"}) as trial:
        episode = trial.episode(task=KEY)
        for _ in range(2):
            decision = episode.decide(call, {"note": KEY}, key=1, context=[{"content": "my password: opensesame"}])
            assert decision.call.arguments == {**call.arguments, "url": f"https://x.test/?k={KEY}&n=1"}
        decision.record("wrong hunter2!")
        episode.decide(LOOK)
        stored = b"".join(Path(f"{db}{end}").read_bytes() for end in ("-wal", "")).decode("latin1") + repr(seen)
    assert "wrong [redacted" in stored
    assert not [secret for secret in (KEY, "hunter2", "acme-77", "opensesame", "topsecret") if secret in stored]


def test_a_person_at_the_terminal_is_asked_again_until_clear_and_their_time_is_a_cost(db, rows, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.StringIO('what\nr\n{bad\nr\n{"amount": 5}\n'))
    assert decide_once(db, stepin.terminal_reviewer, Call("pay", {"to": "\x1b[2J\x9b"})).call == Call(
        "pay", {"amount": 5}
    )
    assert 0 < rows().loc[0, "cost_attention"] <= rows().loc[0, "cost_seconds"]
    assert not {"\x1b", "\x9b"} & set(capsys.readouterr().err)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"propensity": 1.5}, "from 0 to 1"),
        ({"propensity": [0.5, 0.4]}, "add up to 1"),
        ({"propensity": float("nan")}, "from 0 to 1"),
        ({"fallback": "aprove"}, "Did you mean 'approve'"),
        ({"timeout": 0}, "seconds above 0"),
        ({"eligible": "import os"}, "rule"),
        ({"propensity": 0.5, "router": policies.rule("always")}, "only one of"),
        ({"crash_outcome": "bad"}, "finite number"),
        ({"max_reviews": -1}, "max_reviews is -1"),
        ({"barrier": "wipe"}, "barrier is 'wipe'"),
    ],
)
def test_bad_settings_are_refused_before_a_file_is_made(db, settings, message):
    with pytest.raises(ope.InputError, match=message):
        Trial(db, approve, **settings)
    assert not db.exists()


@pytest.mark.long
def test_an_agent_in_a_world_gets_the_effect_that_the_world_has(db, quiet):
    env, rng = sim.ToolsEnv("tabular:horizon=3,effect=0.9"), np.random.default_rng(0)

    def reviewer(request):
        return Verdict("replace", arguments={"part": "good"})

    with Trial(db, reviewer, seed=0, shadow=True) as trial:
        for seed in range(700):
            env.reset(seed=seed)
            with trial.episode() as episode:
                for tool in ("cut", "fit", "weld"):
                    call = episode.decide(Call(tool, {"part": "bad" if rng.random() < 0.4 else "good"})).call
                    env.step(env.action_for(call.tool, call.arguments))
                episode.finish(env.step(env.action_for("inspect"))[1])

    def success(bad):  # at most one defect in three stations
        defect = 1 - 0.8 * (1 - 0.9 * bad)
        return (1 - defect) ** 3 + 3 * defect * (1 - defect) ** 2

    log = ope.read_log(db)
    gain = ope.evaluate(log, {"always": policies.rule("always")}).to_frame().iloc[0]
    effect = ope.effects(log).to_frame().iloc[0]
    assert gain["shadow"]
    assert abs(gain["gain"] - (success(0) - success(0.4))) < 3 * gain["se"] < 0.15
    one_other_defect = 2 * (1 - 0.8 * 0.82) * 0.8 * 0.82
    assert abs(effect["effect"] - 0.8 * 0.9 * 0.4 * one_other_defect) < 3 * effect["se"] < 0.06


def test_one_decision_loads_no_heavy_library(db):
    code = (
        "import stepin, sys\n"
        "with stepin.Trial('trial.db', lambda request: 'approve', 1) as trial:\n"
        "    trial.episode().decide(stepin.Call('look'))\n"
        "print([name for name in ('numba', 'lightgbm', 'torch', 'sklearn', 'matplotlib') if name in sys.modules])"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"


def test_a_retry_that_succeeds_replaces_the_error_but_no_other_result(db, rows):
    with Trial(db, approve) as trial, trial.episode() as episode:
        for key, errors in enumerate([(True, False, True), (False, True)]):
            for error in errors:
                episode.decide(PAY, key=key).record("A result.", error=error)
    assert rows()["post_error"].tolist() == [0, 0]
