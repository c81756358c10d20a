"""Filling in shadow verdicts after the fact."""

import math
import os
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass

import pandas as pd

from ope.diagnostics import Code
from ope.errors import InputError, LogError, listed, warn
from ope.log.live.snapshot import Record, lacking_shadows, snapshot
from stepin.live.calls import Reviewer
from stepin.live.fingerprint import described
from stepin.live.redaction import Redactor
from stepin.live.reviewing import Panel, Review, in_thread
from stepin.live.shadows import keep, shadow_review
from stepin.live.store import Store

_FAILURES_IN_A_ROW = 5


@dataclass(frozen=True)
class _Job:
    episode: int
    panel: Panel
    place: tuple[int, int] | None  # the step and arm; None marks the end of the episode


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
    """Ask the reviewer what it would have said wherever it was not drawn. Run it again to resume.

    Whole episodes are taken in a random order that was recorded when each began, so any part of a replay is usable.
    `limit` is the most calls, `rate` the most per minute, and `jobs` how many run at once. The reviewer must be the
    trial's own, unless `any_reviewer`. Returns one row of counts.
    """
    if not ((limit is None or limit >= 0) and (rate is None or 0 < rate < math.inf) and 1 <= jobs <= 256):
        raise InputError("Give a limit of 0 or more, a rate above 0, and from 1 to 256 jobs.")
    reviewers: tuple[Reviewer, ...] = tuple(reviewer) if isinstance(reviewer, Sequence) else (reviewer,)
    with closing(Store(path)) as store:
        trial = snapshot(store.path)
        panels = _panels(trial.phases, reviewers, any_reviewer, str(path))
        episodes = [
            each
            for each in trial.episodes
            if each["phase"] in panels and each["enrolled"] and each["state"] != "running"
        ]
        work, calls, needed, full = [], 0, 0, False
        for episode in sorted(episodes, key=lambda each: each["replay_order"]):
            places = [(each["step"], arm) for each in episode["decisions"] for arm in lacking_shadows(each)]
            needed += len(places)
            full = full or (limit is not None and calls + len(places) > limit)
            if not full and (places or not episode["replayed"]):
                work += [_Job(episode["number"], panels[episode["phase"]], place) for place in (*places, None)]
                calls += len(places)
        announce(f"{needed:,} shadow verdicts are missing. Making {calls:,} reviewer calls.")
        failures = _kept(store, _heard(store, work, rate, jobs)) if limit != 0 else 0
    return pd.DataFrame([{"calls": calls, "failed": failures, "remaining": needed - calls}])


def _panels(
    phases: dict[str, Record], reviewers: tuple[Reviewer, ...], any_reviewer: bool, source: str
) -> dict[str, Panel]:
    """Each phase is replayed on its own terms."""
    clean, panels = Redactor().clean, {}
    ours = clean(list(map(described, reviewers)))
    for name, config in phases.items():
        if len(reviewers) == config["arms"] - 1 and (any_reviewer or config["reviewers"] == ours):
            panels[name] = Panel(reviewers, config["timeout"], config["fallback"], tuple(config["verdicts"]), clean)
    others = [name for name, config in phases.items() if name not in panels and not config["dry_run"]]
    if others and not panels:
        raise LogError(
            f"{source}: was reviewed by {listed(phases[others[0]]['reviewers'])}, and not by {listed(ours)}. Shadow "
            "verdicts must come from the same reviewer, one for each arm. If it is the same, pass --any-reviewer."
        )
    if others:
        warn(Code.OTHER_PHASE, f"The phases {listed(others)} had another reviewer, and are not replayed.")
    return panels


def _heard(store: Store, work: list[_Job], rate: float | None, jobs: int) -> Iterator[tuple[_Job, Review | None]]:
    """In order, though several may be asked at once."""
    pending: deque[tuple[_Job, Future[Review] | None]] = deque()
    earliest = 0.0

    def oldest() -> tuple[_Job, Review | None]:
        job, future = pending.popleft()
        return job, future.result() if future else None

    def asked(job: _Job, step: int, arm: int) -> Future[Review]:
        return in_thread(lambda: shadow_review(store, job.panel, job.episode, step, arm))

    for job in work:
        if job.place and rate:
            time.sleep(max(0.0, earliest - time.monotonic()))
            earliest = time.monotonic() + 60 / rate
        pending.append((job, job.place and asked(job, *job.place)))
        while len(pending) >= jobs:
            yield oldest()
    while pending:
        yield oldest()


def _kept(store: Store, heard: Iterator[tuple[_Job, Review | None]]) -> int:
    """A failure takes the fallback, as it would live. But an outage is not the reviewer's way, so is not kept."""
    held: list[tuple[_Job, Review | None]] = []
    failures = in_a_row = answered = 0

    def flush() -> None:
        with store.transaction() as connection:
            for job, review in held:
                if job.place and review:
                    keep(connection, job.panel, job.episode, *job.place, review)
                else:
                    connection.execute("UPDATE episodes SET replayed = 1 WHERE number = ?", (job.episode,))
        held.clear()

    for job, review in heard:
        held.append((job, review))
        if review is not None:
            failed = review.status != "reviewed"
            failures, answered, in_a_row = failures + failed, answered + (not failed), (in_a_row + 1) * failed
        if in_a_row == _FAILURES_IN_A_ROW:
            break
        if not in_a_row:
            flush()
    if in_a_row == _FAILURES_IN_A_ROW or (in_a_row and not answered):
        raise LogError(
            f"The reviewer failed {in_a_row} times in a row, so those were not kept. Mend it, and run this again."
        )
    flush()
    return failures
