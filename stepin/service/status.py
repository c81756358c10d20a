"""The page that shows a running trial."""

import asyncio
import sqlite3
import time
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from joblib.externals.loky import ProcessPoolExecutor

import policies
from ope.policy import Never, Policy
from stepin.live.design import Design
from stepin.live.summary import summarize
from stepin.report.templates import template
from stepin.service.gains import estimate_gains

_WAIT_SECONDS = 30  # for new gains, after which the page shows the last ones
_IDLE_SECONDS = 300  # after which the process that estimates them exits


class StatusPage:
    """Counts are read anew for each request. Gains are estimated again only if the trial has changed."""

    def __init__(self, design: Design, path: Path, candidates: Mapping[str, Policy] | None) -> None:
        self._design, self._path = design, path
        self._baseline = (
            design.plan.baseline if design.plan else design.regimes.policies[0] if design.regimes else Never()
        )
        self._candidates = dict(candidates or _own_candidates(design))
        self._workers: ProcessPoolExecutor | None = None
        self._estimating: asyncio.Task[None] | None = None
        self._gains: dict[str, Any] = {"rows": [], "notes": ["They are being estimated."]}
        self._revision, self._estimated_at = None, time.time()  # those of `_gains`

    async def render(self) -> str:
        summary, age = await asyncio.to_thread(self._summary), 0.0
        if self._design.dry_run:
            self._gains["notes"] = ["A dry run reviews nothing, so it has none."]
        elif not summary["episodes"]["finished"]:
            self._gains["notes"] = ["There are none yet, because no episode has an outcome."]
        elif self._revision != summary["revision"]:
            if self._estimating is None or self._estimating.done():
                self._estimating = asyncio.create_task(self._estimate(summary["revision"]))
            await asyncio.wait([self._estimating], timeout=_WAIT_SECONDS)
            if self._gains["rows"] and self._revision != summary["revision"]:
                age = time.time() - self._estimated_at
        limits = self._design.plan.terms.limits if self._design.plan else None
        most_reviews = [
            each for each in (self._design.max_reviews, limits.reviews if limits else None) if each is not None
        ]
        return template("trial.html").render(
            **summary,
            source=self._path.name,
            design=self._design,
            most_episodes=limits and limits.episodes,
            most_reviews=min(most_reviews, default=None),
            gains=self._gains,
            age=age,
        )

    def close(self) -> None:
        if self._workers:
            self._workers.shutdown(wait=True, kill_workers=True)

    def _summary(self) -> dict[str, Any]:
        """Read on a connection of its own, because decisions would queue behind a read on the trial's."""
        with closing(sqlite3.connect(self._path, timeout=30)) as connection:
            connection.row_factory = sqlite3.Row
            connection.execute("BEGIN")
            return summarize(connection, self._design.phase, self._design.plan_key)

    async def _estimate(self, revision: Any) -> None:
        start = time.time()
        self._workers = self._workers or ProcessPoolExecutor(1, timeout=_IDLE_SECONDS)
        arguments = self._path, self._design.phase, self._candidates, self._baseline
        try:
            gains = await asyncio.wrap_future(self._workers.submit(estimate_gains, *arguments))
        except Exception as cause:  # The counts are still worth showing.
            self._workers, gains = None, {"rows": [], "notes": [f"They could not be estimated ({cause!r})."]}
        self._gains, self._revision, self._estimated_at = gains, revision, start


def _own_candidates(design: Design) -> Mapping[str, Policy]:
    """Return the policies that the trial's settings name, or else the one that always reviews."""
    if design.plan:
        return design.plan.candidates
    if design.regimes:
        regimes = list(zip(design.regimes.names, design.regimes.policies, strict=True))[1:]
        return {name: policy for name, policy in regimes if not name.startswith("random ")}
    if isinstance(design.logging_policy.source, Policy):
        return {"the router": design.logging_policy.source}
    if design.arm_names:
        return {str(name): policies.rule(repr(name)) for name in design.arm_names[1:]}
    return {"always": policies.rule("always")}
