"""A Parquet log that is read a few row groups at a time: `scan_log`."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path

import numpy as np
import pandas as pd

from ope.arrays import offsets_of
from ope.errors import LogError, shown, warn
from ope.files.cells import distinct_texts
from ope.files.names import as_names
from ope.files.parquet import is_parquet, read_parquet, row_group_sizes
from ope.files.reading import from_frame
from ope.files.table import Table
from ope.log.columns import with_our_names
from ope.log.model import Log
from ope.log.parsing import Parser
from ope.log.storage import folder_contents
from ope.log.validation import validate

PARTITION_ROWS, MOST_ROWS_IN_MEMORY = 500_000, 3_000_000
Marks = np.ndarray  # 64-bit hashes of episode ids


@dataclass(frozen=True)
class Partition:
    file: Path
    groups: range
    first_row: int
    n_rows: int


@dataclass(frozen=True)
class Census:
    """What a partition holds, from its ids alone."""

    marks: Marks
    phases: set[str]
    wanted_rows: int  # those in the phases that were asked for


@dataclass(frozen=True)
class Strays:
    """Rows of episodes that other partitions have rows of too. They are indexed by their row in `file`."""

    file: Path
    cells: pd.DataFrame


@dataclass(frozen=True, repr=False)
class Scan:
    """A log on disk that `evaluate` scores by partition. Make one with `scan_log`."""

    source: str
    n_rows: int
    _partitions: tuple[Partition, ...]
    _map: dict[str, str]
    _features: list[str] | None
    _phases: list[str]
    _changed_by_approval: list[str]
    _lower_is_better: list[str]

    def __repr__(self) -> str:
        return f"<Scan {self.source}: {self.n_rows:,} rows in {len(self._partitions):,} partitions>"


def scan_log(
    source: str | PathLike[str],
    *,
    map: Mapping[str, str] | None = None,
    features: Iterable[str] | None = None,
    phase: str | Iterable[str] | None = None,
    changed_by_approval: Iterable[str] = (),
    partition_rows: int = PARTITION_ROWS,
    lower_is_better: Iterable[str] = (),
) -> Scan:
    """Open a Parquet file, a folder of them or a trial folder, without reading its rows.

    A partition is a run of row groups with at most `partition_rows` rows, or one larger row group. The other
    arguments are those of `read_log`.
    """
    path = Path(source)
    if not isinstance(partition_rows, int) or partition_rows < 1:
        raise LogError(f"partition_rows is {shown(partition_rows)}, but must be a whole number above 0.")
    if not is_scannable(path):
        raise LogError(f"{path}: only Parquet can be read by partition. Name a Parquet file, or a folder of them.")
    files, _, concerns = folder_contents(path) if path.is_dir() else ([path], {}, [])
    partitions = tuple(each for file in files for each in _partitions_of(file.resolve(), partition_rows))
    if not partitions:
        raise LogError(f"{path}: has no data rows. A log needs one row per decision point.")
    for concern in concerns:
        warn(concern.code, concern.message)
    names = None if features is None else as_names(features)
    rows = sum(each.n_rows for each in partitions)
    return Scan(
        str(path),
        rows,
        partitions,
        dict(map or {}),
        names,
        as_names(phase),
        as_names(changed_by_approval),
        as_names(lower_is_better),
    )


def is_scannable(path: Path) -> bool:
    return any(path.glob("*.parquet")) if path.is_dir() else is_parquet(path)


def _partitions_of(file: Path, most_rows: int) -> Iterator[Partition]:
    ends, first = offsets_of(np.array(row_group_sizes(file), dtype=np.int64)), 0
    while first < len(ends) - 1:
        stop = max(first + 1, int(np.searchsorted(ends, ends[first] + most_rows, side="right")) - 1)
        if ends[stop] > ends[first]:
            yield Partition(file, range(first, stop), int(ends[first]), int(ends[stop] - ends[first]))
        first = stop


def marks_of(ids: pd.Series) -> Marks:
    codes, texts = distinct_texts(ids)
    return pd.util.hash_array(texts.str.removesuffix(".0").to_numpy(dtype=object), categorize=False).take(codes)


@dataclass(frozen=True)
class PartitionReader:
    """What a worker needs in order to make a Log of any partition."""

    mapping: dict[str, str]
    phases: list[str]  # those to keep; all, if there are none
    shared: Marks  # of the episodes that lie in several partitions

    def census(self, partition: Partition) -> Census:
        header = read_parquet(partition.file, groups=range(0))
        named = with_our_names(Table(str(partition.file), header), self.mapping)
        Parser(named).require("episode", "says which run each row belongs to")
        ours = {a: b for a, b in zip(header, named.cells, strict=True) if b in ("episode", "phase")}
        cells = read_parquet(partition.file, partition.groups, list(ours)).rename(columns=ours)
        phases = Parser(Table("", cells)).labels("phase").dropna() if "phase" in cells else pd.Series([], dtype="str")
        wanted = int(phases.isin(self.phases).sum()) if self.phases else len(cells)
        return Census(pd.unique(marks_of(cells["episode"])), set(phases.unique()), wanted)

    def read(self, partition: Partition) -> tuple[Log | None, Strays]:
        """The episodes that lie wholly in it, if any do, and the rows of the others."""
        table = with_our_names(
            from_frame(str(partition.file), read_parquet(partition.file, partition.groups)), self.mapping
        )
        cells = table.cells.set_axis(table.cells.index + partition.first_row)
        strays = pd.Index(marks_of(cells["episode"])).isin(self.shared)
        own = replace(table, cells=cells[~strays] if strays.any() else cells)
        return self._validated(own), Strays(partition.file, cells[strays])

    def joined(self, source: str, parts: list[Strays]) -> Log | None:
        files = np.repeat([part.file.name for part in parts], [len(part.cells) for part in parts])
        cells = pd.concat([part.cells for part in parts])
        table = Table(
            source, cells.reset_index(drop=True), lambda row: f"{files[row]}, data row {cells.index[row] + 1}"
        )
        return self._validated(table)

    def _validated(self, table: Table) -> Log | None:
        if table.cells.empty:
            return None
        log = validate(table)
        if self.phases:
            log = log.select(log.by_episode("phase").isin(self.phases).to_numpy())
        return log if log.n_episodes else None
