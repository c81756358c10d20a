"""A first pass over a scanned log: which episodes span partitions, and a bounded sample of the others."""

from dataclasses import replace

import numpy as np
import pandas as pd

from ope.errors import LogError, choices, shown, warn
from ope.files.reading import from_frame
from ope.log.model import Log, several_phases
from ope.log.partitions import PARTITION_ROWS, Partition, PartitionReader, Scan, marks_of
from ope.log.reading import with_declarations
from ope.log.screening import screened
from ope.log.sessions import with_one_coin_if_so
from ope.log.validation import validate
from ope.workers import Workers

SAMPLE_ROWS, _SAMPLED_PARTITIONS = 400_000, 8
_MOST_STRAY_ROWS = 4 * PARTITION_ROWS


def survey(scan: Scan, workers: Workers) -> tuple[PartitionReader, list[Partition], Log]:
    """The reader, the partitions that hold any of the phases asked for, and the sample."""
    reader = PartitionReader(scan._map, [] if scan._phases == ["all"] else scan._phases, np.zeros(0, np.uint64))
    censuses = list(workers.map(reader.census, scan._partitions, processes=True))
    phases = set[str]().union(*(census.phases for census in censuses))
    if len(phases) > 1 and not scan._phases:
        raise several_phases(scan.source, phases)
    for name in sorted(set(reader.phases) - phases):
        raise LogError(f"{scan.source}: has no phase {shown(name)}. {choices(name, sorted(phases))}")
    wanted = {part: census.wanted_rows for part, census in zip(scan._partitions, censuses, strict=True)}

    marks = np.concatenate([censuses.pop().marks for _ in scan._partitions])
    marks.sort()
    repeats = marks[1:][marks[1:] == marks[:-1]]
    reader = replace(reader, shared=np.unique(repeats))
    if (share := (len(repeats) + len(reader.shared)) / len(marks)) * scan.n_rows > _MOST_STRAY_ROWS:
        raise LogError(
            f"{scan.source}: about {share:.0%} of its rows belong to episodes that lie in several partitions, and the "
            f"limit is {_MOST_STRAY_ROWS:,} rows. Sort it by episode, and save it again."
        )
    sample = _sample(scan, reader, {part: rows for part, rows in wanted.items() if rows}, workers)
    # A partition may hold, with its phase left empty, part of an episode that is wanted.
    return reader, [part for part, rows in wanted.items() if rows or len(reader.shared)], sample


def _sample(scan: Scan, reader: PartitionReader, rows: dict[Partition, int], workers: Workers) -> Log:
    places = np.unique(np.linspace(0, len(rows) - 1, _SAMPLED_PARTITIONS).round().astype(int))
    chosen = [list(rows)[place] for place in places]
    share = SAMPLE_ROWS / sum(rows[part] for part in chosen)

    def some_of(partition: Partition) -> pd.DataFrame | None:
        log, _ = reader.read(partition)
        return log and log.select(marks_of(log.by_episode("episode")) / 2.0**64 <= share).rows

    parts = [part for part in workers.map(some_of, chosen, processes=True) if part is not None and len(part)]
    if not parts:
        raise LogError(f"{scan.source}: no episode lies in one partition. Sort it by episode, and save it again.")
    texts = {name: "str" for part in parts for name in part.select_dtypes("category")}
    frame = pd.concat([part.astype({name: texts[name] for name in part.select_dtypes("category")}) for part in parts])
    sample = validate(from_frame(f"{scan.source} (a sample of it)", frame))
    if with_one_coin_if_so(sample) is not sample:
        raise LogError(
            f"{scan.source}: no episode in a sample ever changes its arm, as in a session-level A/B test. "
            "If it is one, make each episode's later rows ineligible."
        )
    sample = with_declarations(
        screened(replace(sample, concerns=())), scan._features, scan._changed_by_approval, scan._lower_is_better
    )
    for concern in sample.concerns:
        warn(concern.code, concern.message)
    return replace(sample, pools_phases=True)
