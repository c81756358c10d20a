"""Filling in shadow verdicts after a trial has run, from its stored requests."""

import math
import os
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing
from typing import NamedTuple

import pandas as pd

from ope.diagnostics import Code
from ope.errors import InputError, LogError, listed, warn
from ope.log.live.snapshot import Record, lacking_shadows, snapshot
from stepin.live import store
from stepin.live.calls import Reviewer
from stepin.live.database import Database
from stepin.live.design import fingerprint
from stepin.live.redaction import Redactor
from stepin.live.reviewing import Panel, Review, as_reviewers
from stepin.live.shadows import stored_request
from stepin.live.threads import in_thread

_OUTAGE = 5  # This many failed reviews in a row are taken to be an outage.


class _Job(NamedTuple):
    """One shadow review to make. A job whose arm is 0 has no review, and marks the end of its episode."""

    panel: Panel
    episode: int
    step: int = 0
    arm: int = 0


_Started = tuple[_Job, Future[Review] | None]


def replay(
    path: str | os.PathLike[str],
    reviewer: Reviewer | Sequence[Reviewer],
    *,
    limit: int | None = None,
    rate: float | None = None,
    jobs: int = 1,
    any_reviewer: bool = False,
    announce: Callable[[str], object] = print,
) -> pd.DataFrame:
    """Ask the reviewer what it would have said about each eligible call that it was not assigned.

    Episodes are replayed whole, in a random order that was fixed when each began, so a partial replay can be
    analysed. Run it again to resume.

    Args:
        path: The trial's database.
        reviewer: The trial's own reviewer, or a list with one for each treatment arm.
        limit: The most reviewer calls to make. With 0, the missing verdicts are only counted.
        rate: The most reviewer calls per minute.
        jobs: How many calls run at once, from 1 to 256.
        any_reviewer: Whether to accept a reviewer whose name or code differs from the one that the trial recorded.
        announce: A function that is called once, before any review, with a sentence that says how many will be made.

    Returns:
        One row, with the number of `calls` made, how many of them `failed`, and how many verdicts are `remaining`.

    Raises:
        LogError: If the reviewer is not the trial's own, or fails five times in a row.

    Examples:
        >>> import stepin
        >>> def reviewer(request):
        ...     return "approve"
        >>> with stepin.Trial("replay.db", reviewer, propensity=1e-9) as trial, trial.episode() as episode:
        ...     decision = episode.decide(stepin.Call("refund", {"amount": 140}))
        >>> counts = stepin.replay("replay.db", reviewer)
        1 shadow verdicts are missing. Making 1 reviewer calls.
    """
    if not ((limit is None or limit >= 0) and (rate is None or 0 < rate < math.inf) and 1 <= jobs <= 256):
        raise InputError("Give a limit of 0 or more, a rate above 0, and from 1 to 256 jobs.")
    with closing(Database(path)) as database:
        trial = snapshot(database.path)
        if any("shares_approvals" in config for config in trial.phases.values()):
            raise LogError(f"{path}: is a branch file, which has every verdict that its policies need.")
        panels = _panels(trial.phases, as_reviewers(reviewer), any_reviewer, str(path))
        work: list[_Job] = []
        calls = needed = 0
        for episode in sorted(trial.episodes, key=lambda each: each["replay_order"]):
            if episode["phase"] not in panels or not episode["enrolled"] or episode["state"] == "running":
                continue
            missing = [(each["step"], arm) for each in episode["decisions"] for arm in lacking_shadows(each)]
            needed += len(missing)
            # Once an episode does not fit, no later one is taken: picking short ones would bias the sample.
            if (limit is None or needed <= limit) and (missing or not episode["replayed"]):
                end = _Job(panels[episode["phase"]], episode["number"])
                work += [*(end._replace(step=step, arm=arm) for step, arm in missing), end]
                calls = needed
        announce(f"{needed:,} shadow verdicts are missing. Making {calls:,} reviewer calls.")
        failures = _save_reviews(database, _start_reviews(database, work, rate, jobs)) if limit != 0 else 0
    return pd.DataFrame([{"calls": calls, "failed": failures, "remaining": needed - calls}])


def _panels(
    phases: dict[str, Record], reviewers: tuple[Reviewer, ...], any_reviewer: bool, source: str
) -> dict[str, Panel]:
    """Return a panel for each phase that had these reviewers, with that phase's timeout, fallback and verdicts."""
    redact = Redactor().clean
    given = redact(list(map(fingerprint, reviewers)))
    panels = {
        name: Panel(reviewers, config["timeout"], config["fallback"], tuple(config["verdicts"]), redact)
        for name, config in phases.items()
        if len(reviewers) == config["arms"] - 1 and (any_reviewer or config["reviewers"] == given)
    }
    others = [name for name, config in phases.items() if name not in panels and not config["dry_run"]]
    if others and not panels:
        raise LogError(
            f"{source}: was reviewed by {listed(phases[others[0]]['reviewers'])}, and not by {listed(given)}. Shadow "
            "verdicts must come from the same reviewer, one for each arm. If it is the same, pass --any-reviewer."
        )
    if others:
        warn(Code.OTHER_PHASE, f"The phases {listed(others)} had another reviewer, and are not replayed.")
    return panels


def _start_reviews(database: Database, work: list[_Job], rate: float | None, jobs: int) -> Iterator[_Started]:
    """Start the reviews, and yield each job with its review's future, in order. At most `jobs` run at once."""
    pending: deque[_Started] = deque()
    next_start = 0.0
    for job in work:
        if job.arm and rate:
            time.sleep(max(0.0, next_start - time.monotonic()))
            next_start = time.monotonic() + 60 / rate
        request = stored_request(database, job.episode, job.step) if job.arm else None
        pending.append((job, in_thread(job.panel.review, job.arm, request) if request else None))
        if len(pending) == jobs:
            yield pending.popleft()
    yield from pending


def _save_reviews(database: Database, started: Iterator[_Started]) -> int:
    """Wait for each review in turn and store it. Return how many failed.

    An isolated failure is stored with the fallback verdict, as it would be live. An outage says nothing about how the
    reviewer usually behaves, so failures are held back until a success shows that they were not one.
    """
    held: list[tuple[_Job, Review | None]] = []
    failures = successes = failures_in_a_row = 0

    def save(connection: store.Connection) -> None:
        for job, review in held:
            if review:
                store.save_shadow(connection, job.episode, job.step, job.arm, review.to_json(job.panel.redact))
            else:
                store.mark_replayed(connection, job.episode)
        held.clear()

    for job, future in started:
        review = future.result() if future else None
        held.append((job, review))
        if review and review.status == "reviewed":
            successes += 1
            failures_in_a_row = 0
        elif review:
            failures += 1
            failures_in_a_row += 1
        if failures_in_a_row == _OUTAGE:
            break
        if not failures_in_a_row:
            database.write(save)
    if failures_in_a_row == _OUTAGE or (failures and not successes):
        raise LogError(
            f"The reviewer failed {failures_in_a_row} times in a row, so those verdicts were not stored. "
            "Fix the reviewer, and run this again."
        )
    database.write(save)
    return failures
