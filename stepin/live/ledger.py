"""The transactions of one episode."""

import hashlib
import json
import os
import socket
import sqlite3
import time
import uuid
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd

from ope.diagnostics import Code
from ope.errors import InputError, LogError, shown, warn
from stepin.live.assignment import drawn, uniform
from stepin.live.calls import Call, Request, Verdict
from stepin.live.design import Design
from stepin.live.exposure import enrol, out_of_reviews, spend_review
from stepin.live.outcomes import declare_lower_is_better, find_episode, record_outcomes
from stepin.live.requests import calls_from, history_before, request_at
from stepin.live.reviewing import Review
from stepin.live.store import Store

MAX_CHARACTERS = 2**22  # of a call, or of its context
_MOST_RESULT = 20_000
_NEXT_STEP = "(SELECT max(step) + 1 FROM decisions WHERE episode = :episode)"
_THIS = "episode = :episode AND step = :step"


@dataclass(frozen=True)
class Proposal:
    """Calls as they will be stored, with what is known of them before the coin."""

    calls: tuple[Call, ...]
    text: str
    marks: dict[str, str]  # each secret in the calls, and what stands for it
    context: str
    key: str | None

    @classmethod
    def of(cls, design: Design, calls: tuple[Call, ...], context: Any, key: object) -> "Proposal":
        if not calls or not all(isinstance(call, Call) for call in calls):
            raise InputError('decide takes a call, as in stepin.Call("look", {"id": 7}), or a list of them.')
        cleaned, marks = design.redactor.numbered([{"tool": call.tool, "arguments": call.arguments} for call in calls])
        texts = json.dumps(cleaned), json.dumps(design.redactor.clean(context, marks))
        if max(map(len, texts)) > MAX_CHARACTERS:
            raise InputError(f"The call or its context is over the limit of {MAX_CHARACTERS:,} characters. Shorten it.")
        hashed = None if key is None else hashlib.sha256(str(key).encode(errors="replace")).hexdigest()[:32]
        return cls(calls, texts[0], marks, texts[1], hashed)

    @cached_property
    def signature(self) -> str:
        return hashlib.sha256(json.dumps(json.loads(self.text), sort_keys=True).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class Entry:
    """A decision that is on disk."""

    step: int
    eligible: bool
    reason: str
    chances: list[float]
    arm: int
    review: Review | None  # also what the barrier, or an earlier block, ruled
    is_new: bool


class Ledger:
    def __init__(
        self, store: Store, design: Design, seed: int, name: str | None, attempt: int | None, task: str | None
    ) -> None:
        self._store, self._design, self._seed, self._task = store, design, seed, task
        self._named, self.id, self.attempt = name is not None, name or uuid.uuid4().hex, attempt
        self.number: int | None = None
        self.unlogged, self._pid = 0, os.getpid()
        self._met = 0  # decisions that this handle has made or been given back
        self._enrolled, self._coin_key = True, list[object]()

    @property
    def opened_here(self) -> bool:
        """False in a forked process."""
        return self._pid == os.getpid()

    def open(self, owned: bool = True) -> None:
        """`owned` says that this process runs the episode, so that its death is the episode's crash."""
        design, now = self._design, time.time()
        with self._store.transaction() as connection:
            place = connection.execute("SELECT place FROM trial").fetchone()[0]
            owner = ("open", socket.gethostname(), os.getpid()) if owned else ("closed", None, None)
            if (row := find_episode(connection, self.id, self.attempt)) is None:
                attempt, deadline = (
                    1 if self.attempt is None else self.attempt,
                    design.deadline and now + design.deadline,
                )
                connection.execute("INSERT OR IGNORE INTO phases VALUES (?, ?)", (design.phase, design.config))
                declare_lower_is_better(connection, design.lower_is_better)
                row = connection.execute(
                    "INSERT INTO episodes (id, attempt, task, phase, enrolled, started, deadline, state, host, pid, "
                    "replay_order) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?) RETURNING *",
                    (
                        self.id,
                        attempt,
                        self._task,
                        design.phase,
                        enrol(connection, design),
                        now,
                        deadline,
                        *owner,
                        uniform("replay", place, self.id, attempt),
                    ),
                ).fetchone()
            else:
                connection.execute(
                    "UPDATE episodes SET state = ?, host = ?, pid = ? WHERE number = ?", (*owner, row["number"])
                )
        if row["phase"] != design.phase and not row["outcomes"]:
            warn(
                Code.OTHER_PHASE,
                f"Episode {shown(self.id)} began under another configuration, and stays in that phase.",
            )
        self.number, self.attempt, self._task, self._enrolled = (
            row["number"],
            row["attempt"],
            row["task"],
            row["enrolled"],
        )
        self._coin_key = [place, self._seed, self.id if self._named else self.number, self.attempt]

    def preview(self, proposal: Proposal, features: dict[str, Any]) -> Entry | Request:
        """The decision if it has been made; if not, what a trigger may see."""
        with self._store.transaction(write=False) as connection:
            if (entry := self._earlier(connection, proposal)) is not None:
                return entry
            step, counts, _ = self._so_far(connection, proposal)
            del counts["reviews"]
            assert self.number is not None
            history = history_before(connection, self.number, step)
        calls, context = calls_from(json.loads(proposal.text)), json.loads(proposal.context)
        return Request(calls, counts | features | {"step": step}, context, history, self._task)

    def draw(
        self, proposal: Proposal, features: dict[str, Any], refusal: str | None, triggered: tuple[bool, str]
    ) -> Entry:
        """The coin, its record and its share of the budget are one transaction."""
        design = self._design
        with self._store.transaction() as connection:
            if (entry := self._earlier(connection, proposal)) is not None:
                return entry
            step, counts, blocked = self._so_far(connection, proposal)
            features, ruling, chances = counts | features, None, [1.0] + [0.0] * (design.odds.arms - 1)
            if refusal is not None or blocked is not None:
                eligible, reason = False, "blocked earlier" if refusal is None else "barrier"
                ruling = Review(Verdict("block", refusal or blocked or ""))
            else:
                eligible, reason = self._eligibility(connection, features | {"step": step}, triggered)
            if eligible and not design.dry_run:
                chances = design.odds.chances(features | {"step": step}, lambda: self._eligible_so_far(connection))
            arm = drawn(chances, uniform(*self._coin_key, step))
            if arm:
                spend_review(connection, design)
            connection.execute(
                "INSERT INTO decisions (episode, step, key, signature, eligible, arm, settled_before, made, reason, "
                "chances, features, review, calls, context) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                (
                    *(self.number, step, proposal.key, proposal.signature, eligible, arm, ruling and step + 1),
                    *(time.time(), reason, json.dumps(chances), json.dumps(features)),
                    *(ruling and self._stored(ruling, proposal), proposal.text, proposal.context),
                ),
            )
            self._met += 1
        return Entry(step, eligible, reason, chances, arm, ruling, True)

    def _earlier(self, connection: sqlite3.Connection, proposal: Proposal) -> Entry | None:
        """The decision under this key. A finished episode that is run again may also repeat its calls in order."""
        finished = connection.execute("SELECT outcomes FROM episodes WHERE number = ?", (self.number,)).fetchone()[0]
        if proposal.key is None and not finished:
            return None
        column, value = ("step", self._met) if proposal.key is None else ("key", proposal.key)
        row = connection.execute(
            f"SELECT * FROM decisions WHERE episode = ? AND {column} = ?", (self.number, value)
        ).fetchone()
        if row is None or row["signature"] != proposal.signature:
            if finished:
                raise LogError(
                    f"Episode {shown(self.id)} has finished, and this call was not part of it. "
                    f"To run it again, use trial.episode(id=..., attempt={(self.attempt or 0) + 1})."
                )
            if row is not None:
                raise InputError(
                    f"In episode {shown(self.id)}, this key belongs to another call. Give each call its own."
                )
            return None
        self._met += 1
        review = row["review"] and Review.restored(json.loads(row["review"]))
        return Entry(
            row["step"], bool(row["eligible"]), row["reason"], json.loads(row["chances"]), row["arm"], review, False
        )

    def _so_far(self, connection: sqlite3.Connection, proposal: Proposal) -> tuple[int, dict[str, Any], str | None]:
        """The step, the common features, and the message of any lasting block on these calls."""
        step, errors, repeats, reviews, block = connection.execute(
            "SELECT count(*), total(error), total(signature = :signature), total(arm > 0), "
            "max(iif(lasting AND signature = :signature, review, NULL)) FROM decisions WHERE episode = :episode",
            {"episode": self.number, "signature": proposal.signature},
        ).fetchone()
        counts = {"errors": int(errors), "repeats": int(repeats), "reviews": int(reviews)}
        return step, counts, block and json.loads(block)["message"]

    def _eligibility(
        self, connection: sqlite3.Connection, features: dict[str, Any], triggered: tuple[bool, str]
    ) -> tuple[bool, str]:
        design = self._design
        if not self._enrolled or out_of_reviews(connection, design):
            return False, "stopped"
        if design.rule is None:
            return triggered
        holds = bool(design.rule.arms(pd.DataFrame([features]))[0])
        return holds, "rule" if holds else "not by the rule"

    def _eligible_so_far(self, connection: sqlite3.Connection) -> list[Any]:
        query = "SELECT step, features FROM decisions WHERE episode = ? AND eligible ORDER BY step"
        return [json.loads(features) | {"step": step} for step, features in connection.execute(query, (self.number,))]

    def _stored(self, review: Review, proposal: Proposal) -> str:
        return json.dumps(review.stored(lambda value: self._design.redactor.clean(value, proposal.marks)))

    def request(self, step: int) -> Request:
        with self._store.transaction(write=False) as connection:
            assert self.number is not None
            return request_at(connection, self.number, step)

    def settle(self, step: int, review: Review, proposal: Proposal) -> Review:
        """If the same decision was reviewed twice at once, the first verdict stands."""
        values: dict[str, Any] = {"episode": self.number, "step": step, "lasting": review.verdict.rest_of_episode}
        with self._store.transaction() as connection:
            change = f"review = :review, lasting = :lasting, settled_before = {_NEXT_STEP}"
            values["review"] = self._stored(review, proposal)
            if connection.execute(f"UPDATE decisions SET {change} WHERE {_THIS} AND review IS NULL", values).rowcount:
                return review
            return Review.restored(
                json.loads(connection.execute(f"SELECT review FROM decisions WHERE {_THIS}", values).fetchone()[0])
            )

    def record(self, step: int, result: Any, error: bool, proximal: float | None, secrets: dict[str, str]) -> None:
        """Once only, since later requests have seen it."""
        text = json.dumps(cleaned := self._design.redactor.clean(result, secrets))
        if len(text) > _MOST_RESULT:
            text = json.dumps((cleaned if isinstance(cleaned, str) else text)[:_MOST_RESULT] + "...")
        with self._store.transaction() as connection:
            connection.execute(
                f"UPDATE decisions SET result = :result, error = :error, proximal = :proximal, "
                f"recorded_before = {_NEXT_STEP} WHERE {_THIS} AND result IS NULL",
                {"episode": self.number, "step": step, "result": text, "error": error, "proximal": proximal},
            )

    def end(self, state: str, outcomes: dict[str, float]) -> None:
        with self._store.transaction() as connection:
            row = connection.execute(
                "UPDATE episodes SET state = ?, unlogged = unlogged + ? WHERE number = ? RETURNING *",
                (state, self.unlogged, self.number),
            ).fetchone()
            record_outcomes(connection, row, outcomes)
        self.unlogged = 0
