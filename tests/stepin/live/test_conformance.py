"""What must hold in every adapter: the call that runs is the one that was checked and logged, once for each run."""

import asyncio
import json
import sqlite3
from contextlib import closing

import pytest

from stepin import Trial, Verdict
from tests.stepin.live.agents_under_test import AGENTS, FRAMEWORK_WARNINGS, IMAGE, Run

pytestmark = [pytest.mark.parametrize("agent", AGENTS), *FRAMEWORK_WARNINGS]


def pay(amount):
    return "pay", {"amount": amount}


def approve(request):
    return "approve"


def limit(call):
    return call.arguments.get("amount", 0) > 500 and "Over the limit."


@pytest.fixture
def play(agent, db):
    """Run the agent under a trial that reviews every call, and return the (tool, amount, result, error) logged."""

    def play(run, reviewer=approve, propensity=1, **settings):
        with Trial(db, reviewer, propensity, **settings) as trial:
            asyncio.run(agent(trial, run))
        with closing(sqlite3.connect(db)) as connection:
            rows = connection.execute("SELECT calls, result, error FROM decisions ORDER BY episode, step").fetchall()
        calls = [json.loads(text)[0] for text, _, _ in rows]
        return [
            (call["tool"], call["arguments"].get("amount"), *row[1:]) for call, row in zip(calls, rows, strict=True)
        ]

    return play


def test_an_edited_call_is_the_one_that_is_reviewed_and_logged(play):
    seen = []
    logged = play(run := Run([[pay(10)]], edit=400), lambda request: seen.append(request.call.arguments) or "approve")
    assert (run.paid, seen, [each[:2] for each in logged]) == ([400], [{"amount": 400}], [("pay", 400)])


def test_an_edited_call_meets_the_barrier(play):
    play(run := Run([[pay(10)]], edit=900), barrier=limit)
    assert run.paid == []
    assert "Over the limit." in run.told[0]


@pytest.mark.parametrize("shape", ["in new conversations", "in one conversation", "in one reply"])
def test_equal_calls_with_equal_ids_are_each_reviewed_once_for_each_run(play, agent, shape):
    def three_payments():
        turns = {"in new conversations": [[pay(50)]], "in one conversation": [[pay(50)]] * 3}.get(
            shape, [[pay(50)] * 3]
        )
        return Run(turns, same_ids=True, conversations=3 // sum(map(len, turns)))

    asyncio.run(agent(None, bare := three_payments()))  # A framework may itself drop a call whose id it has seen.
    verdicts = iter(["approve", "block", "block"])
    logged = play(run := three_payments(), lambda request: next(verdicts))
    assert len(bare.paid) == 3 or (agent.__name__ == "openai_agents" and shape != "in new conversations")
    assert (run.paid, len(logged)) == ([50], len(bare.paid))
    assert [result and "Paid 50." in result for _, _, result, _ in logged].count(True) == 1


def test_parallel_calls_each_get_their_own_verdict_and_result(play):
    together = asyncio.Barrier(3)

    async def reviewer(request):
        await together.wait()
        amount = request.call.arguments["amount"]
        return {1: "approve", 2: Verdict("ask", "Why?"), 3: Verdict("replace", arguments={"amount": 30})}[amount]

    logged = sorted(play(run := Run([[pay(1), pay(2), pay(3)]]), reviewer, timeout=60))
    assert sorted(run.paid) == [1, 30]
    assert [expected in told for expected, told in zip(["Paid 1.", "Why?", "Paid 30."], run.told, strict=True)] == [
        1
    ] * 3
    assert ("Paid 1." in logged[0][2], logged[1][2], "Paid 30." in logged[2][2]) == (True, None, True)


def test_a_sub_agents_calls_meet_the_barrier_and_are_logged_with_their_results(play):
    run = Run([[("clerk", {"input": "Settle both."})]], clerk=[[pay(900)], [pay(20)]])
    logged = play(run, barrier=limit)
    assert run.paid == [20]
    assert [(tool, amount, error) for tool, amount, _, error in logged] == [
        ("clerk", None, 0),
        ("pay", 900, None),
        ("pay", 20, 0),
    ]


def test_a_failure_is_logged_as_one_and_the_models_retry_is_a_new_decision(play):
    counts = []
    logged = play(Run([[pay(5)], [pay(5)]], failures=1), lambda r: counts.append(r.features["errors"]) or "approve")
    assert ([error for *_, error in logged], counts) == ([1, 0], [0, 1])


def test_a_call_that_is_cancelled_in_review_never_runs(agent, db, rows):
    async def cancel_in_review():
        in_review = asyncio.Event()

        async def reviewer(request):
            in_review.set()
            await asyncio.sleep(600)

        with Trial(db, reviewer, 1) as trial:
            task = asyncio.create_task(agent(trial, run))
            await asyncio.wait([task, asyncio.create_task(in_review.wait())], return_when=asyncio.FIRST_COMPLETED)
            if task.done():
                task.result()
            task.cancel()
            await asyncio.wait([task])

    run = Run([[pay(5)]])
    asyncio.run(cancel_in_review())
    assert (run.paid, rows()[["assigned", "post_review"]].to_numpy().tolist()) == ([], [[1, "cancelled"]])


@pytest.mark.parametrize("propensity", [0, 1])
def test_images_reach_the_model_as_with_no_trial_and_stay_out_of_the_file(play, agent, db, propensity):
    turns = [[("look", {})]] * 6 + [[pay(5)]]
    asyncio.run(agent(None, bare := Run(turns)))
    logged = play(run := Run(turns), propensity=propensity)
    assert (run.told, run.paid) == (bare.told, [5])
    assert [error for *_, error in logged] == [0] * 7
    assert IMAGE[1000:1100].encode() not in db.read_bytes()
