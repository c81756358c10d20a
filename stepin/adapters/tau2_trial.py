"""Playing a list of tasks in a live trial, side by side, and resuming it."""

import sys
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing, nullcontext
from pathlib import Path

from ope.diagnostics import Code
from ope.errors import LogError, shown, warn
from stepin.live.database import Database
from stepin.live.episode import Episode
from stepin.live.threads import in_thread
from stepin.live.trial import Trial
from stepin.progress import progress_bar

_HOPELESS = 20  # If this many episodes fail before any succeeds, the run stops, and does not pay for the rest.


def play_trial(
    trial: Trial,
    path: Path,
    play: Callable[[Episode], None],
    tasks: Sequence[str],
    repeats: int,
    jobs: int,
    progress: bool | None,
) -> None:
    """Play each episode that has no outcome yet. One that was interrupted stays in the log, and gets a new attempt."""

    def play_one(name: str) -> None:
        with trial.episode(planned[name], id=name, attempt=attempts.get(name, 0) + 1) as episode:
            play(episode)

    planned = {f"{task}/{repeat}": task for repeat in range(repeats) for task in tasks}
    attempts, finished = _stored(path, trial.phase)
    due = [name for name in reversed(planned) if name not in finished]
    done = len(planned) - len(due)
    running: set[Future[None]] = set()
    errors: list[BaseException] = []
    is_shown = sys.stderr.isatty() if progress is None else progress
    with progress_bar("episodes") if is_shown else nullcontext(_show_nothing) as show:
        show(done, len(planned))
        while due or running:
            while due and len(running) < jobs:
                running.add(in_thread(play_one, due.pop()))
            ended, running = wait(running, return_when=FIRST_COMPLETED)
            errors += [error for each in ended if (error := each.exception())]
            done += len(ended)
            show(done, len(planned), f"{len(errors):,} have failed." if errors else "")
            if len(errors) == done >= _HOPELESS:
                due.clear()
    if len(errors) == done:
        raise LogError(f"{path}: all {done:,} episodes failed. The first raised {shown(repr(errors[0]), 500)}")
    if errors:
        message = f"{len(errors):,} episodes failed, and running this again will retry them."
        warn(Code.MISSING_OUTCOMES, f"{message} The first raised {shown(repr(errors[0]), 500)}")


def _show_nothing(*_: object) -> None:
    pass


def _stored(path: Path, phase: str) -> tuple[dict[str, int], set[str]]:
    """Return each episode's latest attempt, and the episodes that have an outcome."""
    query = "SELECT id, attempt, phase, outcomes FROM episodes ORDER BY attempt"
    with closing(Database(path)) as database:
        rows = database.read(lambda connection: connection.execute(query).fetchall())
    if any(row["phase"] != phase for row in rows):
        raise LogError(f"{path}: was begun with other settings. Give the same ones to resume it, or another folder.")
    return {row["id"]: row["attempt"] for row in rows}, {row["id"] for row in rows if row["outcomes"]}
