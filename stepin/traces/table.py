"""Write and read the transcript table, which has one row per message, call or result. Its text is always UTF-8."""

import json
from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from operator import itemgetter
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
_COLUMNS = [*_SESSION_COLUMNS, "turn", *Event._fields, VERSION_COLUMN]
_TYPES = dict.fromkeys(NUMBERS, "float64") | {"turn": "int64", "error": "bool", VERSION_COLUMN: "int64"}  # or else text
_SCHEMA = pa.schema((name, _TYPES.get(name, "string")) for name in _COLUMNS)
_PLACEHOLDER = Event("system", "message", "")  # the only row of a session that has no events


def write_transcripts(batches: Iterable[list[Session]], path: Path, overwrite: bool) -> None:
    """Write the sessions as CSV or JSON lines if the path ends in .csv or .jsonl, and otherwise as Parquet."""
    suffix = path.suffix.lower()
    with staged(path, overwrite) as draft:
        if suffix not in (".csv", ".jsonl"):
            with parquet.ParquetWriter(draft, _SCHEMA) as writer:
                for batch in batches:
                    writer.write_table(_as_table(batch))
            return
        with draft.open("w", encoding="utf-8", newline="") as file:
            for k, rows in enumerate(map(_as_table, batches)):
                if suffix == ".csv":
                    escaped(rows.to_pandas()).to_csv(file, index=False, header=k == 0, lineterminator="\r\n")
                else:
                    file.writelines(json.dumps(row) + "\n" for row in rows.to_pylist())


def _as_table(sessions: list[Session]) -> pa.Table:
    """Return one row per event, with the session's own columns repeated on each."""
    events = [each.events or [_PLACEHOLDER] for each in sessions]
    owner = [k for k, own in enumerate(events) for _ in own]
    about = pa.Table.from_pylist(list(map(vars, sessions)), _SCHEMA).select(_SESSION_COLUMNS).take(owner)
    turns = [turn for own in events for turn in range(len(own))]
    fields = zip(*chain.from_iterable(events), strict=True)
    return pa.table([*about.columns, turns, *fields, [FORMAT_VERSION] * len(owner)], schema=_SCHEMA)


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
        for _, group in groupby(_stored_rows(path), key=itemgetter(0)):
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
            for batch in parquet.ParquetFile(file).iter_batches(20_000, columns=_COLUMNS):
                yield from zip(*(column.to_pylist() for column in batch.columns), strict=True)
        elif start.startswith(b"{"):
            yield from map(itemgetter(*_COLUMNS), map(json.loads, file))
        else:
            texts = [name for name in _COLUMNS if name not in _TYPES]
            exact = {"keep_default_na": False, "na_values": [""]}
            with pd.read_csv(file, dtype=dict.fromkeys(texts, "str"), chunksize=20_000, **exact) as parts:
                for part in parts:
                    cells = part.assign(**{name: unescaped(part[name]) for name in texts})[_COLUMNS].astype(object)
                    yield from cells.where(cells.notna(), None).itertuples(index=False, name=None)
