"""The database transactions of one episode."""

import hashlib
import json
import os
import socket
import sqlite3
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pandas as pd

from ope.diagnostics import Code
from ope.errors import InputError, LogError, shown, warn
from ope.log.calls import with_call_text
from ope.log.deriving import derived_features
from ope.log.live.requests import load_calls, load_history
from ope.log.live.schema import TRIAL
from stepin.live.assignment import arm_drawn, uniform
from stepin.live.calls import Call, Features, Request, Verdict
from stepin.live.design import Design
from stepin.live.exposure import count_review, enrol, reviews_have_stopped
from stepin.live.outcomes import declare_lower_is_better, find_episode, record_outcomes
from stepin.live.regimes import assign_regime, has_same_regimes, regime_of, save_probabilities
from stepin.live.reviewing import Review
from stepin.live.store import Store

MAX_CHARACTERS = 2**22  # in a call, and in its context
_MAX_RESULT_CHARACTERS = 20_000
_NEXT_STEP = "(SELECT max(step) + 1 FROM decisions WHERE episode = :episode)"
_THIS_ROW = "episode = :episode AND step = :step"


@dataclass(frozen=True)
class Proposal:
    """The calls that an agent proposes at one step, and all that is known of them before the draw.

    Attributes:
        calls: The calls as the agent made them, secrets included.
        text: The redacted calls, as JSON.
        signature: A hash that is equal for equal calls, whatever the order of their arguments.
        placeholders: Each secret in the calls, and the text that stands for it.
        context: The redacted context, as JSON.
        key: A hash of the key that identifies retries, if there is one.
        refusal: The message of the barrier, or of a framework's own approvers, if they refuse the calls.
        features: `tool` and the user's features, without the episode's running counts.
    """

    calls: tuple[Call, ...]
    text: str
    signature: str
    placeholders: dict[str, str]
    context: str
    key: str | None
    refusal: str | None
    features: dict[str, Any]


def propose(
    design: Design, given: Any, features: Features | None, key: object, context: Any, refusal: str | None
) -> Proposal:
    """Check and redact the arguments of `Episode.decide`, and apply the barrier unless there is a `refusal` already."""
    calls = tuple(given) if isinstance(given, (list, tuple)) else (given,)
    if not calls or not all(isinstance(call, Call) for call in calls):
        raise InputError('decide takes a call, as in stepin.Call("look", {"id": 7}), or a list of them.')
    plain = [{"tool": call.tool, "arguments": call.arguments} for call in calls]
    redacted, placeholders = design.redactor.clean_reversibly(plain)
    text = json.dumps(redacted)
    context = json.dumps(design.redactor.clean(context, placeholders))
    if max(len(text), len(context)) > MAX_CHARACTERS:
        raise InputError(f"The call or its context is over the limit of {MAX_CHARACTERS:,} characters. Shorten it.")
    signature = _digest(json.dumps(redacted, sort_keys=True))
    key = None if key is None else _digest(str(key))
    refusal = refusal or design.refusal(calls)
    return Proposal(calls, text, signature, placeholders, context, key, refusal, design.call_features(calls, features))


@dataclass
class Draw:
    """A decision after its arm has been drawn. The defaults describe one that could not be written to disk."""

    proposal: Proposal
    step: int | None = None
    eligible: bool = False
    reason: str = "not logged"
    propensities: Sequence[float] = (1.0,)  # of every arm, control first
    arm: int = 0
    review: Review | None = None  # A refusal by the barrier, or by an earlier block, is stored as a review too.
    is_new: bool = False  # False if a retry was given the stored decision
    request: Request | None = None  # what the reviewer will see, if a review is due
    by_regime: Sequence[Sequence[float]] = ()  # every regime's propensities, on a new decision that they were asked


class Ledger:
    """Reads and writes one episode's rows. Other processes may hold a ledger of the same episode.

    Attributes:
        number: The episode's row in the database, which counts from 1. It is 0 until `open` has succeeded.
        pid: The process that made this ledger. A forked child inherits the ledger, but must not end the episode.
        unlogged: How many decisions could not be written. `end` adds them to the episode's row.
    """

    def __init__(self, store: Store, design: Design, id: str | None, attempt: int | None, task: str | None) -> None:
        self.store, self.design = store, design
        self.id = id or uuid.uuid4().hex
        self.attempt = attempt
        self.number = self.unlogged = 0
        self._task = task
        self._given_id = id
        self.pid = os.getpid()
        self._decisions_seen = 0  # the number of decisions made or retried through this ledger

    def open(self, owned: bool = True) -> None:
        """Find or create the episode's row. If it is `owned`, the death of this process counts as its crash."""
        design = self.design
        owner = ("open", socket.gethostname(), os.getpid()) if owned else ("closed", None, None)
        with self.store.transaction() as connection:
            (place,) = connection.execute("SELECT place FROM trial").fetchone()
            row = find_episode(connection, self.id, self.attempt) or self._insert_episode(connection, place)
            connection.execute(
                "UPDATE episodes SET state = ?, host = ?, pid = ? WHERE number = ?", (*owner, row["number"])
            )
            # An episode can follow only the regime that it began with, and that takes the policies of its design.
            self._same_design = row["phase"] == design.phase or has_same_regimes(connection, row, design.config)
            if design.regimes and self._same_design and row["enrolled"]:
                self._regime = regime_of(connection, row)
        if row["phase"] != design.phase and not row["outcomes"]:
            message = f"Episode {shown(self.id)} began under other settings, and stays in that phase."
            consequence = "" if self._same_design else " The design has changed, so its calls now run unreviewed."
            warn(Code.OTHER_PHASE, message + consequence)
        self.attempt = row["attempt"]
        self._task = row["task"]
        self._enrolled = row["enrolled"]
        # A generated id differs on every run, so the row number takes its place to keep seeded draws reproducible.
        self._draw_key = (place, design.seed, self._given_id or row["number"], self.attempt)
        self.number = row["number"]

    def _insert_episode(self, connection: sqlite3.Connection, place: str) -> sqlite3.Row:
        design, now = self.design, time.time()
        connection.execute("INSERT OR IGNORE INTO phases VALUES (?, ?)", (design.phase, design.config))
        declare_lower_is_better(connection, design.lower_is_better)
        if design.arm_names:
            TRIAL.upgrade(connection)
        attempt = 1 if self.attempt is None else self.attempt
        deadline = design.deadline and now + design.deadline
        replay_order = uniform("replay", place, self.id, attempt)
        row = connection.execute(
            "INSERT INTO episodes (id, attempt, task, phase, enrolled, started, deadline, replay_order, state) "
            "VALUES (?, ?, ?, ?, ?, ?, ?, ?, 'open') RETURNING *",
            (self.id, attempt, self._task, design.phase, enrol(connection, design), now, deadline, replay_order),
        ).fetchone()
        if design.regimes and row["enrolled"]:
            assign_regime(connection, row, design.seed)
        return row

    def draw(self, proposal: Proposal) -> Draw:
        """Return a retry's stored decision, or else decide eligibility, draw an arm and store the new decision.

        The draw, its row and its count against the review budget are one transaction.
        """
        design = self.design
        if not self.number:
            self.open()
        eligible, reason = True, "every call"
        trigger = design.trigger if proposal.refusal is None else None
        if trigger or design.derive:  # These may be slow, so they run outside any transaction.
            with self.store.transaction(write=False) as connection:
                if stored := self._stored_draw(connection, proposal):
                    return stored
                request = self._unstored_request(connection, proposal)
        if design.derive:
            derived = design.redactor.clean(derived_features(design.derive, request), proposal.placeholders)
            proposal = replace(proposal, features=proposal.features | derived)
            request = replace(request, features={**request.features, **derived})
        if trigger:
            answer = trigger(request)
            if not isinstance(answer, tuple):
                answer = answer, "trigger" if answer else "not by the trigger"
            eligible = bool(answer[0])
            reason = design.redactor.clean(str(answer[1]), proposal.placeholders)

        with self.store.transaction() as connection:
            if stored := self._stored_draw(connection, proposal):
                return stored
            step, counts, earlier_block = self._progress(connection, proposal)
            features = counts | proposal.features
            known, block = with_call_text(features | {"step": step}, load_calls(proposal.text)), None
            if proposal.refusal is not None or earlier_block is not None:
                eligible, reason = False, "blocked earlier" if proposal.refusal is None else "barrier"
                block = Review(Verdict("block", proposal.refusal or earlier_block or ""))
            elif not self._enrolled or reviews_have_stopped(connection, design):
                eligible, reason = False, "stopped"
            elif not self._same_design:
                eligible, reason = False, "other design"
            elif design.rule is not None:
                eligible = bool(design.rule.choose(pd.DataFrame([known]))[0])
                reason = "rule" if eligible else "not by the rule"

            propensities = [1.0] + [0.0] * (len(design.logging_policy.arms) - 1)
            by_regime: list[list[float]] = []
            if eligible and not design.dry_run:
                earlier = partial(self._eligible_features, connection)
                if design.regimes:
                    by_regime = design.regimes.probabilities(known, earlier)
                    save_probabilities(connection, self.number, step, by_regime)
                    propensities = by_regime[self._regime]
                else:
                    propensities = design.logging_policy.propensities(known, earlier)
            if arm := arm_drawn(propensities, uniform(*self._draw_key, step)):
                count_review(connection, design)
            connection.execute(
                "INSERT INTO decisions (episode, step, key, signature, eligible, arm, settled_before, made, reason, "
                "chances, features, review, calls, context) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                (
                    *(self.number, step, proposal.key, proposal.signature, eligible, arm, block and step + 1),
                    *(time.time(), reason, json.dumps(propensities), json.dumps(features)),
                    *(block and self._review_json(block, proposal), proposal.text, proposal.context),
                ),
            )
            self._decisions_seen += 1
        return Draw(proposal, step, eligible, reason, propensities, arm, block, is_new=True, by_regime=by_regime)

    def _stored_draw(self, connection: sqlite3.Connection, proposal: Proposal) -> Draw | None:
        """Return the stored decision that this proposal repeats, or None if the proposal is new.

        A repeat is recognized by its key. When a finished episode is run again, calls with no key match by position.
        """
        (finished,) = connection.execute("SELECT outcomes FROM episodes WHERE number = ?", (self.number,)).fetchone()
        if proposal.key is None and not finished:
            return None
        column, value = ("step", self._decisions_seen) if proposal.key is None else ("key", proposal.key)
        query = f"SELECT * FROM decisions WHERE episode = ? AND {column} = ?"
        row = connection.execute(query, (self.number, value)).fetchone()
        if row and row["signature"] == proposal.signature:
            self._decisions_seen += 1
            review = row["review"] and Review.from_json(row["review"])
            propensities = json.loads(row["chances"])
            return Draw(proposal, row["step"], bool(row["eligible"]), row["reason"], propensities, row["arm"], review)
        if finished:
            raise LogError(
                f"Episode {shown(self.id)} has finished, and this call was not part of it. "
                f"To run it again, use trial.episode(id=..., attempt={(self.attempt or 0) + 1})."
            )
        if row:
            raise InputError(f"In episode {shown(self.id)}, this key belongs to another call. Give each call its own.")
        return None

    def _progress(self, connection: sqlite3.Connection, proposal: Proposal) -> tuple[int, dict[str, Any], str | None]:
        """Return the next step, the running counts, and the message of any rest-of-episode block on these calls."""
        step, errors, repeats, reviews, block = connection.execute(
            "SELECT count(*), total(error), total(signature = :signature), total(arm > 0), "
            "max(iif(lasting AND signature = :signature, review, NULL)) FROM decisions WHERE episode = :episode",
            {"episode": self.number, "signature": proposal.signature},
        ).fetchone()
        counts = {"errors": int(errors), "repeats": int(repeats), "reviews": int(reviews)}
        return step, counts, block and json.loads(block)["message"]

    def _unstored_request(self, connection: sqlite3.Connection, proposal: Proposal) -> Request:
        """Return the request that `load_request` would give, for a decision that is not stored yet."""
        step, counts, _ = self._progress(connection, proposal)
        del counts["reviews"]
        features = counts | proposal.features | {"step": step}
        history = load_history(connection, self.number, step)
        return Request(load_calls(proposal.text), features, json.loads(proposal.context), history, self._task)

    def _eligible_features(self, connection: sqlite3.Connection) -> list[Any]:
        """Return the features of each of the episode's eligible decisions so far, in order."""
        query = "SELECT step, features, calls FROM decisions WHERE episode = ? AND eligible ORDER BY step"
        rows = connection.execute(query, (self.number,))
        return [with_call_text(json.loads(own) | {"step": step}, load_calls(calls)) for step, own, calls in rows]

    def _review_json(self, review: Review, proposal: Proposal) -> str:
        return review.to_json(partial(self.design.redactor.clean, known=proposal.placeholders))

    def save_review(self, draw: Draw, review: Review) -> Review:
        """Store a review, and return the one that counts: the first, if a decision was reviewed twice at once."""
        values: dict[str, Any] = {"episode": self.number, "step": draw.step, "lasting": review.verdict.rest_of_episode}
        values["review"] = self._review_json(review, draw.proposal)
        update = f"UPDATE decisions SET review = :review, lasting = :lasting, settled_before = {_NEXT_STEP}"
        with self.store.transaction() as connection:
            if connection.execute(f"{update} WHERE {_THIS_ROW} AND review IS NULL", values).rowcount:
                return review
            (first,) = connection.execute(f"SELECT review FROM decisions WHERE {_THIS_ROW}", values).fetchone()
        return Review.from_json(first)

    def save_result(self, step: int, secrets: dict[str, str], result: Any, error: bool, proximal: float | None) -> None:
        """Store a call's result without the call's `secrets`. It is never overwritten: reviewers may have seen it."""
        result = self.design.redactor.clean(result, secrets)
        text = json.dumps(result)
        if len(text) > _MAX_RESULT_CHARACTERS:
            text = json.dumps((result if isinstance(result, str) else text)[:_MAX_RESULT_CHARACTERS] + "...")
        with self.design.handling_log_failure(), self.store.transaction() as connection:
            connection.execute(
                f"UPDATE decisions SET result = :result, error = :error, proximal = :proximal, "
                f"recorded_before = {_NEXT_STEP} WHERE {_THIS_ROW} AND result IS NULL",
                {"episode": self.number, "step": step, "result": text, "error": error, "proximal": proximal},
            )

    def end(self, state: str, outcomes: dict[str, float]) -> None:
        """Store the episode's final state, "closed" or "crashed", and any outcomes."""
        if not self.number:
            self.open()
        with self.store.transaction() as connection:
            row = connection.execute(
                "UPDATE episodes SET state = ?, unlogged = unlogged + ? WHERE number = ? RETURNING *",
                (state, self.unlogged, self.number),
            ).fetchone()
            record_outcomes(connection, row, outcomes)
        self.unlogged = 0


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:32]
