"""Many files to one stream of anonymous sessions, and `import_traces`."""

import secrets
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path

import pandas as pd

from ope.diagnostics import Code
from ope.errors import InputError, listed, warn
from stepin.traces.anonymizing import anonymized
from stepin.traces.reading import sessions_in
from stepin.traces.session import Session
from stepin.traces.table import is_transcripts, read_transcripts, write_transcripts

Files = str | PathLike[str] | Iterable[str | PathLike[str]]
_BATCH_SESSIONS, _BATCH_CHARACTERS, _FAULTS_SHOWN = 2000, 2**24, 5
_SUFFIXES = {".json", ".jsonl", ".ndjson", ".eval", ".traj"}
_KNOWN = "tau-bench, tau2-bench, Inspect, OpenTelemetry, OpenInference, SWE-agent, and OpenAI or Anthropic messages"


@dataclass
class Tally:
    """What one file holds."""

    file: str
    format: str = ""
    episodes: int = 0
    tool_calls: int = 0
    tool_errors: int = 0
    malformed: int = 0
    outcomes: list[float] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)

    def report(self, place: str, problem: str) -> None:
        self.malformed += 1
        self.faults += [f"{place}: {problem}"] * (self.malformed <= _FAULTS_SHOWN)

    def count(self, session: Session) -> None:
        self.format, self.episodes = self.format or session.format, self.episodes + 1
        self.tool_calls += sum(event.kind == "call" for event in session.events)
        self.tool_errors += sum(event.error for event in session.events)
        self.outcomes += [] if session.outcome is None else [session.outcome]

    def row(self) -> dict[str, object]:
        counts = {
            name: getattr(self, name)
            for name in ("file", "format", "episodes", "tool_calls", "tool_errors", "malformed")
        }
        return counts | {"mean_outcome": sum(self.outcomes) / len(self.outcomes) if self.outcomes else None}


def paths_of(files: Files) -> list[Path]:
    """A folder stands for the traces in it."""
    paths = []
    for path in map(Path, [files] if isinstance(files, (str, PathLike)) else files):
        found = (
            sorted(each for each in path.rglob("*") if _SUFFIXES.intersection(each.suffixes))
            if path.is_dir()
            else [path]
        )
        if not found:
            raise InputError(f"{path}: holds no .json, .jsonl, .eval or .traj file. Name the traces themselves.")
        paths += found
    return paths


def batches_of(files: Files, key: bytes | None = None, tallies: list[Tally] | None = None) -> Iterator[list[Session]]:
    """From traces, or from tables that were imported before. With no `key`, user ids match within this run only."""
    key, seen, copies = key or secrets.token_bytes(32), dict[str, set[int]](), []
    tallies = [] if tallies is None else tallies
    for path in paths_of(files):
        tally, is_clean = Tally(str(path)), is_transcripts(path)
        for batch in _batched(read_transcripts(path) if is_clean else sessions_in(path, tally.report)):
            kept = []
            for session in batch if is_clean else anonymized(batch, key):
                tally.count(session)
                versions, content = (
                    seen.setdefault(session.session, set()),
                    hash((session.model, session.outcome, *session.events)),
                )
                if content in versions:
                    copies.append(session.session)
                    continue
                versions.add(content)
                session.session += f"#{len(versions)}" * (len(versions) > 1)
                kept.append(session)
            if kept:
                yield kept
        tallies.append(tally)
    _conclude(tallies)
    if copies:
        warn(
            Code.DUPLICATE_SESSIONS,
            f"{len(copies):,} sessions ({listed(copies, 3)}) came more than once, and are kept once.",
        )


def _batched(sessions: Iterator[Session]) -> Iterator[list[Session]]:
    batch, size = [], 0
    for session in sessions:
        batch.append(session)
        size += sum(len(event.text) for event in session.events)
        if len(batch) == _BATCH_SESSIONS or size > _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _conclude(tallies: list[Tally]) -> None:
    for tally in tallies:
        if not tally.episodes:
            first = f" ({tally.faults[0]})" if tally.faults else ""
            empty = f"{tally.file}: holds no session that can be read{first}. stepin reads {_KNOWN}."
            if not any(each.episodes for each in tallies):
                raise InputError(empty)
            warn(Code.SKIPPED_RECORDS, empty)
        elif tally.malformed:
            more = "; ..." * (tally.malformed > _FAULTS_SHOWN)
            warn(
                Code.SKIPPED_RECORDS,
                f"{tally.file}: {tally.malformed:,} malformed records were skipped: {'; '.join(tally.faults)}{more}.",
            )


def import_traces(
    files: Files, out: str | PathLike[str], *, key: bytes | None = None, overwrite: bool = False
) -> pd.DataFrame:
    """Write the traces as one anonymized transcript table, and return a row of counts for each file.

    User ids are hashed with `key`. Keep it secret, and give the same one to imports that must be joined.
    """
    tallies: list[Tally] = []
    write_transcripts(batches_of(files, key, tallies), Path(out), overwrite)
    return pd.DataFrame([tally.row() for tally in tallies])
