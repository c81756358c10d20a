"""Write and read the transcript table, which has one row per message, call or result. Its text is always UTF-8."""

import json
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import chain, groupby
from operator import attrgetter
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
from pyarrow import parquet

from ope.errors import InputError, too_new
from ope.files.spreadsheets import escaped, unescaped
from ope.files.writing import staged
from stepin.traces.session import LABELS, NUMBERS, Event, Session

VERSION_COLUMN, FORMAT_VERSION = "transcript_version", 1
_SESSION_COLUMNS = ("session", "format", *LABELS, *NUMBERS)
_SCHEMA = pa.schema(
    [(name, pa.float64() if name in NUMBERS else pa.string()) for name in _SESSION_COLUMNS]
    + [("turn", pa.int64()), *((name, pa.bool_() if name == "error" else pa.string()) for name in Event._fields)]
    + [(VERSION_COLUMN, pa.int64())]
)
_PLACEHOLDER = Event("system", "message", "")  # the only row of a session that has no events


def write_transcripts(batches: Iterable[list[Session]], path: Path, overwrite: bool) -> None:
    """Write the sessions as CSV or JSON lines if the path ends in .csv or .jsonl, and otherwise as Parquet."""
    suffix = path.suffix.lower()
    with staged(path, overwrite) as draft, ExitStack() as stack:
        if suffix not in (".csv", ".jsonl"):
            writer = stack.enter_context(parquet.ParquetWriter(draft, _SCHEMA))
            for batch in batches:
                writer.write_table(_as_table(batch))
            return
        file = stack.enter_context(draft.open("w", encoding="utf-8", newline=""))
        for k, rows in enumerate(map(_as_table, batches)):
            if suffix == ".csv":
                escaped(rows.to_pandas()).to_csv(file, index=False, header=k == 0, lineterminator="\r\n")
            else:
                file.writelines(json.dumps(row) + "\n" for row in rows.to_pylist())


def _as_table(sessions: list[Session]) -> pa.Table:
    """Return one row per event, with the session's own columns repeated on each."""
    events = [each.events or [_PLACEHOLDER] for each in sessions]
    owner = pa.array([k for k, own in enumerate(events) for _ in own])
    about = [pa.array(map(attrgetter(name), sessions), _SCHEMA.field(name).type) for name in _SESSION_COLUMNS]
    turns = [turn for own in events for turn in range(len(own))]
    fields = zip(*chain.from_iterable(events), strict=True)
    columns = [*(column.take(owner) for column in about), turns, *fields, [FORMAT_VERSION] * len(owner)]
    return pa.table(columns, schema=_SCHEMA)


def is_transcripts(path: Path) -> bool:
    """Return whether a file is a transcript table, which has the version as its last column."""
    try:
        with path.open("rb") as file:
            start = file.readline(2**18)
        if start.startswith(b"PAR1"):
            return VERSION_COLUMN in parquet.read_schema(path).names
        return VERSION_COLUMN.encode() in start[-40:]
    except (OSError, pa.ArrowException):
        return False


def read_transcripts(path: Path) -> Iterator[Session]:
    """Yield the sessions of a transcript table."""
    try:
        for _, group in groupby(_stored_rows(path), key=lambda row: row[0]):
            rows = list(group)
            if rows[0][-1] > FORMAT_VERSION:
                raise InputError(f"{path}: {too_new(rows[0][-1], FORMAT_VERSION)}")
            events = [Event(role, kind, text or "", tool or "", error) for *_, role, kind, text, tool, error, _ in rows]
            about = dict(zip(_SESSION_COLUMNS, rows[0], strict=False))
            yield Session(**about, events=[] if events == [_PLACEHOLDER] else events)
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, OSError, pa.ArrowException) as cause:
        fault = str(cause)[:100]
        raise InputError(f"{path}: is not a whole transcript table ({fault}). Import the traces again.") from None


def _stored_rows(path: Path) -> Iterator[tuple[Any, ...]]:
    """Yield each row of a table in any of the three formats, with its cells in the order of the schema."""
    with path.open("rb") as file:
        start = file.read(4)
        file.seek(0)
        if start == b"PAR1":
            for batch in parquet.ParquetFile(file).iter_batches(20_000, columns=_SCHEMA.names):
                yield from zip(*(column.to_pylist() for column in batch.columns), strict=True)
        elif start.startswith(b"{"):
            yield from (tuple(map(json.loads(line).__getitem__, _SCHEMA.names)) for line in file)
        else:
            texts = [field.name for field in _SCHEMA if field.type == pa.string()]
            exact = {"keep_default_na": False, "na_values": [""]}
            with pd.read_csv(file, dtype=dict.fromkeys(texts, "str"), chunksize=20_000, **exact) as parts:
                for part in parts:
                    cells = part.assign(**{name: unescaped(part[name]) for name in texts})[_SCHEMA.names].astype(object)
                    yield from cells.where(cells.notna(), None).itertuples(index=False, name=None)
