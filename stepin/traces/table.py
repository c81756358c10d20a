"""The transcript table: a row per message, call or result."""

import json
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import groupby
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
_ABOUT = ("session", "format", *LABELS, *NUMBERS)
_SCHEMA = pa.schema(
    [(name, pa.float64() if name in NUMBERS else pa.string()) for name in _ABOUT]
    + [("turn", pa.int64()), *((name, pa.bool_() if name == "error" else pa.string()) for name in Event._fields)]
    + [(VERSION_COLUMN, pa.int64())]
)
_NOTHING = Event("system", "message", "")  # the one row of a session with no events


def write_transcripts(batches: Iterable[list[Session]], path: Path, overwrite: bool) -> None:
    """As .csv or .jsonl if the name says so, and otherwise as Parquet."""
    suffix = path.suffix.lower()
    with staged(path, overwrite) as draft, ExitStack() as stack:
        if suffix not in (".csv", ".jsonl"):
            writer = stack.enter_context(parquet.ParquetWriter(draft, _SCHEMA))
            for batch in batches:
                writer.write_table(_rows(batch))
            return
        file = stack.enter_context(draft.open("w", encoding="utf-8", newline=""))
        for k, rows in enumerate(map(_rows, batches)):
            if suffix == ".csv":
                escaped(rows.to_pandas()).to_csv(file, index=False, header=k == 0, lineterminator="\r\n")
            else:
                file.writelines(json.dumps(row) + "\n" for row in rows.to_pylist())


def _rows(sessions: list[Session]) -> pa.Table:
    events = [each.events or [_NOTHING] for each in sessions]
    owner = pa.array([k for k, own in enumerate(events) for _ in own])
    columns = [
        pa.array([getattr(each, name) for each in sessions], _SCHEMA.field(name).type).take(owner) for name in _ABOUT
    ]
    columns += [
        [turn for own in events for turn in range(len(own))],
        *zip(*(e for own in events for e in own), strict=True),
    ]
    return pa.table([*columns, [FORMAT_VERSION] * len(owner)], schema=_SCHEMA)


def is_transcripts(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            start = file.readline(2**18)
        return (
            VERSION_COLUMN in parquet.read_schema(path).names
            if start.startswith(b"PAR1")
            else VERSION_COLUMN.encode() in start[-40:]
        )
    except (OSError, pa.ArrowException):
        return False


def read_transcripts(path: Path) -> Iterator[Session]:
    try:
        for _, group in groupby(_stored_rows(path), key=lambda row: row[0]):
            rows = list(group)
            if rows[0][-1] > FORMAT_VERSION:
                raise InputError(f"{path}: {too_new(rows[0][-1], FORMAT_VERSION)}")
            events = [Event(role, kind, text or "", tool or "", error) for *_, role, kind, text, tool, error, _ in rows]
            yield Session(**dict(zip(_ABOUT, rows[0], strict=False)), events=[] if events == [_NOTHING] else events)
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, OSError, pa.ArrowException) as cause:
        raise InputError(
            f"{path}: is not a whole transcript table ({str(cause)[:100]}). Import the traces again."
        ) from None


def _stored_rows(path: Path) -> Iterator[tuple[Any, ...]]:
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
