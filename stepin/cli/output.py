"""What commands print: results on standard output; progress, warnings and errors on standard error."""

import functools
import json
import math
import shutil
import sys
import textwrap
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import typer

if TYPE_CHECKING:
    import pandas as pd

    from ope.analysis.results import Result
    from stepin.answer import Answer

BAD_INPUT = 2


def command(function: Callable[..., None]) -> Callable[..., None]:
    """Show each distinct warning once, and turn bad input into one message and exit status 2."""

    @functools.wraps(function)
    def run(**arguments: Any) -> None:
        from ope.errors import InputError, LogWarning

        try:
            with warnings.catch_warnings(record=True, action="always", category=LogWarning) as caught:
                function(**arguments)
        except (InputError, ModuleNotFoundError) as error:
            tell(f"error: {error}")
            raise typer.Exit(BAD_INPUT) from None
        for message in dict.fromkeys(str(warning.message) for warning in caught):
            tell(f"warning: {message}")

    return run


def printable(text: object) -> str:
    from ope import errors

    return errors.printable(text)


def tell(message: str) -> None:
    sys.stdout.flush()
    print(printable(message), file=sys.stderr, flush=True)


@contextmanager
def progress_shown() -> Iterator[Callable[[int, int], None]]:
    """A bar on a terminal, and a line for each tenth elsewhere."""
    from rich.console import Console
    from rich.progress import Progress

    told: set[int] = set()
    with Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task("Running", total=None)

        def show(done: int, total: int) -> None:
            bar.update(task, completed=done, total=total)
            if done and not told:
                tell(f"Resuming, with {done:,} of {total:,} pieces done.")
            elif bar.disable and 10 * done // total not in told:
                tell(f"{done:,} of {total:,} pieces are done.")
            told.add(10 * done // total)

        yield show


def print_json(table: "pd.DataFrame") -> None:
    from stepin.records import records

    print(json.dumps(records(table), indent=2, allow_nan=False))


def print_result(result: "Result", as_json: bool) -> None:
    if as_json:
        print_json(result.to_frame())
    else:
        print(result._tables_as_text())
        print_sentences(result.notes)


def print_ranking(ranking: "pd.DataFrame", decimals: int) -> None:
    table = ranking.copy()
    for kind in ("risk_rank", "effect_rank"):
        ranks = zip(table[kind], table.pop(f"{kind}_best"), table.pop(f"{kind}_worst"), strict=True)
        table[kind] = ["-" if math.isnan(rank) else f"{rank:g} ({best:g} to {worst:g})" for rank, best, worst in ranks]
    print_table(table if table["arm"].nunique() > 1 else table.drop(columns="arm"), decimals)
    print("\nunreviewed is the mean result when such a decision is not reviewed. Each column's ranges hold together.")


def print_findings(table: "pd.DataFrame", answer: "Answer", as_json: bool) -> None:
    if as_json:
        return print_json(table)
    columns = ["policy", "gain", "low", "high", "direct_gain", "true_gain", "reviews", "net_gain"]
    print()
    print_table(table.iloc[1:].filter(columns))
    print(f"\n{answer.headline}\n    {printable(answer.rule)}")
    return print_sentences(answer.sentences)


def print_sentences(sentences: Iterable[str]) -> None:
    width = min(shutil.get_terminal_size((110, 24)).columns, 110)
    print()
    for sentence in sentences:
        print(textwrap.fill(printable(sentence), width, break_long_words=False, break_on_hyphens=False))


def print_table(table: "pd.DataFrame", decimals: int = 4) -> None:
    from ope.display.tables import as_plain

    print(as_plain(table, decimals))
