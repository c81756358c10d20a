"""Stop conditions, from running totals."""

import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ope
from ope.inference.running import RunningMean
from stepin import Call, Trial, Verdict
from tests.helpers import warns


def trial_with(db, terms, reviewer=lambda request: "approve", **settings):
    Path("plan.toml").write_text(f'candidates.always = "always"\n{terms}')
    return Trial(db, reviewer, plan="plan.toml", **settings)


def exposure(db):
    with closing(sqlite3.connect(db)) as connection:
        return connection.execute("SELECT episodes, stopped FROM exposure").fetchone()


@given(st.integers(2, 6), st.integers(1, 4), st.integers(0, 1000))
def test_running_totals_give_the_usual_estimate_whatever_was_added_and_taken_back(clusters, size, seed):
    values, cluster = np.random.default_rng(seed).normal(size=clusters * size), np.arange(clusters * size) % clusters
    mean, sizes, totals = RunningMean(), np.zeros(clusters + 1, int), np.zeros(clusters + 1)
    changes = [
        (9.0, clusters, 1),
        *((value, k, 1) for value, k in zip(values, cluster, strict=True)),
        (9.0, clusters, -1),
    ]
    for value, k, sign in changes:
        sizes[k], totals[k] = sizes[k] + sign, totals[k] + sign * value
        mean.add(value, sign, sizes[k], totals[k])
    found, expected = mean.estimate(), ope.Estimate.from_scores(values, cluster)
    assert (found.value, found.se, found.df) == pytest.approx((expected.value, expected.se, expected.df), abs=1e-6)
    if size == 1:
        found, expected = mean.estimate(3, 2.0), ope.Estimate.from_scores(np.append(values, [2.0] * 3))
        assert (found.value, found.se, found.df) == pytest.approx((expected.value, expected.se, expected.df), abs=1e-6)


@pytest.mark.parametrize("straggling", ["running", "awaiting its outcome", "abandoned"])
@pytest.mark.parametrize("every", [5, 1000])
def test_stragglers_do_not_keep_a_failing_trial_running(db, straggling, every):
    deadline = 1e6 if straggling == "awaiting its outcome" else None
    with trial_with(db, "stop.outcome.below = 0.6", deadline=deadline) as trial:
        for number in range(150):
            episode = trial.episode()
            if number % every:
                episode.finish(0)
            elif straggling != "running":
                episode.close()
    episodes, stopped = exposure(db)
    assert "is below 0.6" in stopped
    assert episodes <= (100 if every == 5 else 50)


def test_failures_that_end_first_do_not_stop_a_trial_that_is_doing_well(db, quiet):
    with trial_with(db, "stop.outcome.below = 0.44") as trial:
        for number in range(400):  # The successes, 45% of all, are still running.
            episode = trial.episode()
            if number % 20 >= 9:
                episode.finish(0)
    assert exposure(db) == (400, None)


@pytest.mark.long
def test_a_trial_at_its_limit_is_seldom_stopped_though_successes_take_longer(tmp_path, quiet):
    def is_stopped(seed):
        rng, ending = np.random.default_rng(seed), {}
        with trial_with(db := tmp_path / f"{seed}.db", "stop.outcome.below = 0.6") as trial:
            for now in range(300):
                succeeds = rng.random() < 0.6
                ending.setdefault(now + int(rng.exponential(60 if succeeds else 2)), []).append(
                    (trial.episode(), succeeds)
                )
                for episode, outcome in ending.pop(now, ()):
                    episode.finish(outcome)
        return exposure(db)[1] is not None

    assert sum(map(is_stopped, range(60))) <= 3


def test_outcomes_that_arrive_late_or_in_parts_count_once(db, quiet):
    with trial_with(db, "stop.incident.above = 0.5") as trial:
        for number in range(300):
            trial.episode(id=number).close()
        for number in range(300):
            trial.finish(number, 1)
        for _ in range(10):
            trial.episode().close()
        assert exposure(db)[1] is None
        for number in range(300):
            trial.finish(number, incident=number % 4 > 0)
        for _ in range(12):
            trial.episode().close()
    low, high = (float(each) for each in exposure(db)[1].split("(")[1].split(")")[0].split(" to "))
    assert 0.5 < low < 0.75 < high < 1


@pytest.mark.parametrize(("limit", "stops"), [(20, True), (60, False)])
def test_a_condition_on_a_cost_counts_the_episodes_that_had_no_review(db, limit, stops):
    def reviewer(request):
        return Verdict("approve", costs={"tokens": 100})

    with trial_with(db, f"stop.tokens.above = {limit}.0", reviewer, seed=0) as trial:
        for _ in range(200):
            with trial.episode() as episode:
                episode.decide(Call("look"))
                episode.finish(1)
    assert ("its mean cost_tokens" in (exposure(db)[1] or "")) == stops


def test_a_crash_counts_with_its_declared_outcome(db):
    with trial_with(db, "stop.outcome.below = 0.6", crash_outcome=0) as trial:
        for _ in range(60):
            trial.episode().close(crashed=True)
    assert "is below 0.6" in exposure(db)[1]


def test_a_condition_that_too_few_episodes_can_answer_warns(db):
    with trial_with(db, "stop.outcome.below = 0.6") as trial, warns("stop_not_tested") as caught:
        for _ in range(120):
            trial.episode()
    assert ["of 50 episodes" in str(caught[0]), len(caught)] == [True, 2]


def test_the_work_of_a_test_does_not_grow_with_the_trial(db):
    def steps_of_sqlite(trial, episodes):
        steps = []
        trial._runtime.database.read(lambda connection: connection.set_progress_handler(lambda: steps.append(1), 10))
        for number in range(episodes):
            trial.episode(task=number).finish(number % 2)
        return len(steps)

    with trial_with(db, "stop.outcome.below = 0.1") as trial:
        trial.episode()
        steps_of_sqlite(trial, 20)
        early = steps_of_sqlite(trial, 50)
        steps_of_sqlite(trial, 1000)
    with trial_with(db, "stop.outcome.below = 0.1") as trial:
        assert steps_of_sqlite(trial, 50) < 1.2 * early


def test_hundreds_of_stragglers_in_a_row_are_passed_too(db, quiet):
    with trial_with(db, "stop.outcome.below = 0.5") as trial:
        for number in range(1500):
            episode = trial.episode()
            if number >= 300:
                episode.finish(0)
    assert exposure(db)[0] < 1000
