"""The command line. Its modules import nothing heavy at the top, so that --help answers at once."""

import gc
import io
import os
import signal
import sys

import typer

from stepin.cli import arena, bench, decisions, live, logs, routers, worlds
from stepin.cli.output import command

app = typer.Typer(
    help="Find out when it pays to review an AI agent in the middle of a task.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for function in (
    worlds.study,
    worlds.simulate,
    worlds.truth,
    logs.check,
    logs.effects,
    logs.evaluate,
    logs.dose,
    routers.train,
    routers.frontier,
    logs.report,
    decisions.plan,
    decisions.select,
    decisions.confirm,
    bench.bench,
    live.finish,
    live.replay,
    live.proxy,
    arena.import_,
    arena.describe,
    arena.signals,
    arena.arena,
    arena.serve,
    arena.traffic,
):
    app.command(function.__name__.rstrip("_"))(command(function))


def main() -> None:
    # Importing the scientific stack makes a million lasting objects; by default they are rescanned many times.
    gc.set_threshold(100_000)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # folds run side by side, and more threads only contend
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a user's text may not fit the terminal's encoding
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that unfinished files are removed
    try:
        app(prog_name="stepin")
    finally:
        gc.freeze()
