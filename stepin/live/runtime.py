"""What the episodes of a trial share within one process."""

from contextlib import suppress
from functools import partial
from typing import Any

from stepin.live import store
from stepin.live.database import Database, LogWriteError, Work
from stepin.live.design import Design
from stepin.live.ledger import Ledger
from stepin.live.reviewing import Outages
from stepin.live.shadows import ShadowQueue
from stepin.live.threads import LoopSemaphore, Pool, running_loop

_AT_ONCE = 16


class Runtime:
    """A trial's design, with its database and its background threads.

    Attributes:
        open_ledgers: Those of the episodes that have not ended. `close` ends them.
        helpers: The threads in which `Episode.adecide` redacts calls and runs the barrier.
        proposing: Limits how many calls are with the helpers, so that a burst does not stall the event loop.
        drawing: Limits how many are queued for the disk, so that no other write has a long queue ahead of it.
    """

    def __init__(self, design: Design, database: Database) -> None:
        self.design, self.database = design, database
        self.outages = Outages(design.panel.fallback)
        self.shadows = ShadowQueue(database, design.panel, self.outages.observe)
        self.helpers = Pool(_AT_ONCE, "helper")
        self.proposing, self.drawing = LoopSemaphore(_AT_ONCE), LoopSemaphore(_AT_ONCE)
        self.open_ledgers: set[Ledger] = set()
        try:  # This connects even if nothing is declared, so that a wrong path is reported now.
            run = database.write if design.lower_is_better else database.read
            run(partial(store.declare_lower_is_better, names=design.lower_is_better))
        except LogWriteError:
            if design.on_log_failure == "raise":
                raise
        database.close()  # A pre-forking server may now fork by any means.

    def write_soon(self, work: Work[Any]) -> None:
        """Write something whose result nobody needs. In a running event loop, it is queued and not waited for."""
        if running_loop():
            self.database.post(work)
            return
        with self.design.handling_log_failure():
            self.database.write(work)

    def close(self, crashed: bool) -> None:
        """End this process's episodes and close the file. After a crash, queued shadow reviews are dropped."""

        def end_all(connection: store.Connection) -> None:
            for ledger in own:
                ledger.end("crashed" if crashed else "closed", {}, ledger.unlogged, connection)

        own = [ledger for ledger in list(self.open_ledgers) if ledger.is_ours()]
        self.open_ledgers.clear()
        try:
            # After a crash, the agent's own error is the one to show.
            with suppress(*([LogWriteError] if crashed else [])), self.design.handling_log_failure():
                if own:
                    self.database.write(end_all)
        finally:
            self.helpers.close(wait=False)
            self.shadows.close(drop=crashed)
            self.database.close()
