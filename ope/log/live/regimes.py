"""The columns that make a live trial with a design read as a regime log."""

from collections import defaultdict

from ope.files.names import find_name
from ope.log.live.snapshot import Record, Snapshot
from ope.log.regimes import BLOCK, PROBABILITIES, REGIME, probabilities_cell


class RegimeColumns:
    """Adds `regime`, `regime_block` and `regime_probabilities` to the rows of one log.

    Args:
        found: The log's episodes, each with its file.
        phases: The configuration of each phase.
        arms: The number of arms in the log, which may be more than a phase had.
    """

    def __init__(self, found: list[tuple[Snapshot, Record]], phases: dict[str, Record], arms: int) -> None:
        self._phases, self._arms = phases, arms
        features = {name for _, episode in found for each in episode["decisions"] for name in each["features"]}
        self._reads = {name: _columns_read(config, sorted(features)) for name, config in phases.items()}
        self._blocks: dict[str, dict[object, int]] = defaultdict(dict)
        self._cells: dict[object, str] = {}

    def add(self, row: Record, file: Snapshot, episode: Record, decision: Record | None) -> Record:
        """Return the row of a decision, or of an episode that made none, with the three columns."""
        if REGIME in row:  # only a phase without a design can have a feature of this name
            row["regime_feature"] = row.pop(REGIME)
        # Each file numbers its own blocks. In a phase without a design, every episode is a block of its own.
        design, blocks = self._phases[episode["phase"]].get("design"), self._blocks[episode["task"] or ""]
        block = (file.path, "block", episode["block"]) if design else (file.path, "episode", episode["number"])
        row[BLOCK] = blocks.setdefault(block, len(blocks))
        if design:
            row[REGIME] = design["names"][episode["regime"]]
            row[PROBABILITIES] = self._cell(episode["phase"], decision["by_regime"] if decision else ())
        return row

    def _cell(self, phase: str, table: tuple[tuple[float, ...], ...]) -> str:
        """Return a cell of `regime_probabilities`. An empty `table` means that no regime was asked, so none reviews."""
        if (phase, table) not in self._cells:
            names = self._phases[phase]["design"]["names"]
            padded = [[*each, *[0.0] * (self._arms - len(each))] for each in table or [(1.0,)] * len(names)]
            self._cells[phase, table] = probabilities_cell(dict(zip(names, padded, strict=True)), self._reads[phase])
        return self._cells[phase, table]


def _columns_read(config: Record, features: list[str]) -> set[str]:
    """Return the features that a phase's regimes read, as the log spells them. A policy may spell them otherwise."""
    columns = ["step", *features]
    if (reads := config.get("regimes_read")) is None:
        return set(columns)
    return {column for name in reads if (column := find_name(name, columns))}
