"""A trial's episodes that run in other processes, which the decision service hears from one request at a time.

All that matters is in the file, so a service that is killed and started again goes on where it was.

A call is *unlogged* if it ran, or was withheld, with no stored decision. Whoever notices one counts it: `decide` when
the file cannot be written, `record_call` when a result has no decision, and a client, whose total comes with `finish`.
"""

import asyncio
import json
from collections import Counter, OrderedDict
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ope.errors import LogError, shown
from stepin.live import store
from stepin.live.calls import Call, Features
from stepin.live.deciding import MAX_CHARACTERS, key_digest
from stepin.live.decision import Decision
from stepin.live.episode import MAX_RESULT_CHARACTERS
from stepin.live.ledger import Ledger
from stepin.live.live_episode import LiveEpisode
from stepin.live.outcome_tables import Outcomes, record_table
from stepin.live.outcomes import as_text, episode_id, record_outcomes
from stepin.live.plain import beginning
from stepin.live.trial import Trial

_MAX_CALLS_WITH_SECRETS = 10_000  # whose results are awaited
_NEVER_ENTERED: ContextVar[Any] = ContextVar("episodes")  # No remote episode is used in a `with` block.


class NotFound(LogError):
    """The trial has no such episode or step."""


@dataclass(frozen=True)
class Name:
    """Which episode a request is about. `task` counts only at its start, and an `attempt` of None is the latest."""

    id: str
    attempt: int | None = None
    task: str | None = None


class RemoteEpisodes:
    """Decides and records for any episode of a trial, from within one event loop. Each answer is on disk first."""

    def __init__(self, trial: Trial) -> None:
        self._runtime = trial._runtime
        self.design, self.database = self._runtime.design, self._runtime.database
        self._turns = _Turns()
        self._unwritten: Counter[str] = Counter()  # by episode, the unlogged calls that the file has yet to be told of
        # A tool's result may repeat a secret of its arguments, which only this can recognize. None may go to disk.
        self._secrets: OrderedDict[tuple[str, int | None], list[str]] = OrderedDict()

    async def start(self, name: Name) -> int:
        """Enrol the episode if it is new, and return its attempt. One that has an outcome is started again."""

        def work(connection: store.Connection) -> int:
            row = self._ledger(name).row(connection)
            if row["outcomes"]:
                row = self._ledger(replace(name, attempt=row["attempt"] + 1)).row(connection)
            return row["attempt"]

        return await self.database.awrite(work)

    async def decide(
        self,
        name: Name,
        calls: Sequence[Call],
        features: Features | None,
        key: str | None,
        is_hook: bool = False,
        **options: Any,
    ) -> Decision:
        """Return the decision. `options` are those of `Episode.decide`.

        A hook's key is a model's call id, which may be used again. So once a call has its result, it is not retried.
        """
        ledger = self._ledger(name)
        ledger.retries_after_result = not is_hook
        episode = LiveEpisode(self._runtime, ledger, _NEVER_ENTERED, name.task)
        # A retry that arrives during the review waits for it, and does not pay for another.
        async with self._turns.take(object() if key is None else (ledger.id, key)):
            decision = await episode.adecide(calls, features, key=key, **options)
        if ledger.unlogged and not is_hook:  # A hook's call is counted when its result comes.
            self._unwritten[ledger.id] += ledger.unlogged
        if decision.calls and ledger.secrets:
            self._secrets[ledger.id, decision.step] = ledger.secrets
            if len(self._secrets) > _MAX_CALLS_WITH_SECRETS:
                self._secrets.popitem(last=False)
        return decision

    async def record(self, name: Name, step: int, result: Any, error: bool, proximal: float | None) -> bool:
        """Store the result of the call at this step, and return False if an earlier one is kept in its place."""
        id = episode_id(name.id)
        text = await self._result_text(result, self._secrets.get((id, step), ()))

        def work(connection: store.Connection) -> bool:
            row = self._existing(connection, name)
            if store.decision_at(connection, row["number"], step) is None:
                raise NotFound(f"Episode {shown(id)} has no step {step}. Give the step that /v1/decide answered with.")
            return store.save_result(connection, row["number"], step, text, error, proximal, is_retry=True)

        return await self.database.awrite(work)

    async def record_call(self, name: Name, call: Call, key: str | None, result: Any, error: bool) -> None:
        """Store the result of a call that has run, and whose step is not known.

        It belongs to the decision with this key, or else to the oldest that allowed such a call and has no result. If
        there is none, the call ran with no decision that allowed it, and is counted as unlogged.
        """
        ledger, redactor = self._ledger(name), self.design.redactor
        cleaning = partial(redactor.clean_reversibly, [beginning(call.arguments, MAX_CHARACTERS)[0]])
        (arguments,), secrets = await asyncio.wrap_future(self._runtime.helpers.submit(cleaning))
        text, ran = await self._result_text(result, secrets), Call(redactor.clean(call.tool), arguments)

        def work(connection: store.Connection) -> None:
            episode = ledger.row(connection)["number"]
            keyed = None if key is None else store.decision_with_key(connection, episode, key_digest(key))
            is_reviewed = bool(self.design.panel.reviewers)
            allowed = {
                row["step"]: each
                for row in store.decisions_without_result(connection, episode)
                if (each := _allowed_call(row, is_reviewed))
            }
            steps = [keyed["step"]] if keyed and keyed["step"] in allowed else []
            steps += [step for step, each in allowed.items() if each == ran]
            if steps:
                store.save_result(connection, episode, steps[0], text, error, None, is_retry=False)
            elif not (keyed and keyed["result"]):  # Otherwise the event has come twice.
                store.count_unlogged(connection, episode)

        await self.database.awrite(work)

    async def finish(self, name: Name, outcomes: dict[str, float], crashed: bool, unlogged: int) -> dict[str, bool]:
        """End the episode. Returns whether any outcome was `recorded`, and whether the episode had to be `added`.

        `unlogged` is the client's total of the calls that it could not ask about, so a retry adds none.
        """
        ledger = self._ledger(name)
        unlogged += self._unwritten[ledger.id]

        def work(connection: store.Connection) -> dict[str, bool]:
            added = store.find_episode(connection, ledger.id, name.attempt) is None
            row = ledger.row(connection)
            state = "crashed" if crashed or row["state"] == "crashed" else "closed"
            store.mark_ended(connection, row["number"], state, max(unlogged - row["unlogged"], 0))
            return {"recorded": record_outcomes(connection, row, outcomes), "added": added}

        finished = await self.database.awrite(work)
        del self._unwritten[ledger.id]
        return finished

    async def finish_many(self, rows: Outcomes, adding: bool) -> dict[str, int]:
        """Store late outcomes, as `stepin finish` does in a file."""
        rows = [row._replace(task=self._task(row.task)) for row in rows]
        return await self.database.awrite(partial(record_table, rows, adding))

    async def missing_keys(self, name: Name, keys: Sequence[str]) -> int | None:
        """Count the keys that no attempt of the episode has decided. Returns None if it is unknown and has no keys."""

        def work(connection: store.Connection) -> int | None:
            if store.find_episode(connection, id := episode_id(name.id), None) is None and not keys:
                return None
            return len(set(map(key_digest, keys)) - store.keys_of(connection, id))

        return await self.database.awrite(work)

    def _ledger(self, name: Name) -> Ledger:
        return Ledger(self.design, episode_id(name.id), name.attempt, self._task(name.task), is_remote=True)

    def _task(self, task: str | None) -> str | None:
        return None if task is None else self.design.redactor.clean(as_text(task))

    def _existing(self, connection: store.Connection, name: Name) -> store.Row:
        if (row := store.find_episode(connection, episode_id(name.id), name.attempt)) is None:
            raise NotFound(f"The trial has no episode {shown(name.id)}. An episode starts with its first decision.")
        return row

    async def _result_text(self, result: Any, secrets: Any) -> str:
        clean = partial(self.design.redactor.clean_beginning, result, MAX_RESULT_CHARACTERS, secrets)
        return json.dumps(await asyncio.wrap_future(self._runtime.helpers.submit(clean)))


def _allowed_call(decision: store.Row, is_reviewed: bool) -> Call | None:
    """Return the redacted call that a stored decision let run, or None if it has let none."""
    proposed, review = json.loads(decision["calls"])[0], json.loads(decision["review"] or "null")
    if review is None:
        return None if decision["arm"] and is_reviewed else Call(**proposed)
    if review["kind"] == "replace":
        return Call(proposed["tool"], review["arguments"][0])
    return Call(**proposed) if review["kind"] == "approve" else None


class _Turns:
    """A lock for each key, which exists only while it is wanted."""

    def __init__(self) -> None:
        self._locks: dict[object, asyncio.Lock] = {}
        self._wanting: Counter[object] = Counter()

    @asynccontextmanager
    async def take(self, key: object) -> AsyncIterator[None]:
        self._wanting[key] += 1
        try:
            async with self._locks.setdefault(key, asyncio.Lock()):
                yield
        finally:
            self._wanting[key] -= 1
            if not self._wanting[key]:
                del self._wanting[key], self._locks[key]
