"""Read many trace files as one stream of anonymized sessions, and write them out with `import_traces`."""

import secrets
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path

import pandas as pd

from ope.diagnostics import Code
from ope.errors import InputError, listed, warn
from stepin.traces.anonymizing import anonymize_sessions
from stepin.traces.formats import read_trace_file
from stepin.traces.session import Session
from stepin.traces.table import is_transcripts, read_transcripts, write_transcripts

Files = str | PathLike[str] | Iterable[str | PathLike[str]]
_BATCH_SESSIONS, _BATCH_CHARACTERS = 2000, 2**24
_FAULTS_SHOWN = 5
_SUFFIXES = {".json", ".jsonl", ".ndjson", ".eval", ".traj"}
_KNOWN = "tau-bench, tau2-bench, Inspect, OpenTelemetry, OpenInference, SWE-agent, and OpenAI or Anthropic messages"


@dataclass
class Tally:
    """The counts of what has been read from one file. `import_traces` returns them as a row."""

    file: str
    format: str = ""
    episodes: int = 0
    tool_calls: int = 0
    tool_errors: int = 0
    malformed: int = 0
    outcomes: list[float] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)  # what is wrong with each of the first few malformed records

    def report(self, place: str, problem: str) -> None:
        """Count a malformed record."""
        self.malformed += 1
        if self.malformed <= _FAULTS_SHOWN:
            self.faults.append(f"{place}: {problem}")

    def count(self, session: Session) -> None:
        """Count a session that was read."""
        self.format = self.format or session.format
        self.episodes += 1
        self.tool_calls += session.calls
        self.tool_errors += session.errors
        if session.outcome is not None:
            self.outcomes.append(session.outcome)


def paths_of(files: Files) -> list[Path]:
    """Return the paths of the files, with each folder replaced by the trace files under it."""
    paths = []
    for path in map(Path, [files] if isinstance(files, (str, PathLike)) else files):
        found = sorted(each for each in path.rglob("*") if _SUFFIXES & set(each.suffixes)) if path.is_dir() else [path]
        if not found:
            raise InputError(f"{path}: holds no .json, .jsonl, .eval or .traj file. Name the traces themselves.")
        paths += found
    return paths


def batches_of(
    files: Files, key: bytes | None = None, tallies: list[Tally] | None = None, encoding: str | None = None
) -> Iterator[list[Session]]:
    """Yield batches of anonymized sessions from traces, or from tables that were imported before.

    An exact copy of a session is dropped, and a different session with the same id gets a suffix such as #2. Without
    a `key`, the hashes of user ids match only within this call. Each file's counts are appended to `tallies`.
    """
    key = key or secrets.token_bytes(32)
    tallies = [] if tallies is None else tallies
    seen: dict[str, set[int]] = {}  # for each id, the hashes of the sessions that had it
    copies = []
    for path in paths_of(files):
        tallies.append(tally := Tally(str(path)))
        imported = is_transcripts(path)
        for batch in _in_batches(read_transcripts(path) if imported else read_trace_file(path, tally.report, encoding)):
            kept = []
            for session in batch if imported else anonymize_sessions(batch, key):
                tally.count(session)
                versions = seen.setdefault(session.session, set())
                content = hash((session.model, session.outcome, *session.events))
                if content in versions:
                    copies.append(session.session)
                    continue
                versions.add(content)
                session.session += f"#{len(versions)}" if len(versions) > 1 else ""
                kept.append(session)
            if kept:
                yield kept
    _report_faults(tallies)
    if copies:
        warn(Code.DUPLICATE_SESSIONS, f"{len(copies):,} sessions ({listed(copies, 3)}) are copies, and are kept once.")


def _in_batches(sessions: Iterator[Session]) -> Iterator[list[Session]]:
    """Yield lists of sessions, limited both in number and in the size of their texts."""
    batch, size = [], 0
    for session in sessions:
        batch.append(session)
        size += sum(len(event.text) for event in session.events)
        if len(batch) == _BATCH_SESSIONS or size > _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _report_faults(tallies: list[Tally]) -> None:
    """Warn of the records and files that were skipped, or raise InputError if no file held a session."""
    for tally in tallies:
        if not tally.episodes:
            first = f" ({tally.faults[0]})" if tally.faults else ""
            empty = f"{tally.file}: holds no session that can be read{first}. stepin reads {_KNOWN}."
            if not any(each.episodes for each in tallies):
                raise InputError(empty)
            warn(Code.SKIPPED_RECORDS, empty)
        elif tally.malformed:
            faults = "; ".join(tally.faults) + ("; ..." if tally.malformed > _FAULTS_SHOWN else "")
            warn(Code.SKIPPED_RECORDS, f"{tally.file}: {tally.malformed:,} malformed records were skipped: {faults}.")


def import_traces(
    files: Files,
    out: str | PathLike[str],
    *,
    key: bytes | None = None,
    overwrite: bool = False,
    encoding: str | None = None,
) -> pd.DataFrame:
    """Read traces in any known format, and write them as one anonymized transcript table.

    Args:
        files: Trace files, or folders of them. docs/traces.md lists the formats.
        out: The table to write: CSV or JSON lines if the name ends in .csv or .jsonl, and otherwise Parquet.
        key: The secret that hashes user ids. Give the same one to imports that must be joined. Default: a new one.
        overwrite: Whether to replace `out` if it exists.
        encoding: The encoding of the traces, such as "cp1250". Default: Unicode, or else Windows-1252.

    Returns:
        One row per file: its `format`, its counts of `episodes`, `tool_calls`, `tool_errors` and `malformed` records,
        and its `mean_outcome`.

    Examples:
        >>> import sim
        >>> from stepin.traces import import_traces
        >>> _ = sim.Traffic().write("sessions.jsonl", 50, overwrite=True)
        >>> import_traces("sessions.jsonl", "transcripts.parquet")["episodes"].tolist()
        [50]
    """
    tallies: list[Tally] = []
    write_transcripts(batches_of(files, key, tallies, encoding), Path(out), overwrite)
    means = [sum(each.outcomes) / len(each.outcomes) if each.outcomes else None for each in tallies]
    return pd.DataFrame(map(vars, tallies)).drop(columns=["outcomes", "faults"]).assign(mean_outcome=means)
