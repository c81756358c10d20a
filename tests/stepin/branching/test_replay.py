"""How `branch` runs an agent: replays, divergence, crashes, concurrency and resuming."""

import asyncio
import contextlib
import itertools
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ope
import policies
import stepin
from ope.errors import InputError
from tests.stepin.branching.agents import ALWAYS, POLICIES, Clerk, by_policy

pytestmark = pytest.mark.usefixtures("quiet")
TOO_MUCH = stepin.Call("refund", {"amount": 500})


def looks_first(argument, result):
    """Return an agent that looks something up before it forks. Task 3 gets its argument and result from these."""

    def play(episode):
        odd = episode.task == 3
        episode.decide(stepin.Call("look", {"amount": argument() if odd else 1})).record(result() if odd else "ok")
        episode.finish(episode.decide(TOO_MUCH).call is None)

    return play


@pytest.mark.parametrize("differs", ["call", "result"])
def test_a_replay_that_differs_stops_its_root_and_is_counted(differs):
    changing, fixed = itertools.count(1).__next__, lambda: 1
    play = looks_first(changing, fixed) if differs == "call" else looks_first(fixed, changing)
    with pytest.warns(ope.LogWarning) as caught:
        result = Clerk().branch({"always": ALWAYS}, play=play)
    assert "diverged_roots" in [each.message.code for each in caught]
    (error,) = result.errors.to_dict("records")
    assert (error["root"], error["kind"]) == (3, "diverged")
    assert error["message"].startswith("At step 0")
    assert "likely cause" in error["message"]
    row = result.to_frame().iloc[0]
    assert (row["diverged_roots"], row["missing_outcomes"], row["gain"]) == (1, 2, 1)
    assert row["missing_low"] == pytest.approx(58 / 60)
    assert ope.check(ope.read_log("branches.db")).to_frame()["diverged_roots"].tolist() == [1]


def test_a_replay_is_checked_in_a_task_of_the_agents_own_too():
    runs = itertools.count()

    async def work(episode):
        if episode.task == 3 and next(runs):
            await episode.adecide(stepin.Call("extra", {"amount": 1}))
        episode.finish((await episode.adecide(TOO_MUCH)).call is None)

    (message,) = Clerk().branch({"always": ALWAYS}, play=lambda episode: asyncio.run(work(episode))).errors["message"]
    assert "At step 0" in message
    assert "extra" in message


def test_results_need_not_be_checked():
    play = looks_first(lambda: 1, itertools.count().__next__)
    assert Clerk().branch({"always": ALWAYS}, play=play, check_results=False).errors.empty


def test_an_agent_that_swallows_errors_cannot_hide_a_divergence():
    inner = looks_first(itertools.count(1).__next__, lambda: 1)

    def play(episode):
        try:
            inner(episode)
        except Exception:
            return

    assert Clerk().branch({"always": ALWAYS}, play=play).errors["kind"].tolist() == ["diverged"]


def test_a_run_in_which_every_root_fails_stops_early():
    runs = itertools.count()

    def play(episode):
        episode.decide(stepin.Call("look", {"amount": 0, "id": next(runs)}))
        episode.finish(episode.decide(TOO_MUCH).call is None)

    with pytest.raises(ope.LogError, match=r"first 20 roots all failed.*At step 0"):
        Clerk().branch({"always": ALWAYS}, play=play, roots=1000)


@pytest.mark.parametrize("value", [object(), {1, 2}, float("nan"), {1: "a"}])
def test_a_value_that_is_not_json_is_refused_at_once(value):
    runs = []

    def play(episode):
        runs.append(episode.task)
        episode.remember(lambda: value)

    with pytest.raises(InputError, match="JSON"):
        Clerk().branch(play=play)
    assert runs == [0]


def test_changing_a_remembered_value_does_not_change_its_replay():
    def play(episode):
        (messages := episode.remember(lambda: ["hello"])).append("more")
        episode.decide(TOO_MUCH)
        episode.finish(len(messages))

    assert by_policy(Clerk().branch({"always": ALWAYS}, play=play))["value"].tolist() == [2]


def test_a_crash_is_a_missing_outcome_until_the_file_is_resumed():
    clerk, is_down = Clerk(), True

    def play(episode):
        episode.remember(clerk.model)
        if episode.task == 5 and is_down:
            raise ConnectionError("The model is down.")
        episode.finish(episode.decide(TOO_MUCH).call is None)

    first = clerk.branch({"always": ALWAYS}, play=play)
    assert first.errors[["root", "kind"]].to_numpy().tolist() == [[5, "crashed"]]
    assert first.to_frame()["missing_outcomes"].tolist() == [2]
    is_down = False
    assert clerk.branch({"always": ALWAYS}, play=play).to_frame()["missing_outcomes"].tolist() == [0]
    assert clerk.paid_for == {"model": 60, "reviewer": 60}


def test_a_declared_crash_outcome_counts_for_the_path_that_crashed():
    def play(episode):
        episode.finish(1 / bool(episode.decide(TOO_MUCH).call))

    assert by_policy(Clerk().branch({"always": ALWAYS}, play=play, crash_outcome=0))["gain"].tolist() == [-1]


def test_async_roots_run_side_by_side_and_so_may_their_calls():
    together, order = asyncio.Barrier(4), itertools.cycle([(0, 1, 2), (2, 1, 0), (1, 0, 2)])

    async def model():
        await asyncio.wait_for(together.wait(), 30)
        return [5, 500, 6]

    async def reviewer(request):
        return "block" if request.call.arguments["amount"] > 100 else "approve"

    async def play(episode):
        amounts = await episode.remember(model)
        calls = [episode.adecide(stepin.Call("refund", {"amount": amounts[k]})) for k in next(order)]
        await episode.afinish(sum(bool(each.call) for each in await asyncio.gather(*calls)))

    result = Clerk().branch({"always": ALWAYS}, play=play, reviewer=reviewer, jobs=4, roots=40)
    assert result.errors.empty
    assert result.to_frame()[["value", "gain"]].to_numpy().tolist() == [[2, -1]]


def test_sub_agents_that_race_get_their_own_replies():
    order = itertools.cycle(["ab", "ba"])

    async def work(episode, name):
        for turn in range(2):
            reply = episode.remember(lambda: name, key=name)
            await episode.adecide(stepin.Call(name, {"amount": 500 if (reply, turn) == ("a", 0) else 5}))
        return reply == name

    async def play(episode):
        episode.finish(all(await asyncio.gather(*(work(episode, name) for name in next(order)))))

    result = Clerk().branch({"always": ALWAYS}, play=play)
    assert result.errors.empty
    assert result.to_frame()[["value", "gain", "reviews"]].to_numpy().tolist() == [[1, 0, 4]]


def test_a_key_repeats_a_decision_only_for_the_same_call():
    def play(episode):
        steps = [episode.decide(TOO_MUCH, key="k").step for _ in range(2)]
        episode.finish(steps == [0, 0])

    assert by_policy(Clerk().branch({"always": ALWAYS}, play=play))["value"].tolist() == [1]
    with pytest.raises(InputError, match="belongs to another call"):
        Clerk().branch(
            out="b.db", play=lambda episode: [episode.decide(stepin.Call(n, {}), {"amount": 1}, key=1) for n in "ab"]
        )


def test_the_agent_gets_a_verdict_as_the_reviewer_gave_it():
    def play(episode):
        call = episode.decide(stepin.Call("add_user", {"password": "1234"})).call
        episode.finish(call is not None and call.arguments["password"] == "a better one")

    verdict = stepin.Verdict("replace", arguments={"password": "a better one"})
    assert by_policy(Clerk().branch({"always": ALWAYS}, play=play, reviewer=lambda _: verdict))["gain"].tolist() == [1]


@pytest.mark.parametrize("key", [None, "search"])
@pytest.mark.parametrize("by_timeout", [False, True])
def test_a_failure_that_the_agent_caught_is_replayed(key, by_timeout):
    tries = itertools.count()

    async def search():
        if next(tries) % 2:
            return True
        await asyncio.sleep(30 * by_timeout)
        raise TimeoutError

    async def play(episode):
        try:
            async with asyncio.timeout(0.01):
                found = await episode.remember(search, key=key)
        except TimeoutError:
            found = False
        await episode.adecide(TOO_MUCH)
        episode.finish(found)

    result = Clerk().branch({"always": ALWAYS}, play=play, roots=20)
    assert (result.errors.empty, next(tries)) == (True, 20)
    assert result.to_frame()[["value", "rescue", "harm"]].to_numpy().tolist() == [[0.5, 0, 0]]


def test_a_caught_failure_is_replayed_after_resuming_too():
    is_down, tries = True, itertools.count()

    def play(episode):
        with contextlib.suppress(KeyError):
            episode.remember(lambda: {}[next(tries)])
        if not episode.decide(TOO_MUCH).call and is_down:
            raise ConnectionError
        episode.finish(1)

    Clerk().branch({"always": ALWAYS}, play=play, roots=5)
    is_down = False
    assert Clerk().branch({"always": ALWAYS}, play=play, roots=5).errors.empty
    assert next(tries) == 5


def test_a_value_within_another_is_a_part_of_it():
    def play(episode):
        episode.remember(lambda: episode.remember(lambda: 0, costs={"money": 2}), costs={"money": 1})
        episode.decide(TOO_MUCH)
        episode.finish(episode.remember(lambda: 1))

    rows = by_policy(Clerk().branch({"always": ALWAYS}, play=play))
    assert rows[["value", "gain", "cost_agent_money"]].to_numpy().tolist() == [[1, 0, 3]]


class Over:
    features = ("amount",)

    def __init__(self, limit):
        self.limit = limit

    def probabilities(self, frame):
        return np.eye(2)[(frame["amount"] > self.limit).astype(int)]


def test_an_error_in_a_policy_is_not_the_agents_crash():
    with pytest.raises((TypeError, InputError)):
        Clerk().branch({"broken": Over("text"), "always": ALWAYS}, crash_outcome=0)


def test_a_python_policy_that_has_changed_is_refused():
    for _ in range(2):
        Clerk().branch({"over": Over(100)})
    with pytest.raises(ope.LogError, match="other settings"):
        Clerk().branch({"over": Over(900)})


def test_tasks_are_told_apart_and_each_run_has_its_own_copy():
    def play(episode):
        episode.decide(TOO_MUCH)
        episode.task["todo"].pop()
        episode.finish(len(episode.task["todo"]))

    frame = pd.DataFrame({"id": range(30), "todo": [[1, 2]] * 30})
    assert by_policy(Clerk().branch({"always": ALWAYS}, play=play, tasks=frame))["gain"].tolist() == [0]
    assert Clerk().branch(tasks=list(map(Over, range(6))), repeats=3, out="b.db").to_frame()["clusters"][0] == 6
    with pytest.raises(InputError, match="told apart"):
        Clerk().branch(tasks=[object(), object()], out="c.db")


def test_an_outage_in_a_tool_or_in_a_replay_is_tried_again():
    is_down, started = True, set()

    def play(episode):
        if is_down and episode.task == 1 and episode.task in started:
            raise ConnectionError("The sandbox did not start.")
        started.add(episode.task)
        if (decision := episode.decide(TOO_MUCH)).call:
            decision.record("ok", error=(fails := is_down and episode.task == 2))
            assert not fails
        episode.finish(1)

    assert Clerk().branch({"always": ALWAYS}, play=play).errors["kind"].tolist() == ["crashed"] * 2
    started.clear()
    declared = Clerk().branch({"always": ALWAYS}, play=play, crash_outcome=0, out="b.db")
    assert declared.to_frame()["missing_outcomes"].tolist() == [1]
    is_down = False
    assert Clerk().branch({"always": ALWAYS}, play=play).errors.empty


def test_decisions_may_come_from_several_event_loops():
    async def reviewer(request):
        await asyncio.sleep(0.002)
        return "block" if request.call.tool == "b" else "approve"

    def play(episode):
        with ThreadPoolExecutor(3) as threads:
            decisions = threads.map(lambda name: asyncio.run(episode.adecide(stepin.Call(name, {}))), "abc")
        episode.finish(sum(bool(each.call) for each in decisions))

    result = Clerk().branch({"always": ALWAYS}, play=play, reviewer=reviewer, roots=20)
    assert (result.errors.empty, result.to_frame()["gain"].tolist()) == (True, [-1])


def test_sync_roots_run_side_by_side_even_inside_a_running_loop():
    together = threading.Barrier(3, timeout=30)

    def play(episode):
        episode.remember(together.wait)
        episode.finish(episode.decide(TOO_MUCH).call is None)

    async def in_a_notebook():
        return Clerk().branch({"always": ALWAYS}, play=play, jobs=3, roots=30)

    assert by_policy(asyncio.run(in_a_notebook()))["gain"].tolist() == [1]


KILLED = """
import os, signal, sys
from tests.stepin.branching.agents import Clerk

class Doomed(Clerk):
    def model(self):
        if self.paid_for["model"] == 100:
            print(self.paid_for["reviewer"], flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
        return super().model()

Doomed().branch(out=sys.argv[1])
"""


def test_a_killed_run_resumes_and_pays_for_nothing_twice(tmp_path):
    line = [sys.executable, "-c", KILLED, tmp_path / "branches.db"]
    killed = subprocess.run(line, cwd=Path(__file__).parents[3], capture_output=True, text=True, check=False)
    whole, rest = Clerk(), Clerk()
    expected = whole.branch(out="whole.db").to_frame()
    for _ in range(100):
        rest.model()
    resumed = rest.branch().to_frame()
    assert rest.paid_for["model"] == whole.paid_for["model"]
    assert rest.paid_for["reviewer"] + int(killed.stdout) == whole.paid_for["reviewer"]
    assert resumed[["gain", "se", "steps"]].equals(expected[["gain", "se", "steps"]])


def test_a_finished_file_takes_more_tasks_but_no_other_change():
    clerk = Clerk()
    clerk.branch(roots=30)
    before = clerk.paid_for.copy()
    clerk.branch(roots=30, play=lambda _: pytest.fail("A finished root was run again."))
    assert clerk.paid_for == before
    assert clerk.branch(roots=40).to_frame()["roots"].iloc[0] == 40
    with pytest.raises(ope.LogError, match="other settings"):
        clerk.branch({"always": ALWAYS}, roots=40)
    with pytest.raises(ope.LogError, match="same tasks in the same order"):
        clerk.branch(tasks=range(1, 41))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tasks": "tasks.jsonl"}, "one item for each root"),
        ({"tasks": []}, "empty"),
        ({"max_paths": 1}, "2 or more"),
        ({"max_spend": {"money": 0}}, "above 0"),
        ({"reviewer": None}, "Give a reviewer"),
        ({"candidates": {"placebo": ALWAYS}}, "Rename it"),
        ({"jobs": 0}, "jobs"),
        ({"max_spend": 20}, "above 0"),
        ({"max_paths": 2, "placebo": True}, "3 or more"),
        ({"seed": "x"}, "whole number"),
    ],
)
def test_bad_arguments_are_refused_before_a_file_is_made(options, message):
    with pytest.raises(InputError, match=message):
        Clerk().branch(**options)
    assert not list(Path().iterdir())


def test_a_live_trials_file_is_not_written_over():
    stepin.Trial("branches.db", Clerk().reviewer).close()
    with pytest.raises(ope.LogError, match="branch file"):
        Clerk().branch()


def test_the_same_agent_runs_in_a_live_trial():
    clerk = Clerk()
    with stepin.Trial("trial.db", clerk.reviewer, design=policies.design(POLICIES)) as trial:
        for number in range(8):
            with trial.episode(task=f"t{number}") as episode:
                clerk.play(episode)
    assert len(ope.read_log("trial.db").rows) == clerk.paid_for["model"] == 24
