"""A Parquet log that is read a few row groups at a time: `scan_log`, and the reader of its partitions."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ope.arms import Arms
from ope.arrays import offsets_of
from ope.errors import LogError, shown, warn
from ope.files.cells import distinct_texts
from ope.files.names import as_names, find_name
from ope.files.parquet import is_parquet, read_parquet, row_group_sizes
from ope.files.reading import from_frame
from ope.files.table import Table
from ope.log.columns import rename_columns
from ope.log.model import Log
from ope.log.parsing import Parser
from ope.log.regime_reading import attach_regimes, check_regimes
from ope.log.regimes import PROBABILITIES, REGIME
from ope.log.storage import folder_contents
from ope.log.validation import validate
from ope.policy import Policy

PARTITION_ROWS, MOST_ROWS_IN_MEMORY = 500_000, 3_000_000
_ID_COLUMNS = ("episode", "task", "phase")
Hashes = NDArray[np.uint64]


@dataclass(frozen=True)
class Partition:
    """A run of consecutive row groups in one file."""

    file: Path
    groups: range
    first_row: int
    n_rows: int


@dataclass(frozen=True, repr=False)
class Scan:
    """A log on disk, which `evaluate` scores a partition at a time. Make one with `scan_log`.

    Attributes:
        source: Its path.
        n_rows: Its number of rows.
    """

    source: str
    n_rows: int
    _partitions: tuple[Partition, ...]
    _options: dict[str, Any]  # the keyword arguments that `read_log` would take
    _config: dict[str, Any]  # what a trial folder recorded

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
    regimes: Mapping[str, Policy] | None = None,
    control: str | None = None,
    text_encoder: Any = None,
) -> Scan:
    """Open a log that may be too large for memory, without reading its rows.

    Args:
        source: A Parquet file, a folder of them, or a trial folder.
        map: As for `read_log`.
        features: As for `read_log`.
        phase: As for `read_log`.
        changed_by_approval: As for `read_log`.
        partition_rows: The most rows in a partition. A row group is never split, so a larger one stays whole.
        lower_is_better: As for `read_log`.
        regimes: As for `read_log`.
        control: As for `read_log`.
        text_encoder: As for `read_log`.

    Returns:
        A log to pass to `evaluate`.

    Examples:
        >>> import ope, sim
        >>> _ = sim.write_trial("retail", 500, "log.parquet", jobs=1)
        >>> ope.scan_log("log.parquet").n_rows > 500
        True
    """
    path = Path(source)
    if not isinstance(partition_rows, int) or partition_rows < 1:
        raise LogError(f"partition_rows is {shown(partition_rows)}, but must be a whole number above 0.")
    if not is_scannable(path):
        raise LogError(f"{path}: only Parquet can be read by partition. Name a Parquet file, or a folder of them.")
    files, config, diagnostics = folder_contents(path) if path.is_dir() else ([path], {}, [])
    partitions = tuple(each for file in files for each in _partitions_of(file.resolve(), partition_rows))
    if not partitions:
        raise LogError(f"{path}: has no data rows. A log needs one row per decision point.")
    for diagnostic in diagnostics:
        warn(diagnostic.code, diagnostic.message)
    options = {
        "map": dict(map or {}),
        "features": None if features is None else as_names(features),
        "phase": as_names(phase),
        "changed_by_approval": as_names(changed_by_approval),
        "lower_is_better": as_names(lower_is_better),
        "regimes": check_regimes(regimes),
        "control": control,
        "text_encoder": text_encoder,
    }
    return Scan(str(path), sum(each.n_rows for each in partitions), partitions, options, config)


def is_scannable(path: Path) -> bool:
    """Return whether `scan_log` can open this path."""
    return any(path.glob("*.parquet")) if path.is_dir() else is_parquet(path)


def _partitions_of(file: Path, max_rows: int) -> Iterator[Partition]:
    ends, first = offsets_of(np.array(row_group_sizes(file), dtype=np.int64)), 0
    while first < len(ends) - 1:
        stop = max(first + 1, int(np.searchsorted(ends, ends[first] + max_rows, side="right")) - 1)
        if ends[stop] > ends[first]:
            yield Partition(file, range(first, stop), int(ends[first]), int(ends[stop] - ends[first]))
        first = stop


def hash_ids(ids: pd.Series) -> Hashes:
    """Return a 64-bit hash of each episode id. An id hashes alike whether it was stored as text or as a number."""
    codes, texts = distinct_texts(ids)
    return pd.util.hash_array(texts.str.removesuffix(".0").to_numpy(dtype=object), categorize=False).take(codes)


@dataclass(frozen=True)
class Census:
    """What a partition holds, from its id columns alone. The wanted rows are those in the phases asked for.

    `regimes` has the regime of each episode that has a wanted row, by the hash of its id. Without regimes it is empty.
    """

    episodes: Hashes
    tasks: set[str]
    phases: set[str]
    n_wanted_rows: int
    regimes: pd.Series


@dataclass(frozen=True)
class RawRows:
    """Rows that have not been validated yet. `cells` is indexed by their row numbers in `file`."""

    file: Path
    cells: pd.DataFrame


@dataclass(frozen=True)
class PartitionReader:
    """Reads partitions, on any worker.

    Attributes:
        mapping: The user's column renames.
        phases: The phases to keep. If there are none, all are kept.
        regimes: The policies that the user gave as regimes, if any.
        control: The arm that the user named as the control, if any.
        arm_names: The log's arms if they have names, once the sample has shown them.
        shares: Each regime's share of the whole log, by name, once the census has counted them.
    """

    mapping: dict[str, str]
    phases: list[str]
    regimes: Mapping[str, Policy] | None = None
    control: str | None = None
    arm_names: Arms | None = None
    shares: Mapping[str, float] | None = None

    def census(self, partition: Partition) -> Census:
        """Read only the episode, task, phase and regime columns."""
        header = read_parquet(partition.file, groups=range(0))
        named = rename_columns(Table(str(partition.file), header), self.mapping)
        Parser(named).require("episode", "says which run each row belongs to")
        wanted = {name: name for name in _ID_COLUMNS}
        if self.regimes is not None or PROBABILITIES in named.cells:
            wanted[find_name(REGIME, named.cells) or REGIME] = REGIME
        renames = {theirs: wanted[ours] for theirs, ours in zip(header, named.cells, strict=True) if ours in wanted}
        cells = read_parquet(partition.file, partition.groups, list(renames)).rename(columns=renames)
        tasks, phases, regimes = (
            Parser(Table("", cells)).labels(name).dropna() if name in cells else pd.Series([], dtype="str")
            for name in ("task", "phase", REGIME)
        )
        episodes = hash_ids(cells["episode"])
        n_wanted_rows = int(phases.isin(self.phases).sum()) if self.phases else len(cells)
        if self.phases:
            regimes = regimes[np.isin(episodes[regimes.index], episodes[phases.index[phases.isin(self.phases)]])]
        regimes = regimes.set_axis(episodes[regimes.index.to_numpy(int)])
        regimes = regimes[~regimes.index.duplicated()]
        return Census(pd.unique(episodes), set(tasks.unique()), set(phases.unique()), n_wanted_rows, regimes)

    def read(self, partition: Partition) -> RawRows:
        """Return the partition's rows under stepin's column names."""
        table = from_frame(str(partition.file), read_parquet(partition.file, partition.groups))
        cells = rename_columns(table, self.mapping).cells
        return RawRows(partition.file, cells.set_axis(cells.index + partition.first_row))

    def validate(self, source: str, pieces: list[RawRows]) -> Log | None:
        """Return the log that these rows make together, or None if none of them is in a phase that was asked for."""
        if not (pieces := [piece for piece in pieces if len(piece.cells)]):
            return None
        cells = pd.concat([piece.cells for piece in pieces])
        if len({piece.file for piece in pieces}) == 1:
            table = Table(str(pieces[0].file), cells)
        else:
            files = np.repeat([piece.file.name for piece in pieces], [len(piece.cells) for piece in pieces])
            table = Table(source, cells.reset_index(drop=True), lambda k: f"{files[k]}, data row {cells.index[k] + 1}")
        log = validate(table, self.regimes is not None, self.control, self.arm_names)
        if self.phases:
            log = log.select(log.by_episode("phase").isin(self.phases).to_numpy())
        if not log.n_episodes:
            return None
        log = attach_regimes(replace(log, pools_phases=True), table, self.regimes)
        if log.regimes is None or self.shares is None:
            return log
        if not set(self.shares) <= set(log.regimes.names):
            raise LogError(f"{table.source}: lacks a regime that other parts of the log ran. Pick one with --phase.")
        return log.with_regimes(
            replace(log.regimes, shares=np.array([self.shares.get(k, 0) for k in log.regimes.names]))
        )
