"""A trial while it runs in one process. `Trial`, its decorator and the adapters all work through this."""

import os
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from ope.diagnostics import Code
from ope.errors import InputError, shown, warn
from stepin.live.calls import Call
from stepin.live.decision import Decision
from stepin.live.design import Design
from stepin.live.episode import Episode
from stepin.live.exposure import check_stop_conditions
from stepin.live.ledger import Ledger
from stepin.live.outcomes import as_text, declare_lower_is_better, episode_id
from stepin.live.reviewing import Pauses
from stepin.live.shadows import ShadowQueue
from stepin.live.store import LogWriteError, Store

_OPEN_AN_EPISODE = "Run the agent inside `with trial.episode():`, and give threads a copy of that context."


class Runtime:
    """Opens a trial's episodes, sends each call to the current one, and closes them at the end."""

    def __init__(self, design: Design, store: Store) -> None:
        self.design, self.store = design, store
        self._shadows = ShadowQueue(store, design.panel)
        # The episodes whose `with` blocks enclose the running code, innermost last.
        self._entered: ContextVar[tuple[Episode, ...]] = ContextVar("episodes", default=())
        self._owned: set[Episode] = set()  # the episodes that this process must end when the trial closes
        self._warned_of_no_episode = False
        try:  # This connects even if nothing is declared, so that a wrong path is reported now.
            with store.transaction(write=bool(design.lower_is_better)) as connection:
                declare_lower_is_better(connection, design.lower_is_better)
        except LogWriteError:
            if design.on_log_failure == "raise":
                raise

    def open_episode(self, task: object, id: object, attempt: int | None = None, owned: bool = True) -> Episode:
        """Start or reopen an episode. `owned` means that this process runs it, and so must close it."""
        design = self.design
        if not (design.panel.reviewers or design.dry_run or design.arm_names):
            raise InputError("This trial has no reviewer. Give it one, or use dry_run=True to count eligible calls.")
        if attempt is not None and not (isinstance(attempt, int) and 0 <= attempt < 2**31):
            raise InputError(f"attempt is {shown(attempt)}, but must be a whole number, such as 2.")
        label = None if task is None else design.redactor.clean(as_text(task))
        ledger = Ledger(self.store, design, None if id is None else episode_id(id), attempt, label)
        with design.handling_log_failure():
            check_stop_conditions(self.store, design)
            ledger.open(owned)
        episode = Episode(ledger, self._shadows, self._entered, self._owned)
        if owned:
            self._owned.add(episode)
        return episode

    def decide(self, call: Call, key: object, context: Any = None, pauses: Pauses = ()) -> Decision:
        """Return the decision on a call, made in the episode whose `with` block is open here."""
        if episode := self._current_episode(pauses):
            return episode.decide(call, key=key, context=context)
        return self.decide_outside_episode(call)

    async def adecide(self, call: Call, key: object, context: Any = None, pauses: Pauses = ()) -> Decision:
        """Do the same as `decide`, without blocking the event loop."""
        if episode := self._current_episode(pauses):
            return await episode.adecide(call, key=key, context=context)
        return self.decide_outside_episode(call)

    async def adecide_after_approvers(
        self, episode: Episode, call: Call, key: object, context: Any, refusal: str | None
    ) -> Decision:
        """Return the decision on a call that the framework's approvers have seen. Their refusal acts as a barrier."""
        return await episode._adecide(call, None, key, context, refusal)

    def decide_outside_episode(self, call: Call, fix: str = _OPEN_AN_EPISODE) -> Decision:
        """Apply only the barrier to a call that has no episode, and count the call. The first one warns, with `fix`."""
        refusal = self.design.refusal((call,))
        with suppress(LogWriteError), self.store.transaction() as connection:
            connection.execute("UPDATE trial SET strays = strays + 1")
        if not self._warned_of_no_episode:
            self._warned_of_no_episode = True
            message = f"{shown(call.tool)} was called outside any episode, so it was not randomized. {fix}"
            warn(Code.CALL_OUTSIDE_EPISODE, message)
        return Decision(() if refusal else (call,), refusal, reason="no episode")

    def end_episode(self, episode: Episode, crashed: bool) -> None:
        """Mark an episode as closed or crashed, without giving it an outcome."""
        episode._end({}, crashed)

    def close(self, crashed: bool) -> None:
        """End this process's episodes and close the file. After a crash, queued shadow reviews are dropped."""
        try:
            for episode in list(self._owned):
                if episode._ledger.pid == os.getpid():
                    episode._end({}, crashed)
        except LogWriteError:
            if not crashed:  # After a crash, the agent's own error is the one to show.
                raise
        finally:
            self._owned.clear()
            self._shadows.close(wait=not crashed)
            self.store.close()

    def _current_episode(self, pauses: Pauses) -> Episode | None:
        """Return the episode of the innermost `with` block, after telling it which exceptions are pauses."""
        if not (entered := self._entered.get()):
            return None
        entered[-1]._pauses = pauses
        return entered[-1]
