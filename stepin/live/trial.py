"""A micro-randomized trial on a real agent."""

import asyncio
import inspect
import math
import os
import re
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from types import TracebackType
from typing import Any, Self, TypeVar

import policies
from ope.diagnostics import Code
from ope.errors import InputError, choices, shown, warn
from ope.files.names import as_names
from ope.policy import Policy
from policies.rules.rule import parse_rule
from stepin.live import exposure
from stepin.live.assignment import Odds, Propensity
from stepin.live.calls import KINDS, Call, Reviewer
from stepin.live.decision import Decision
from stepin.live.design import Barrier, Design, Trigger
from stepin.live.episode import Episode, Shared
from stepin.live.ledger import Ledger
from stepin.live.outcomes import declare_lower_is_better, finish_episode, outcomes_from
from stepin.live.redaction import Redactor
from stepin.live.reviewing import Panel
from stepin.live.shadows import Shadows
from stepin.live.store import LogWriteError, Store

Path = str | os.PathLike[str]
F = TypeVar("F", bound=Callable[..., Any])


class Trial:
    """Flips a known coin at each eligible call, and keeps all of it in one SQLite file that many processes may share.

    docs/live.md explains each argument. Any that could change what happens is part of the hashed configuration, and a
    change opens a new phase. Put the agent's model and prompts in `config`, so that they count too.
    """

    def __init__(
        self,
        path: Path,
        reviewer: Reviewer | Sequence[Reviewer] | None = None,
        propensity: Propensity | None = None,
        seed: int | None = None,
        *,
        barrier: Barrier | None = None,
        eligible: str | Trigger | None = None,
        features: Callable[[Call], Mapping[str, Any]] | None = None,
        router: Policy | Path | None = None,
        floor: float = 0.05,
        plan: policies.Plan | Path | None = None,
        max_reviews: int | None = None,
        verdicts: Iterable[str] = KINDS,
        timeout: float | None = None,
        fallback: str = "approve",
        shadow: bool = False,
        dry_run: bool = False,
        deadline: float | None = None,
        crash_outcome: float | Mapping[str, float] | None = None,
        on_log_failure: str = "raise",
        lock_timeout: float = 30.0,
        redact: Iterable[str | re.Pattern[str]] = (),
        changed_by_approval: Iterable[str] = (),
        config: Any = None,
        lower_is_better: Iterable[str] = (),
    ) -> None:
        reviewers = () if reviewer is None else tuple(reviewer) if isinstance(reviewer, (list, tuple)) else (reviewer,)
        _check_functions(
            {"barrier": barrier, "features": features, "eligible": None if isinstance(eligible, str) else eligible},
            reviewers,
        )
        kinds = tuple(sorted({"approve", *(_one_of("verdicts", kind, KINDS) for kind in _listed(verdicts))}))
        for name, value in {"timeout": timeout, "deadline": deadline, "lock_timeout": lock_timeout}.items():
            if value is not None and not 0 < value < math.inf:
                raise InputError(f"{name} is {value}, but must be a number of seconds above 0.")
        if max_reviews is not None and not max_reviews >= 0:
            raise InputError(f"max_reviews is {max_reviews}, but must be 0 or more.")
        plan = policies.read_plan(plan) if isinstance(plan, (str, os.PathLike)) else plan
        redactor, crash = Redactor(_listed(redact)), crash_outcome
        self._design = Design(
            panel=Panel(reviewers, timeout, _one_of("fallback", fallback, ("approve", "block")), kinds, redactor.clean),
            odds=_odds(max(len(reviewers), 1) + 1, propensity, router, floor, plan),
            barrier=barrier,
            rule=parse_rule(eligible) if isinstance(eligible, str) else None,
            trigger=None if isinstance(eligible, str) else eligible,
            features=features,
            redactor=redactor,
            plan=plan,
            max_reviews=max_reviews,
            shadow=bool(shadow),
            dry_run=bool(dry_run),
            deadline=deadline,
            crash_outcome=outcomes_from(None, crash) if isinstance(crash, Mapping) else outcomes_from(crash, {}),
            changed_by_approval=tuple(sorted(_listed(changed_by_approval))),
            own_config=redactor.clean(config),
            lower_is_better=frozenset(as_names(lower_is_better)),
        )
        _one_of("on_log_failure", on_log_failure, ("raise", "run", "block"))
        self._seed = secrets.randbits(63) if seed is None else int(seed)
        self._store = Store(path, patience=lock_timeout, create=True)
        shadows = Shadows(self._store, self._design.panel)
        self._shared = Shared(self._design, shadows, on_log_failure, ContextVar("episodes", default=()), set())
        self._warned_of_strays = False
        try:  # This connects even if nothing is declared, so that a wrong path is reported now.
            with self._store.transaction(write=bool(self._design.lower_is_better)) as connection:
                declare_lower_is_better(connection, self._design.lower_is_better)
        except LogWriteError:
            if on_log_failure == "raise":
                raise

    @property
    def phase(self) -> str:
        """The name of this configuration in the log."""
        return self._design.phase

    def episode(self, task: object = None, *, id: object = None, attempt: int | None = None) -> Episode:
        """Start an episode, or reopen the one with this `id`: that `attempt` of it, or its latest.

        Episodes of one `task` are a cluster. Attempts count from 1, and each is an episode of its own in the log.
        """
        return self._episode(task, id, attempt, owned=True)

    def _episode(self, task: object, name: object, attempt: int | None, owned: bool) -> Episode:
        design = self._design
        if not (design.panel.reviewers or design.dry_run):
            raise InputError("This trial has no reviewer. Give it one, or use dry_run=True to count eligible calls.")
        if attempt is not None and not (isinstance(attempt, int) and 0 <= attempt < 2**31):
            raise InputError(f"attempt is {shown(attempt)}, but must be a whole number, such as 2.")
        label = None if task is None else design.redactor.clean(_text(task))
        ledger = Ledger(self._store, design, self._seed, None if name is None else _id(name), attempt, label)
        episode = Episode(ledger, self._shared)
        with episode._logging():
            exposure.look(self._store, design)
            ledger.open(owned)
        if owned:
            self._shared.running.add(episode)
        return episode

    def finish(
        self, id: object, outcome: float | None = None, *, attempt: int | None = None, **outcomes: float | None
    ) -> None:
        """Record an outcome that arrives after its episode, for that `attempt` or the latest."""
        if not (results := outcomes_from(outcome, outcomes)):
            raise InputError("finish needs an outcome, as in trial.finish(id, outcome=1.0).")
        finish_episode(self._store, _id(id), attempt, results)

    def tool(self, function: F | None = None, *, key: Callable[..., object] | None = None) -> Any:
        """A decorator that puts each call of a function, sync or async, to the episode whose `with` block it is in.

        A withheld call returns its message. `key` takes the same arguments, and names a call that may be retried.
        """
        from stepin.adapters.functions import reviewed

        return (lambda function: reviewed(self, function, key)) if function is None else reviewed(self, function, key)

    def _current_episode(self) -> Episode | None:
        return next(reversed(self._shared.current.get()), None)

    def _outside(self, call: Call, fix: str) -> Decision:
        """A call with no episode meets the barrier, and has no coin."""
        refusal = self._design.refusal((call,))
        with suppress(LogWriteError), self._store.transaction() as connection:
            connection.execute("UPDATE trial SET strays = strays + 1")
        if not self._warned_of_strays:
            self._warned_of_strays = True
            warn(
                Code.CALL_OUTSIDE_EPISODE,
                f"{shown(call.tool)} was called outside any episode, so it had no coin. {fix}",
            )
        return Decision(() if refusal else (call,), refusal, reason="no episode")

    def close(self) -> None:
        """Wait for shadow reviews. Episodes that are still open have no outcome, until `finish` gives one."""
        self._close(wait=True)

    def _close(self, wait: bool) -> None:
        try:
            for episode in [each for each in list(self._shared.running) if each._ledger.opened_here]:
                episode._end("closed" if wait else "crashed", {})
        finally:
            self._shared.running.clear()
            self._shared.shadows.close(wait)
            self._store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        with suppress(*[LogWriteError] * (kind is not None)):
            self._close(wait=kind is None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        await asyncio.to_thread(self.__exit__, kind, error, trace)


def _odds(
    arms: int, propensity: Propensity | None, router: Policy | Path | None, floor: float, plan: policies.Plan | None
) -> Odds:
    given = [source for source in (propensity, router, plan and plan.coin) if source is not None]
    if len(given) > 1:
        raise InputError("Give only one of a propensity, a router, and a plan that has its own coin.")
    if router is None:
        return Odds(given[0] if given else 0.5, arms)  # type: ignore[arg-type]
    return Odds(policies.load(router) if isinstance(router, (str, os.PathLike)) else router, arms, floor)


def _check_functions(plain: Mapping[str, object], reviewers: Iterable[object]) -> None:
    for name, function in plain.items():
        if function is not None and (not callable(function) or inspect.iscoroutinefunction(function)):
            raise InputError(
                f"{name} is {shown(function)}, but must be a plain function. Only a reviewer may be async."
            )
    if not all(map(callable, reviewers)):
        raise InputError("A reviewer is a function from a request to a verdict. Give one, or a list with one per arm.")


def _one_of(name: str, value: str, known: Sequence[str]) -> str:
    if value not in known:
        raise InputError(f"{name} cannot be {shown(value)}. {choices(str(value), known)}")
    return value


def _listed(values: Any) -> list[Any]:
    return [values] if isinstance(values, (str, re.Pattern)) else list(values)


def _text(value: object) -> str:
    return str(value).strip().encode(errors="replace").decode()


def _id(value: object) -> str:
    if not (text := _text(value)):
        raise InputError("An episode's id is empty. Give it some text or a number, or leave it out.")
    return text
