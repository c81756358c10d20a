"""The episode that an agent gets for one path. It replays what is stored, and then goes on afresh."""

import asyncio
import inspect
import json
import threading
from collections import Counter
from collections.abc import Awaitable, Callable, Generator, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Self, cast

from ope.errors import InputError, shown
from ope.log.live.paths import Path, Record
from ope.log.live.requests import load_calls
from stepin.branching.deciding import Settings, arms_to_ask, call_event, draw_for_each, followed_review, request_at
from stepin.branching.tape import Tape
from stepin.live.assignment import uniform
from stepin.live.calls import Features, Request, Verdict
from stepin.live.deciding import Proposal, needs_request, propose, with_request
from stepin.live.decision import Decision, apply_verdict
from stepin.live.episode import MAX_RESULT_CHARACTERS, Calls, Episode, checked_outcomes
from stepin.live.meter import METER, Meter
from stepin.live.remembering import Costs, as_json, costs_of
from stepin.live.reviewing import Outages, Pauses, Review
from stepin.live.threads import running_loop

_NOT_REMEMBERED = (
    "The likely cause is something random that is not remembered, such as a model's reply, the time or a new id, or a "
    "sandbox that is not fresh. Pass each such value through episode.remember."
)


Name = tuple[str | None, int]  # of a remembered value: its key, and its number under that key


class Diverged(Exception):
    """A replay did not repeat the run that it was made from."""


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
        self._values_to_replay = set(path.values)
        self._values_begun: Counter[str | None] = Counter()  # by key
        self._step_of_key: dict[str, int] = {}
        self._recorded: set[int] = set()  # the steps whose results this run has given
        self._caller: object = None  # the thread or task in which the agent itself runs
        self._lock, self._async_lock = threading.RLock(), asyncio.Lock()  # A path makes one decision at a time.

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
        key = None if key is None else str(key)
        with self._guard(), self._lock:
            name = key, self._values_begun[key]
            self._values_begun[key] += 1
            if stored := self._path.values.get(name):
                self._values_to_replay.discard(name)
                value = json.loads(stored["value"])  # The agent gets a copy of its own, which it may change.
                return _ready(value) if stored["awaited"] else value
            # One asker may be past the fork before another has caught up, or may have been waiting when it happened.
            if key is None and not self._has_values_to_replay_in_order():
                self._check_replayed("asked for a value that the first run had not")
        meter = Meter()
        with self._making(name, meter):
            made = make()
        if inspect.isawaitable(made):
            return self._await(name, made, costs, meter)
        return self._keep(name, made, costs, meter)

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
        with self._guard(), self._lock:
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
        async with self._async_lock:
            with self._guard():
                steps = self._decide(call, features, key, context, refusal)
                question = next(steps)
                while not isinstance(question, Decision):
                    question = steps.send(await panel.areview(*question, pauses, self._meter()))
                return question

    def finish(self, outcome: float | None = None, **outcomes: float | None) -> bool:
        with self._guard():
            self._check_replayed("ended")
            self.outcomes |= checked_outcomes(outcome, outcomes)
        return True

    async def afinish(self, outcome: float | None = None, **outcomes: float | None) -> bool:
        return self.finish(outcome, **outcomes)

    def close(self, crashed: bool = False) -> None:
        """A path ends when the agent returns."""

    def check_end(self, error: BaseException | None) -> None:
        """Set `failure` if the agent has returned, or raised this `error`, before the replay was over."""
        if self.failure is None and (self._steps_to_replay or self._values_to_replay):
            self.failure = self._divergence("ended" if error is None else f"raised {shown(repr(error), 200)}")

    def _meter(self) -> Meter:
        return Meter(self._design.panel.timeout, self)

    def _decide(
        self, call: Calls, features: Features | None, key: object, context: Any, refusal: str | None
    ) -> Generator[tuple[int, Request] | Decision, Review, None]:
        """Yield each (arm, request) that needs a review, and be sent that. Then yield the decision."""
        design, path, is_parallel = self._design, self._path, _current_caller() != self._caller
        if key is not None and (step := self._step_of_key.get(f"{key}")) is not None:
            yield self._retried(propose(design, call, None, key, None, refusal), step)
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
                    stored = json.loads(review.to_json(partial(design.redactor.clean, known=proposal.placeholders)))
                    verdict = {"step": step, "signature": proposal.signature, "arm": arm, "review": stored}
                    self._tape.add(path.number, "verdict", verdict, save=True)
                    self._outages.observe(arm, review)
                reviews[arm] = path.verdicts[step, proposal.signature, arm]
            self._tape.add(path.number, "call", call_event(self._settings, path, proposal, draws, reviews))
        if key is not None:
            self._step_of_key[f"{key}"] = step
        yield self._decision(proposal, step)

    def _retried(self, proposal: Proposal, step: int) -> Decision:
        """Return the decision of a call whose key has been seen. Only the result of its first try is kept."""
        if proposal.signature != self._path.calls[step]["signature"]:
            raise InputError(f"In episode {shown(self.id)}, this key belongs to another call. Give each call its own.")
        return self._decision(proposal, step)

    def _has_values_to_replay_in_order(self) -> bool:
        return any(key is None for key, _ in self._values_to_replay)

    def _replayed_step(self, proposal: Proposal, is_parallel: bool) -> int | None:
        """Return the stored step that this call repeats, or None if it is new.

        Calls that are made side by side may come in any order, and the fork may lie among them. A new one is then
        allowed, as long as the rest are made before the agent's next turn.
        """
        for step in self._steps_to_replay:
            if self._path.calls[step]["signature"] == proposal.signature:
                del self._steps_to_replay[step]
                return step
            if not is_parallel:
                break
        if not is_parallel or self._has_values_to_replay_in_order():
            raise self._divergence(f"proposed {_calls_text(proposal.text)}")
        return None

    def _decision(self, proposal: Proposal, step: int) -> Decision:
        """Return what the agent should do. A shared approval is given as control, since some policies drew that."""
        call, arm, arms = self._path.calls[step], self._path.followed[step], self._design.logging_policy.arms
        review = followed_review(self._path, step)
        verdict = review and Verdict(**{name: value for name, value in review.items() if name != "status"})
        calls, message = (
            ((), proposal.refusal) if proposal.refusal else apply_verdict(verdict or None, proposal, self._design)
        )
        return Decision(
            calls,
            message,
            arm,
            call["eligible"],
            call["reason"],
            propensity=float(arm > 0),
            verdict=cast(Verdict | None, verdict) if arm else None,
            step=step,
            _save_result=partial(self._save_result, proposal, step),
            arm_name=cast(str, arms[arm]) if arms.named else None,
        )

    def _save_result(self, proposal: Proposal, step: int, result: Any, error: bool, proximal: float | None) -> None:
        if step in self._recorded or self.failure:
            return
        self._recorded.add(step)
        cleaned = self._design.redactor.clean_beginning(result, MAX_RESULT_CHARACTERS, proposal.placeholders)
        if (stored := self._path.results.get(step)) is None:
            self._tape.add(
                self._path.number, "result", {"step": step, "result": cleaned, "error": error, "proximal": proximal}
            )
        elif self._settings.check_results and (json.dumps(cleaned), error) != (
            json.dumps(stored["result"]),
            stored["error"],
        ):
            self.failure = Diverged(
                f"At step {step}, {_calls_text(proposal.text)} gave {_difference(cleaned, stored['result'])}. "
                "The likely cause is a sandbox that is not fresh, or a tool that reads the time, the network or a "
                "random number. Remember what it reads, or if the difference is harmless, pass check_results=False."
            )
            raise self.failure

    @contextmanager
    def _making(self, name: Name, meter: Meter) -> Iterator[None]:
        """Meter the making of a value. If that fails, its retry takes its number, so that a replay finds it first."""
        token = METER.set(meter)
        try:
            yield
        except BaseException:
            with self._lock:
                self._values_begun[name[0]] -= self._values_begun[name[0]] == name[1] + 1
            raise
        finally:
            METER.reset(token)

    async def _await(self, name: Name, making: Awaitable[Any], costs: Costs, meter: Meter) -> Any:
        with self._making(name, meter):
            made = await making
        return self._keep(name, made, costs, meter, awaited=True)

    def _keep(self, name: Name, made: Any, costs: Costs, meter: Meter, awaited: bool = False) -> Any:
        try:  # It has been paid for, so it is stored even if the path has failed meanwhile.
            event: Record = {"key": name[0], "number": name[1], "value": as_json(made), "awaited": awaited}
            event |= {"step": len(self._path.calls), "costs": meter.costs | costs_of(made, costs)}
            self._tape.add(self._path.number, "value", event, save=True)
        except InputError as cause:
            self.failure = cause
            raise
        return json.loads(event["value"])

    def _check_replayed(self, did: str) -> None:
        if self._steps_to_replay or (self._values_to_replay and did == "ended"):
            raise self._divergence(did)

    def _divergence(self, did: str) -> Diverged:
        if (step := next(iter(self._steps_to_replay), None)) is None:
            expected = f"At step {len(self._path.calls)}, the first run remembered a value"
        else:
            expected = f"At step {step}, the first run proposed {_calls_text(self._path.calls[step]['calls'])}"
        return Diverged(f"{expected}, but the replay {did}. {_NOT_REMEMBERED}")

    @contextmanager
    def _guard(self) -> Iterator[None]:
        if self.failure:
            raise self.failure
        try:
            yield
        except (Diverged, InputError) as cause:
            self.failure = cause
            raise


async def _ready(value: Any) -> Any:
    return value


def _current_caller() -> object:
    return asyncio.current_task() if running_loop() else threading.current_thread()


def _calls_text(text: str) -> str:
    return shown("; ".join(f"{call.tool}({json.dumps(call.arguments)})" for call in load_calls(text)), 200)


def _difference(new: Any, old: Any) -> str:
    """Show two results from just before where they first differ."""
    texts = [json.dumps(each, ensure_ascii=False) for each in (new, old)]
    same = next((k for k, (a, b) in enumerate(zip(*texts, strict=False)) if a != b), min(map(len, texts)))
    now, then = (shown(text[max(same - 30, 0) :], 100) for text in texts)
    return f"{now} in the replay, and {then} in the first run"
