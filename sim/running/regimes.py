"""Trials in which each episode follows one regime of a design."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

import ope
from ope.arrays import Ints
from ope.files.reading import from_frame
from ope.log.dependence import blocks_of
from ope.log.regime_reading import attach_regimes
from ope.log.regimes import BLOCK, PROBABILITIES, REGIME
from ope.log.validation import validate
from policies.planning.design import Design, draw_blocks
from sim.grounding.grounded import Grounded
from sim.running.batch import PythonRouting, Routing, routing, stream_key
from sim.running.columns import Chunk


@dataclass(frozen=True)
class RegimeTrial:
    """A design in a world. `routers` has each regime in the form that the simulator runs."""

    grounded: Grounded
    design: Design
    seed: int
    routers: tuple[Routing, ...]

    @classmethod
    def of(cls, grounded: Grounded, design: Design, seed: int) -> "RegimeTrial":
        """Check that each regime fits the world."""
        return cls(grounded, design, seed, tuple(routing(grounded, policy) for policy in design.regimes.values()))

    @property
    def slowest_router(self) -> Routing:
        """A regime that runs in Python, if there is one. That decides how many threads the trial may use."""
        return max(self.routers, key=lambda router: isinstance(router, PythonRouting))

    def draw(self, numbers: Ints) -> tuple[Ints, Ints]:
        """Return the regime of each of these episodes, and its block among its task's. Both have shape [episodes]."""
        n_tasks, size = len(self.grounded.tasks), len(self.design.regimes)
        (block, position), regime = np.divmod(numbers // n_tasks, size), np.empty(len(numbers), dtype=np.int64)
        for each in np.unique(block):
            uniforms = np.random.default_rng([stream_key(self.seed, "regimes"), each]).random((n_tasks, 1 + size))
            inside = block == each
            regime[inside] = draw_blocks(self.design, uniforms)[numbers[inside] % n_tasks, position[inside]]
        return regime, block

    def frame(self, numbers: Ints, text: bool) -> pd.DataFrame:
        """Play consecutive episodes, and return their rows. The columns' types are the same for any episodes."""
        regime, block = self.draw(numbers)
        chunks = (
            Chunk(self.grounded, self.routers[k], self.seed, numbers[regime == k], text=text) for k in np.unique(regime)
        )
        rows = pd.concat(chunk.frame() for chunk in chunks).sort_values("episode", kind="stable", ignore_index=True)
        episode = rows["episode"].to_numpy() - numbers[0]
        names = pd.Categorical.from_codes(regime[episode], pd.Index(list(self.design.regimes)))
        return rows.assign(**{REGIME: names, BLOCK: block[episode]})

    def stored_frame(self, numbers: Ints, text: bool) -> pd.DataFrame:
        """Return the same rows, with the column from which `read_log` learns the regimes."""
        rows = self.frame(numbers, text)
        return rows.assign(**{PROBABILITIES: self.log(rows, {}).to_frame()[PROBABILITIES]})

    def log(self, rows: pd.DataFrame, config: dict[str, Any]) -> ope.Log:
        """Return the log of these rows, without `read_log`'s statistical tests of the randomization."""
        table = from_frame(f"{self.grounded.world.id} trial", rows)
        log = attach_regimes(validate(table, has_regimes=True), table, self.design.regimes)
        return replace(log, blocks=blocks_of(log), config=config)
