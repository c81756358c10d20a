"""A micro-randomized trial on a real agent: its settings, its public methods, and its decorator for tools."""

import asyncio
import os
import re
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from contextvars import ContextVar
from functools import partial
from typing import Any

import policies
from ope.arms import Arms
from ope.errors import InputError, shown
from ope.files.names import as_names
from ope.log.deriving import Derive
from ope.policy import Policy
from ope.prices import price_by_arm
from policies.naming import policy_from
from policies.rules.rule import parse_rule
from stepin.live.assignment import LoggingPolicy, PerArm, Propensity
from stepin.live.calls import KINDS, Call, Reviewer
from stepin.live.database import Database
from stepin.live.design import Barrier, Design, Trigger
from stepin.live.episode import RUNNING_PATH, Episode
from stepin.live.ledger import Ledger
from stepin.live.live_episode import LiveEpisode, NoEpisode
from stepin.live.meter import METER
from stepin.live.outcomes import as_text, episode_id, finish_episode, outcome_columns
from stepin.live.redaction import Redactor
from stepin.live.regimes import Regimes
from stepin.live.runtime import Runtime
from stepin.live.settings import (
    check_seconds,
    check_sync_functions,
    checked_arms,
    checked_crash_outcome,
    checked_panel,
    one_of,
)
from stepin.live.tools import with_review

Path = str | os.PathLike[str]


class Trial(AbstractContextManager["Trial"], AbstractAsyncContextManager["Trial"]):
    """Randomizes which of an agent's tool calls are reviewed, and logs every decision to one SQLite file.

    Many threads and processes may write to the same file. The settings that shape what happens to a call are hashed,
    and changing one opens a new phase, which analyses keep apart from the others. docs/live.md has the details.

    Args:
        path: The database. It is created if it does not exist.
        reviewer: A function, sync or async, from a `Request` to a `Verdict` or the name of one. Give a list to have
            one treatment arm for each reviewer. Only a dry run, or a trial with `arms`, needs no reviewer.
        propensity: The probability of a review, every arm's probability (a list with control first, or a dict by name),
            a quick function of the features that returns one of those, or a policy. The default is 0.5, or an even draw
            among named `arms`.
        seed: Fixes each draw, together with the host, the file's path, the episode and the step. Random by default.
        barrier: A function of a `Call` that returns a message, or True, to refuse the call in every arm.
        eligible: Which calls are randomized: a rule on the features, or a function of the `Request` that returns a
            bool or `(bool, reason)`. By default every call is.
        features: A function from a `Call` to a dict of its features.
        router: A policy to follow in place of `propensity`, or the text of a rule, or the path of a saved router.
        floor: The least probability that each arm keeps under `router`: one for all, or a list with control first, or a
            dict by name. With `[0, 0.1]`, every call that the router picks is reviewed, and a tenth of the others.
        plan: A plan, or its path. The trial records its hash, enforces its limits and stop conditions, and uses its
            logging policy (`coin`) or its regimes (`design`) if it has either.
        max_reviews: The most reviews allowed, across all the processes that write to the file.
        verdicts: The verdicts that a reviewer may give. "approve" is always allowed, and any other is a failed review.
        timeout: The seconds that a review may take. By default there is no limit.
        fallback: "approve" or "block": the verdict when a review times out or fails.
        shadow: Whether to also ask each reviewer, in the background, about the calls that it was not assigned.
        dry_run: Whether to only log which calls are eligible, and review none.
        deadline: The seconds after an episode's start within which its outcome may arrive.
        crash_outcome: The outcome, or a dict of outcomes, of an episode whose `with` block raises or whose process
            dies. It is recorded as given, so to count a crash as a failure where lower is better, give a high value.
            By default the outcome is missing.
        on_log_failure: What happens when the file cannot be written: "raise" `LogWriteError`, "run" calls unreviewed,
            or "block" them.
        lock_timeout: The seconds that each write may wait for another process's lock on the file.
        redact: Your own secrets, as texts or compiled patterns, to remove before anything is stored or reviewed.
        changed_by_approval: The features and outcomes that even an approving review changes.
        config: Anything else whose change should open a new phase, such as the agent's model and prompts.
        lower_is_better: The outcomes of which less is better: "outcome", or a keyword of `Episode.finish`. They are
            added to those that the file already declares, and apply to every later analysis. This opens no new phase.
        design: From `policies.design`. Each episode then follows one of its regimes, which is drawn in blocks within
            the episode's task. It takes the place of `propensity` and `router`.
        arms: The arms' names, control first, or a dict of their prices by name, which become the log's `cost_price`.
            With no reviewer, the trial only draws an arm, and the agent acts on the decision's `arm_name`, such as by
            calling that model. The default is then the arms of `router`.
        derive: A function from a `Request` to a dict of further features, as for `ope.read_log`.

    Examples:
        >>> import stepin
        >>> def reviewer(request):
        ...     return stepin.Verdict("block", "Too large.") if request.call.arguments["amount"] > 100 else "approve"
        >>> with stepin.Trial("trial.db", reviewer, propensity=1.0) as trial, trial.episode() as episode:
        ...     decision = episode.decide(stepin.Call("refund", {"amount": 140}))
        ...     saved = episode.finish(outcome=1.0)
        >>> decision.call, decision.message
        (None, 'Too large.')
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
        floor: PerArm = 0.05,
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
        design: policies.Design | None = None,
        arms: Sequence[str] | Mapping[str, float] | None = None,
        derive: Derive | None = None,
    ) -> None:
        redactor = Redactor(redact)
        panel = checked_panel(reviewer, timeout, fallback, verdicts, redactor)
        trigger = None if isinstance(eligible, str) else eligible
        check_sync_functions(barrier=barrier, features=features, eligible=trigger, derive=derive)
        check_seconds(deadline=deadline, lock_timeout=lock_timeout)
        if max_reviews is not None and not max_reviews >= 0:
            raise InputError(f"max_reviews is {max_reviews}, but must be 0 or more.")
        plan = policies.read_plan(plan) if isinstance(plan, (str, os.PathLike)) else plan
        if isinstance(router, str):
            router = policy_from(router)
        elif isinstance(router, os.PathLike):
            router = policies.load(router)
        own_arms = checked_arms(arms, len(panel.reviewers), router, bool(shadow), redactor)
        _check_one_source(plan, propensity=propensity, router=router, design=design)
        design = plan.design if plan and plan.design else design
        settings = Design(
            panel=panel,
            logging_policy=_logging_policy(own_arms, propensity, router, floor, plan),
            # A dry run reviews nothing, so its episodes follow no regime.
            regimes=None if design is None or dry_run else Regimes.of(design, own_arms, redactor.clean),
            barrier=barrier,
            rule=parse_rule(eligible) if isinstance(eligible, str) else None,
            trigger=trigger,
            features=features,
            derive=derive,
            prices=price_by_arm(arms, own_arms).tolist() if isinstance(arms, Mapping) else None,
            redactor=redactor,
            plan=plan,
            max_reviews=max_reviews,
            shadow=bool(shadow),
            dry_run=bool(dry_run),
            deadline=deadline,
            crash_outcome=checked_crash_outcome(crash_outcome),
            on_log_failure=one_of("on_log_failure", on_log_failure, ("raise", "run", "block")),
            changed_by_approval=sorted(as_names(changed_by_approval)),
            user_config=redactor.clean(config),
            lower_is_better=frozenset(as_names(lower_is_better)),
            seed=secrets.randbits(63) if seed is None else int(seed),
        )
        settings.warn_of_wasted_shadows()
        self._start(settings, path, lock_timeout)

    def _start(self, design: Design, path: Path, lock_timeout: float) -> None:
        self._runtime = Runtime(design, Database(path, lock_timeout=lock_timeout, create=True))
        # The episodes whose `with` blocks enclose the running code, innermost last.
        self._entered: ContextVar[tuple[Episode, ...]] = ContextVar("episodes", default=())
        self._outside = NoEpisode(self._runtime)

    def __getstate__(self) -> tuple[Design, Path, float]:
        """A trial can be sent to a spawned process, where it writes to the same file with the same settings."""
        database = self._runtime.database
        return self._runtime.design, database.path, database.lock_timeout

    def __setstate__(self, state: tuple[Design, Path, float]) -> None:
        self._start(*state)

    @property
    def phase(self) -> str:
        """The hash of this trial's settings, which is its value in the log's `phase` column."""
        return self._runtime.design.phase

    @property
    def verdicts(self) -> tuple[str, ...]:
        """The verdicts that a reviewer may give. An adapter checks that it can carry them out."""
        return self._runtime.design.panel.verdicts

    @property
    def current_episode(self) -> Episode:
        """The episode whose `with` block the calling code is in, or else the one that `stepin.branch` is playing.

        Outside any, or in its reviewer, it is a stand-in with an empty `id`, which applies only the barrier,
        counts the call and warns.
        """
        episode = entered[-1] if (entered := self._entered.get()) else RUNNING_PATH.get()
        is_under_review = (meter := METER.get()) is not None and meter.episode is episode
        return self._outside if episode is None or is_under_review else episode

    def episode(self, task: object = None, *, id: object = None, attempt: int | None = None) -> Episode:
        """Start an episode, or reopen one that is already in the file.

        Args:
            task: What the agent is working on. Analyses treat the episodes of one task as a cluster.
            id: The episode's name, by which it can be reopened or finished later. Random by default.
            attempt: Which run of this `id` to start or reopen, counting from 1. By default it is the latest. Each
                attempt is a separate episode in the log.

        Returns:
            The episode. Use it as a `with` block, so that adapters can find it and a crash is recorded.
        """
        design = self._runtime.design
        if not (design.panel.reviewers or design.dry_run or design.arm_names):
            raise InputError("This trial has no reviewer. Give it one, or use dry_run=True to count eligible calls.")
        if attempt is not None and not (isinstance(attempt, int) and 0 <= attempt < 2**31):
            raise InputError(f"attempt is {shown(attempt)}, but must be a whole number, such as 2.")
        label = None if task is None else design.redactor.clean(as_text(task))
        ledger = Ledger(design, None if id is None else episode_id(id), attempt, label)
        self._runtime.write_soon(ledger.open)
        self._runtime.open_ledgers.add(ledger)
        return LiveEpisode(self._runtime, ledger, self._entered, task)

    def finish(
        self, id: object, outcome: float | None = None, *, attempt: int | None = None, **outcomes: float | None
    ) -> None:
        """Record an outcome that arrives after its episode has ended.

        Args:
            id: The episode's id.
            outcome: The main outcome.
            attempt: Which attempt it belongs to. By default it is the latest.
            **outcomes: Other outcomes. For example, `safe=1` becomes the column `outcome_safe`.

        Raises:
            LogError: If there is no such episode, or it already has another value for one of these outcomes.
        """
        if not (columns := outcome_columns(outcome, **outcomes)):
            raise InputError("finish needs an outcome, as in trial.finish(id, outcome=1.0).")
        finish_episode(self._runtime.database, episode_id(id), attempt, columns)

    def tool(self, function: Callable[..., Any] | None = None, *, key: Callable[..., object] | None = None) -> Any:
        """Decorate a function, so that each call to it is a decision of the episode whose `with` block it runs in.

        Args:
            function: The tool, sync or async. Leave it out to write `@trial.tool(key=...)`.
            key: A function of the tool's arguments that identifies a call, so that a retry keeps its arm and verdict.

        Returns:
            The decorated function. When a call is withheld, it returns the message for the agent and does not run.

        Examples:
            >>> import stepin
            >>> with stepin.Trial("tools.db", lambda request: "block", propensity=1.0) as trial, trial.episode():
            ...     @trial.tool
            ...     def refund(amount):
            ...         return f"Refunded {amount}."
            ...     refund(140)
            'A reviewer blocked this call.'
        """
        decorate = partial(with_review, self, key=key)
        return decorate if function is None else decorate(function)

    def close(self) -> None:
        """Wait for shadow reviews, and close the file. Open episodes have no outcome until `finish` gives them one."""
        self._runtime.close(crashed=False)

    def __exit__(self, error_type: object, *_: object) -> None:
        self._runtime.close(crashed=error_type is not None)

    async def __aexit__(self, *error: object) -> None:
        await asyncio.to_thread(self.__exit__, *error)


def _check_one_source(plan: policies.Plan | None, **sources: object) -> None:
    """Raise `InputError` if more than one setting says how the arms are drawn."""
    if plan is not None:
        sources |= {"the plan's [coin] table": plan.coin, "the plan's [regimes] table": plan.design}
    if len(given := [name for name, source in sources.items() if source is not None]) > 1:
        raise InputError(f"Both {given[0]} and {given[1]} say which calls are reviewed. Give only one of them.")


def _logging_policy(
    arms: Arms, propensity: Propensity | None, router: Policy | None, floor: PerArm, plan: policies.Plan | None
) -> LoggingPolicy:
    """Return the logging policy from whichever one of `propensity`, `router` and the plan defines it."""
    if router is not None:
        if not isinstance(router, Policy):
            raise InputError(f"router is {shown(router)}. Give a policy, the text of a rule, or a saved router's path.")
        return LoggingPolicy.of(router, arms, floor)
    given = plan.coin if plan and plan.coin else propensity
    return LoggingPolicy.of((1 - 1 / len(arms) if arms.named else 0.5) if given is None else given, arms)
