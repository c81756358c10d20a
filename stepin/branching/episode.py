"""The episode that an agent gets for one path. It replays what is stored, and then goes on afresh."""

import asyncio
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Self, cast

from ope.errors import InputError
from ope.log.live.paths import Path
from stepin.branching.deciding import (
    Settings,
    arms_to_ask,
    call_event,
    draw_for_each,
    followed_review,
    request_at,
    verdict_event,
    verdict_of,
)
from stepin.branching.divergence import Diverged, check_result, proposed
from stepin.branching.tape import Tape
from stepin.branching.values import ASIDE, Values
from stepin.live.assignment import uniform
from stepin.live.calls import Features, Request
from stepin.live.deciding import Proposal, needs_request, propose, with_request
from stepin.live.decision import Decision, apply_verdict
from stepin.live.episode import MAX_RESULT_CHARACTERS, Calls, Episode, checked_outcomes
from stepin.live.ledger import KeyReused
from stepin.live.meter import Meter
from stepin.live.remembering import Costs
from stepin.live.reviewing import Outages, Pauses, Review
from stepin.live.threads import LoopSemaphore, running_loop

_POLL_SECONDS = 0.002


class PathEpisode(Episode):
    """One path's episode.

    Attributes:
        failure: The error that has ended this path, or the whole run. Every later call raises it again, because an
            agent may catch exceptions.
        outcomes: Those given to `finish`.
    """

    replays = True

    def __init__(self, settings: Settings, tape: Tape, path: Path, task: Any, label: str, outages: Outages) -> None:
        super().__init__(settings.design, task)
        self._settings, self._tape, self._path = settings, tape, path
        self._label, self._outages = label, outages
        self.failure: BaseException | None = None
        self.outcomes: dict[str, float] = {}
        self._steps_to_replay = dict.fromkeys(range(len(path.calls)))
        self._values = Values(tape, path, self._stop)
        self._new_calls: dict[object, str] = {}  # the first that each thread or task made before the replay was over
        self._step_of_key: dict[str, int] = {}
        self._errors_by_step: dict[int, bool] = {}  # whether each result that this run has given was an error
        # If the path crashed before, an error in its last call may have been the cause, and need not be repeated.
        self._step_of_crash = len(path.calls) - 1 if path.end else None
        self._caller: object = None  # the thread or task in which the agent itself runs
        # A path makes one decision at a time, whichever threads and event loops ask.
        self._turn, self._turn_in_loop = threading.Lock(), LoopSemaphore(1)
        self._thread_with_turn: threading.Thread | None = None

    @property
    def id(self) -> str:
        return f"{self._tape.root.number}/{self._path.number}"

    @property
    def attempt(self) -> int:
        return 1

    def begin(self) -> Self:
        """Note that the agent is about to be called from here."""
        self._caller = _current_caller()
        return self

    def remember(self, make: Callable[[], Any], costs: Costs = None, *, key: str | None = None) -> Any:
        def check_new() -> None:
            # Other threads and tasks may be past the fork before the rest have caught up, so only the agent's own is
            # held to the order. A later value may be stored while this one is not, if it was awaited at the fork.
            if key is None and not self._values.has_own_to_replay:
                with self._guard():
                    if self._steps_to_replay:
                        raise self._divergence("asked for a value that the first run had not")

        if self.failure:
            raise self.failure
        if key is not None:
            key = str(key)
        elif _current_caller() != self._caller:
            key = ASIDE
        return self._values.remember(make, costs, key, check_new)

    def decide(
        self,
        call: Calls,
        features: Features | None = None,
        *,
        key: object = None,
        context: Any = None,
        refusal: str | None = None,
        pauses: Pauses = (),
    ) -> Decision:
        with self._guard():
            if self._thread_with_turn is threading.current_thread():
                raise InputError("`decide` would wait for ever for another decision in its thread. Use `adecide`.")
        self._turn.acquire()
        with self._holding_turn(), self._guard(pauses):
            steps = self._decide(call, features, key, context, refusal)
            question = next(steps)
            while not isinstance(question, Decision):
                question = steps.send(self._design.panel.review(*question, pauses, self._meter()))
            return question

    async def adecide(
        self,
        call: Calls,
        features: Features | None = None,
        *,
        key: object = None,
        context: Any = None,
        refusal: str | None = None,
        pauses: Pauses = (),
    ) -> Decision:
        panel = self._design.panel
        async with self._turn_in_loop():
            while not self._turn.acquire(blocking=False):
                await asyncio.sleep(_POLL_SECONDS)
            with self._holding_turn(), self._guard(pauses):
                steps = self._decide(call, features, key, context, refusal)
                question = next(steps)
                while not isinstance(question, Decision):
                    question = steps.send(await panel.areview(*question, pauses, self._meter()))
                return question

    def finish(self, outcome: float | None = None, **outcomes: float | None) -> bool:
        with self._guard():
            if self.is_replaying:
                raise self._divergence("ended")
            self.outcomes |= checked_outcomes(outcome, outcomes)
        return True

    async def afinish(self, outcome: float | None = None, **outcomes: float | None) -> bool:
        return self.finish(outcome, **outcomes)

    def close(self, crashed: bool = False) -> None:
        """A path ends when the agent returns."""

    @property
    def is_replaying(self) -> bool:
        """Whether the path has any call or value that this run has yet to repeat."""
        return bool(self._steps_to_replay or self._values.to_replay)

    def check_end(self) -> None:
        """Set `failure` if the agent has returned before the replay was over."""
        if self.failure is None and self.is_replaying:
            self.failure = self._divergence("ended")

    def _meter(self) -> Meter:
        return Meter(self._design.panel.timeout, self)

    def _decide(
        self, call: Calls, features: Features | None, key: object, context: Any, refusal: str | None
    ) -> Generator[tuple[int, Request] | Decision, Review, None]:
        """Yield each (arm, request) that needs a review, and be sent that. Then yield the decision."""
        design, path, is_parallel = self._design, self._path, _current_caller() != self._caller
        if key is not None and (step := self._step_of_key.get(f"{key}")) is not None:
            yield self._retried(propose(design, call, None, key, None, refusal), step)
            return
        # A replayed call needs only its signature, so its context and features are not redacted again.
        proposal = propose(design, call, None, key, None, refusal) if self._steps_to_replay else None
        if proposal is None or (step := self._replayed_step(proposal, is_parallel)) is None:
            proposal, step = propose(design, call, features, key, context, refusal), len(path.calls)
            if needs_request(design, proposal):
                proposal = with_request(design, proposal, request_at(path, proposal, self._label))
            draws = draw_for_each(design, path, proposal, uniform(design.seed, self._tape.root.number, step))
            reviews = {}
            for arm in arms_to_ask(self._settings, draws):
                if (step, proposal.signature, arm) not in path.verdicts:
                    review = yield arm, request_at(path, proposal, self._label)
                    verdict = verdict_event(design, proposal, step, arm, review)
                    self._tape.add(path.number, "verdict", verdict, save=True)
                    self._outages.observe(arm, review)
                reviews[arm] = path.verdicts[step, proposal.signature, arm]
            self._values.store_failures()
            event = call_event(self._settings, path, proposal, draws, reviews)
            self._tape.add(path.number, "call", event | {"aside": is_parallel})
        if key is not None:
            self._step_of_key[f"{key}"] = step
        yield self._decision(proposal, step)

    def _retried(self, proposal: Proposal, step: int) -> Decision:
        """Return the decision of a call whose key has been seen."""
        if proposal.signature != self._path.calls[step]["signature"]:
            raise KeyReused.in_episode(self.id)
        return self._decision(proposal, step)

    def _replayed_step(self, proposal: Proposal, is_parallel: bool) -> int | None:
        """Return the stored step that this call repeats, or None if it is new.

        Calls from the agent's own thread or task must come in order. Those from others may come in any order, and a
        new one may come among them. If one is never repeated, that shows when the run ends.
        """
        for step in self._steps_to_replay:
            stored = self._path.calls[step]
            if stored["signature"] == proposal.signature:
                # A task's own calls are in order. A thread's need not be, since a pool gives it many jobs.
                if isinstance(caller := _current_caller(), asyncio.Task) and caller in self._new_calls:
                    raise self._divergence(self._new_calls[caller])
                del self._steps_to_replay[step]
                return step
            if not is_parallel and not stored.get("aside"):
                raise self._divergence(proposed(proposal.text))
        if self._values.has_own_to_replay:
            raise self._divergence(proposed(proposal.text))
        self._new_calls.setdefault(_current_caller(), proposed(proposal.text))
        return None

    def _decision(self, proposal: Proposal, step: int) -> Decision:
        """Return what the agent should do. A shared approval is given as control, since some policies drew that."""
        call, arm, arms = self._path.calls[step], self._path.followed[step], self._design.logging_policy.arms
        review = followed_review(self._path, step)
        verdict = verdict_of(review) if review else None
        calls, message = ((), proposal.refusal) if proposal.refusal else apply_verdict(verdict, proposal, self._design)
        return Decision(
            calls,
            message,
            arm,
            call["eligible"],
            call["reason"],
            propensity=float(arm > 0),
            verdict=verdict if arm else None,
            step=step,
            _save_result=partial(self._save_result, proposal, step),
            arm_name=cast(str, arms[arm]) if arms.named else None,
        )

    def _save_result(self, proposal: Proposal, step: int, result: Any, error: bool, proximal: float | None) -> None:
        """Store or check a call's result. As in a live trial, the first is kept, unless a retry replaces an error."""
        had_error = self._errors_by_step.get(step)
        is_first, replaces_error = had_error is None, had_error and not error
        if self.failure or not (is_first or replaces_error):
            return
        self._errors_by_step[step] = error
        cleaned = self._design.redactor.clean_beginning(result, MAX_RESULT_CHARACTERS, proposal.placeholders)
        event = {"step": step, "result": cleaned, "error": error, "proximal": proximal, "retried": bool(had_error)}
        stored = self._path.results.get(step)
        if stored is None or (stored["error"] and (had_error or step == self._step_of_crash)):
            self._tape.add(self._path.number, "result", event)
        elif self._settings.check_results and not (error and stored.get("retried")):
            with self._guard():
                check_result(event, stored, proposal.text)

    def _divergence(self, did: str) -> Diverged:
        if (step := next(iter(self._steps_to_replay), None)) is None:
            return Diverged.at(len(self._path.calls), "remembered a value", did)
        did = next(iter(self._new_calls.values()), did) if did == "ended" else did
        return Diverged.at(step, proposed(self._path.calls[step]["calls"]), did)

    def _stop(self, error: Exception) -> None:
        self.failure = error

    @contextmanager
    def _guard(self, pauses: Pauses = ()) -> Iterator[None]:
        """An error in the block, such as a policy's, is not the agent's, and must not be scored as its crash."""
        if self.failure:
            raise self.failure
        try:
            yield
        except pauses:
            raise
        except Exception as cause:
            self.failure = cause
            raise

    @contextmanager
    def _holding_turn(self) -> Iterator[None]:
        """Release the turn, which the caller has taken, after the block."""
        self._thread_with_turn = threading.current_thread()
        try:
            yield
        finally:
            self._thread_with_turn = None
            self._turn.release()


def _current_caller() -> object:
    return asyncio.current_task() if running_loop() else threading.current_thread()
