"""`run`: every estimator on every log of the grid."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from importlib import metadata
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ope.diagnostics import Code
from ope.errors import InputError, choices, gathered_warnings, shown, warn
from ope.estimators.registry import ESTIMATORS
from ope.files.names import as_names
from ope.files.writing import staged
from ope.workers import Workers
from stepin.bench.estimators import Estimator, Function, answers, estimators_from
from stepin.bench.journal import FORMAT, FORMAT_VERSION, journal_in
from stepin.bench.page import render
from stepin.bench.results import Benchmark, benchmark_of
from stepin.bench.scenarios import Setting, scenarios_named
from stepin.bench.trials import problem, true_gains

MAX_REPEATS, _TIMED_REPEATS = 10_000, 2


@dataclass(frozen=True)
class _Preset:
    estimators: tuple[str, ...]
    repeats: int
    levels: slice
    truth_episodes: int


PRESETS = {
    "quick": _Preset(("auto", "dr", "sntis"), 5, slice(-1, None), 91_200),
    # pdis and snpdis equal tis and sntis when the outcome comes at the end.
    "full": _Preset(tuple(name for name in ESTIMATORS if "pdis" not in name), 100, slice(None), 456_000),
}


@dataclass(frozen=True)
class _Piece:
    """One log, or, with no repeat, a setting's truth."""

    setting: Setting
    verdicts: bool = False
    repeat: int | None = None


@dataclass(frozen=True)
class _Work:
    estimators: list[Estimator]
    seed: int
    truth_episodes: int
    timeout: float

    def __call__(self, piece: _Piece) -> dict[str, Any]:
        with gathered_warnings(pass_on=False):  # the user did not write these logs and rules, and cannot mend them
            if piece.repeat is None:
                return true_gains(piece.setting, self.truth_episodes)
            given = problem(piece.setting, piece.verdicts, self.seed, f"{piece.setting}/{piece.repeat}")
        return answers(self.estimators, given, piece.repeat < _TIMED_REPEATS, self.timeout)


def run(
    estimators: Iterable[str | Function] | Mapping[str, str | Function] = (),
    *,
    out: str | PathLike[str] | None = None,
    preset: str = "quick",
    scenarios: Iterable[str] = (),
    repeats: int | None = None,
    seed: int = 0,
    timeout: float = 300.0,
    jobs: int | None = None,
    scheduler: str | None = None,
    overwrite: bool = False,
    progress: Callable[[int, int], None] | None = None,
) -> Benchmark:
    """Score estimators against the true gains of some policies, with and without shadow verdicts.

    An estimator is one of ours by name, a function of `(rows, target)`, "module:function", or an entry point in
    "stepin.estimators". The preset's run beside your own, unless you name some of ours. `timeout` is the seconds that
    yours may take on one log. With `out`, results go to that folder, and a killed run resumes when it is repeated.
    `progress` is told how many pieces are done, and of how many.
    """
    if preset not in PRESETS:
        raise InputError(f"There is no preset {shown(preset)}. {choices(preset, PRESETS)}")
    usual, workers = PRESETS[preset], Workers(jobs, scheduler)
    if (repeats := usual.repeats if repeats is None else repeats) not in range(2, MAX_REPEATS + 1):
        raise InputError(f"repeats is {shown(repeats)}, but must be a whole number from 2 to {MAX_REPEATS:,}.")
    if not 0 < timeout <= 1e6:
        raise InputError(f"timeout is {shown(timeout)}, but must be above 0 and at most a million seconds.")
    work = _Work(estimators_from(estimators, usual.estimators), seed, usual.truth_episodes, timeout)
    chosen = scenarios_named(as_names(scenarios))
    grid = {(each.name, level): each.levels[level] for each in chosen for level in list(each.levels)[usual.levels]}
    settings = {
        "version": metadata.version("stepin"),
        "preset": preset,
        "scenarios": [each.name for each in chosen],
        "repeats": repeats,
        "seed": seed,
        "timeout": timeout,
        "estimators": {each.name: each.fingerprint for each in work.estimators},
    }
    pieces = [_Piece(each, verdicts, k) for k in range(repeats) for each in grid.values() for verdicts in (True, False)]
    pieces += map(_Piece, grid.values())

    with journal_in(folder := None if out is None else Path(out), settings, overwrite) as journal:
        left, tell = [piece for piece in pieces if repr(piece) not in journal.done], progress or (lambda *_: None)
        tell(len(pieces) - len(left), len(pieces))
        for piece, found in zip(left, workers.map(work, left, processes=True), strict=True):
            journal.add(repr(piece), found)
            tell(len(journal.done), len(pieces))
        result = benchmark_of(_estimates(grid, pieces, journal.done))
        if folder is not None:
            _write(result, settings, folder)
    for name, errors in result.estimates.dropna(subset="error").groupby("estimator")["error"]:
        warn(
            Code.ESTIMATOR_CRASHED,
            f"Estimator {shown(name)} crashed, which counts as a result. The first time: {errors.iloc[0][:500]}",
        )
    return result


def _estimates(grid: dict[tuple[str, str], Setting], pieces: list[_Piece], done: dict[str, Any]) -> pd.DataFrame:
    rows = []
    for (scenario, level), setting in grid.items():
        truths = done[repr(_Piece(setting))]
        for piece in (piece for piece in pieces if piece.setting == setting and piece.repeat is not None):
            for name, answer in done[repr(piece)].items():
                for policy, truth in truths.items():
                    figures = answer["gains"][policy] if "gains" in answer else [np.nan, np.nan, np.nan, False]
                    ended = [answer.get("seconds"), answer.get("error")]
                    rows.append([scenario, level, piece.verdicts, name, piece.repeat, policy, *figures, *truth, *ended])
    columns = "scenario level verdicts estimator repeat policy gain low high flagged truth truth_se seconds error"
    return pd.DataFrame(rows, columns=columns.split()).astype({"seconds": float, "error": "str"})


def _write(result: Benchmark, settings: dict[str, Any], folder: Path) -> None:
    with staged(folder, overwrite=True, folder=True) as draft:
        result.table.to_parquet(draft / "results.parquet")
        result.estimates.to_parquet(draft / "estimates.parquet")
        (draft / "report.html").write_text(render(result, settings), encoding="utf-8")
        manifest = {"format": FORMAT, "format_version": FORMAT_VERSION, **settings}
        (draft / "bench.json").write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")
