"""The transactions of one episode."""

import json
import os
import socket
import time
import uuid
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial

from ope.diagnostics import Code
from ope.errors import InputError, LogError, shown, warn
from ope.log.calls import with_call_text
from ope.log.live.requests import load_calls
from ope.log.live.snapshot import is_alive
from stepin.live import store
from stepin.live.assignment import uniform
from stepin.live.calls import Features, Request, Verdict
from stepin.live.deciding import Draw, Proposal, Situation, decide
from stepin.live.design import Design
from stepin.live.limits import enrol, reviews_have_stopped
from stepin.live.outcomes import record_outcomes
from stepin.live.regimes import assign_regime, has_same_regimes
from stepin.live.reviewing import Review
from stepin.live.store import Connection, Row


class Finished(LogError):
    """A new call was proposed in an episode that has its outcome."""


class KeyReused(InputError):
    """A call came with the key of another."""

    @classmethod
    def in_episode(cls, id: str) -> "KeyReused":
        return cls(f"In episode {shown(id)}, this key belongs to another call. Give each call its own.")


@dataclass(frozen=True)
class Entry:
    """A decision as the file has it. The defaults describe one that could not be written."""

    proposal: Proposal
    draw: Draw = Draw("not logged")  # noqa: RUF009 (it is frozen)
    episode: int = 0  # the number of the episode's row
    step: int | None = None
    review: Review | None = None  # A refusal by the barrier, or by an earlier block, is stored as a review too.
    is_new: bool = False  # False if a retry was given the stored decision
    request: Request | None = None  # what the reviewer will see, if a review is due


class Ledger:
    """Reads and writes one episode's rows. Other processes may hold a ledger of the same episode.

    Each method that takes a connection is one job for `Database`. Each finds the episode's row anew, and creates it if
    it is missing, because an earlier job may have failed.

    Attributes:
        pid: The process that runs the episode, or None if that is a client of the decision service. Only its deadline
            can then show that it has gone.
        secrets: For such an episode, those in the calls that were last decided.
        retries_after_result: Whether a key still marks a retry once its call has a result.
        unlogged: How many decisions could not be written, and have yet to be added to the episode's row.
    """

    def __init__(
        self, design: Design, id: str | None, attempt: int | None, task: str | None, is_remote: bool = False
    ) -> None:
        self.design, self.id, self.attempt = design, id or uuid.uuid4().hex, attempt
        self.pid, self.unlogged = None if is_remote else os.getpid(), 0
        self.secrets: list[str] = []
        self.retries_after_result = True
        self._task, self._given_id = task, id
        self._place = ""  # the hash of where the file was created
        self._decisions_seen = 0  # the number of decisions made or retried through this ledger

    def is_ours(self) -> bool:
        """Return whether this process is to end the episode. A forked child is only if its parent has exited."""
        return self.pid is not None and (self.pid == os.getpid() or not is_alive(self.pid))

    def open(self, connection: Connection) -> None:
        """Find or create the episode's row, and record that this process runs it."""
        row = self.row(connection)
        store.mark_open(connection, row["number"], socket.gethostname(), os.getpid())
        if row["phase"] != self.design.phase and not row["outcomes"]:
            message = f"Episode {shown(self.id)} began under other settings, and stays in that phase."
            unreviewed = " The design has changed, so its calls now run unreviewed."
            warn(Code.OTHER_PHASE, message if self._has_same_design(connection, row) else message + unreviewed)

    def request_for(self, proposal: Proposal, connection: Connection) -> Request | None:
        """Return the request that a reviewer of this proposal would get, or None if it repeats a stored decision."""
        row = self.row(connection)
        if self._repeated(connection, row, proposal):
            return None
        step, counts, _ = store.progress(connection, row["number"], proposal.signature)
        del counts["reviews"]
        features = counts | proposal.features | {"step": step}
        history = store.load_history(connection, row["number"], step)
        return Request(load_calls(proposal.text), features, json.loads(proposal.context), history, row["task"])

    def draw(self, proposal: Proposal, connection: Connection) -> Entry:
        """Return a retry's stored decision, or else make and store a new one, and count any review."""
        row = self.row(connection)
        if self.pid != os.getpid() and self.is_ours():
            self.pid = os.getpid()
            store.mark_open(connection, row["number"], socket.gethostname(), os.getpid())
        if stored := self._repeated(connection, row, proposal):
            step, review = stored["step"], stored["review"] and Review.from_json(stored["review"])
            draw = Draw(stored["reason"], bool(stored["eligible"]), json.loads(stored["chances"]), stored["arm"])
        else:
            step, draw, review = self._add_decision(connection, row, proposal)
        self._decisions_seen += 1
        self.secrets = list(proposal.placeholders) if self.pid is None else []
        # The call of a cancelled review never ran, so its retry is reviewed. A fallback would let it through unseen.
        is_due = draw.arm and (review is None or review.status == "cancelled") and self.design.panel.reviewers
        request = store.load_request(connection, row["number"], step) if is_due else None
        return Entry(proposal, draw, row["number"], step, review, not stored, request)

    def save_review(self, entry: Entry, review: Review, connection: Connection) -> Review:
        """Store a review, and return the one that counts: the first, if a decision was reviewed twice at once."""
        assert entry.step is not None
        if entry.review:  # It was cancelled, and what it cost was still spent.
            costs = Counter(entry.review.verdict.costs)
            costs.update(review.verdict.costs)
            review = replace(review, verdict=replace(review.verdict, costs=dict(costs)))
        text = self._review_json(review, entry.proposal)
        first = store.save_review(connection, entry.episode, entry.step, text, review.verdict.rest_of_episode)
        return review if first is None else Review.from_json(first)

    def end(self, state: str, outcomes: dict[str, float], unlogged: int, connection: Connection) -> None:
        """Store the episode's final state, "closed" or "crashed", and any outcomes."""
        row = self.row(connection)
        store.mark_ended(connection, row["number"], state, unlogged)
        record_outcomes(connection, row, outcomes)

    def row(self, connection: Connection) -> Row:
        """Return the episode's row, which is added if there is none."""
        row = store.find_episode(connection, self.id, self.attempt) or self._add_episode(connection)
        self.attempt = row["attempt"]
        return row

    def _add_episode(self, connection: Connection) -> Row:
        design, now = self.design, time.time()
        store.add_phase(connection, design.phase, design.config)
        store.declare_lower_is_better(connection, design.lower_is_better)
        if design.arm_names:
            store.upgrade_for_regimes(connection)
        attempt = 1 if self.attempt is None else self.attempt
        row = store.add_episode(
            connection,
            id=self.id,
            attempt=attempt,
            task=self._task,
            phase=design.phase,
            enrolled=enrol(connection, design),
            started=now,
            deadline=design.deadline and now + design.deadline,
            replay_order=uniform("replay", store.place(connection), self.id, attempt),
            state="open",
            host=None if self.pid is None else socket.gethostname(),
            pid=self.pid,
        )
        if design.regimes and row["enrolled"]:
            assign_regime(connection, row, design.seed)
        return row

    def _add_decision(self, connection: Connection, row: Row, proposal: Proposal) -> tuple[int, Draw, Review | None]:
        design, episode = self.design, row["number"]
        situation = self._situation(connection, row, proposal)
        # A generated id differs on every run, so the row number takes its place to keep seeded draws reproducible.
        self._place = self._place or store.place(connection)
        key = self._place, design.seed, self._given_id or episode, self.attempt, situation.step
        draw = decide(design, proposal, situation, uniform(*key))
        block = None if draw.block is None else Review(Verdict("block", draw.block))
        store.add_decision(
            connection,
            episode=episode,
            step=situation.step,
            key=proposal.key,
            signature=proposal.signature,
            eligible=draw.eligible,
            reason=draw.reason,
            arm=draw.arm,
            chances=json.dumps(draw.propensities),
            features=json.dumps(situation.counts | proposal.features),
            review=block and self._review_json(block, proposal),
            settled_before=block and situation.step + 1,
            calls=proposal.text,
            context=proposal.context,
        )
        if draw.by_regime:
            store.save_regime_probabilities(connection, episode, situation.step, draw.by_regime)
        if draw.arm:
            store.count_review(connection, design.plan_key)
        return situation.step, draw, block

    def _situation(self, connection: Connection, row: Row, proposal: Proposal) -> Situation:
        def earlier() -> list[Features]:
            decisions = store.eligible_decisions(connection, row["number"])
            return [with_call_text(json.loads(own) | {"step": at}, load_calls(calls)) for at, own, calls in decisions]

        not_randomized = regime = None
        if not row["enrolled"] or reviews_have_stopped(connection, self.design):
            not_randomized = "stopped"
        elif not self._has_same_design(connection, row):
            not_randomized = "other design"
        elif self.design.regimes:
            regime = store.regime_of(connection, row["number"])
        step, counts, earlier_block = store.progress(connection, row["number"], proposal.signature)
        return Situation(step, counts, earlier_block, not_randomized, regime, earlier)

    def _has_same_design(self, connection: Connection, row: Row) -> bool:
        """An episode can follow only the regime that it began with, and that takes the policies of its design."""
        return row["phase"] == self.design.phase or has_same_regimes(connection, row, self.design.config)

    def _repeated(self, connection: Connection, row: Row, proposal: Proposal) -> Row | None:
        """Return the stored decision that this proposal repeats, or None if the proposal is new.

        A repeat is recognized by its key. When a finished episode is run again, calls with no key match by position.
        """
        if proposal.key is not None:
            stored = store.decision_with_key(connection, row["number"], proposal.key)
        else:
            is_rerun = row["outcomes"] and self.pid is not None  # The service cannot know a client's position.
            stored = store.decision_at(connection, row["number"], self._decisions_seen) if is_rerun else None
        is_spent = stored and stored["result"] is not None and not self.retries_after_result
        if stored and stored["signature"] == proposal.signature and not is_spent:
            return stored
        if row["outcomes"]:
            raise Finished(
                f"Episode {shown(self.id)} has finished, and this call was not part of it. "
                f"To run it again, give the same id with attempt={row['attempt'] + 1}."
            )
        if stored:
            raise KeyReused.in_episode(self.id)
        return None

    def _review_json(self, review: Review, proposal: Proposal) -> str:
        return review.to_json(partial(self.design.redactor.clean, known=proposal.placeholders))
