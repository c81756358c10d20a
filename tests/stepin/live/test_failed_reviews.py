"""A review that fails is loud at once, keeps its costs, and reaches every result."""

import asyncio
import itertools

import pytest

import ope
import policies
from policies.planning.plan import plan_from
from stepin import Call, Trial, Verdict
from stepin.live.meter import METER
from tests.helpers import warns

PAY, ALWAYS = Call("pay", {"amount": 500}), policies.rule("always")


def decide(db, reviewer, use_async, **settings):
    with Trial(db, reviewer, 1, fallback="block", **settings) as trial, trial.episode() as episode:
        return asyncio.run(episode.adecide(PAY)) if use_async else episode.decide(PAY)


@pytest.mark.parametrize("use_async", [False, True])
@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("error", [StopIteration, asyncio.CancelledError, ConnectionError])
def test_a_reviewer_that_raises_gets_the_fallback_and_keeps_what_it_spent(db, rows, use_async, is_async, error):
    def reviewer(request):
        METER.get().charge({"tokens": 5})
        METER.get().charge({"tokens": 7})
        raise error

    async def async_reviewer(request):
        reviewer(request)

    assert decide(db, async_reviewer if is_async else reviewer, use_async).call is None
    assert rows().loc[0, ["post_review", "cost_tokens"]].tolist() == ["error", 12]


def test_a_verdict_that_is_not_allowed_keeps_its_costs(db, rows):
    decide(db, lambda request: Verdict("ask", "Why?", costs={"tokens": 9}), False, verdicts=["block"])
    assert rows().loc[0, ["post_review", "cost_tokens"]].tolist() == ["error", 9]


@pytest.mark.parametrize("use_async", [False, True])
def test_a_review_that_is_given_up_is_told_so(db, use_async):
    meters = []

    async def reviewer(request):
        meters.append(METER.get())
        await asyncio.sleep(60)

    decide(db, reviewer, use_async, timeout=0.3)
    assert (meters[0].abandoned, meters[0].seconds_left) == (True, 0)


def test_each_run_of_three_failures_warns_once_with_its_cause(db):
    answers = iter([0, 0, 1, 0, 0, 0, 0, 0, 1, 0, 0, 0])
    with Trial(db, lambda request: 1 / next(answers) and "approve", 1) as trial, trial.episode() as episode:
        for _ in range(5):
            episode.decide(PAY)
        with warns("many_failed_reviews") as caught:
            episode.decide(PAY)
        for _ in range(5):
            episode.decide(PAY)
        with warns("many_failed_reviews"):
            episode.decide(PAY)
    assert "ZeroDivisionError" in str(caught[0])


@pytest.mark.parametrize(
    ("every", "code", "trusted"), [(50, "failed_reviews", True), (4, "many_failed_reviews", False)]
)
def test_failed_reviews_reach_every_result(db, quiet, tmp_path, every, code, trusted):
    turn = itertools.count()
    with Trial(db, lambda request: 1 / (next(turn) % every) and "block", seed=0) as trial:
        for number in range(400):
            with trial.episode() as episode:
                episode.finish((episode.decide(PAY).call is None) == (number % 5 > 0))
    log = ope.read_log(db)
    ope.write_log(log, tmp_path / "copy.parquet")
    results = [
        ope.evaluate(log, {"always": ALWAYS}),
        ope.evaluate(ope.read_log(tmp_path / "copy.parquet"), {"always": ALWAYS}),
        ope.effects(log),
        policies.confirm(ALWAYS, log),
    ]
    for row in [
        *(each.to_frame().iloc[0] for each in results),
        policies.select(log, plan_from({"candidates": {"a": "always"}})).to_frame().iloc[-1],
    ]:
        assert (code in row["diagnostics"], row["trusted"]) == (True, trusted)
    assert code in [each.code for each in log.warnings]


def test_a_retry_after_a_cancelled_review_is_reviewed_and_pays_for_both(db, rows):
    async def reviewer(request):
        METER.get().charge({"tokens": 5})
        if not asked:
            asked.append(first.cancel())
            await asyncio.sleep(60)
        return "block"

    async def run():
        nonlocal first
        async with Trial(db, reviewer, 1) as trial, trial.episode() as episode:
            await asyncio.wait([first := asyncio.create_task(episode.adecide(PAY, key=1))])
            return await episode.adecide(PAY, key=1)

    asked, first = [], None
    assert asyncio.run(run()).call is None
    assert rows()[["post_review", "cost_tokens"]].to_numpy().tolist() == [["reviewed", 10]]


def test_failed_shadow_reviews_and_triggers_are_reported(db, quiet):
    def trigger(request):
        return (False, "trigger failed") if request.features["step"] else True

    with Trial(db, lambda request: 1 / 0, 1e-9, shadow=True, eligible=trigger) as trial, trial.episode() as episode:
        for _ in range(3):
            episode.decide(PAY)
    messages = [each.message for each in ope.read_log(db).faults]
    assert [text[:23] for text in messages] == ["1 shadow reviews failed", "the trigger failed on 2"]


@pytest.mark.parametrize("propensity", [1e-9, 1])
def test_a_tool_that_the_reviewer_calls_is_no_step_of_the_episode(db, rows, propensity):
    with Trial(db, lambda request: look() and "approve", propensity, shadow=True) as trial, trial.episode() as episode:
        look = trial.tool(lambda: "seen")
        episode.decide(PAY)
    assert (rows()["tool"].tolist(), ope.read_log(db).status["calls_outside"]) == (["pay"], 1)
