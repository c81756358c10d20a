"""Showing the progress of a long run on standard error."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext


@contextmanager
def progress_bar(unit: str = "jobs") -> Iterator[Callable[..., None]]:
    """Yield a function of (done, total, details) that draws a bar on a terminal, and elsewhere prints every 10%."""
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    from ope.errors import printable

    tenths_reported: set[int] = set()
    lock = threading.Lock()
    bar = Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty())
    with nullcontext() if bar.disable else bar:  # rich 13 ends even a disabled bar with a blank line
        task = bar.add_task("Running", total=None)

        def show(done: int, total: int, details: str = "") -> None:
            bar.update(task, completed=done, total=total, description=escape(printable(details)) or "Running")
            tenth = 10 * done // total
            with lock:
                if done and not tenths_reported:
                    print(f"Resuming, with {done:,} of {total:,} {unit} done.", file=sys.stderr)
                elif bar.disable and tenth not in tenths_reported:
                    print(f"{done:,} of {total:,} {unit} are done. {printable(details)}".strip(), file=sys.stderr)
                tenths_reported.add(tenth)

        yield show
