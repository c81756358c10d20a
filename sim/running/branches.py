"""Trials in which every policy of a design is run from each root, as `stepin.branch` runs them on a real agent."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from ope.arrays import Ints
from ope.log.branches import PATH
from ope.log.regimes import BLOCK, REGIME
from sim.running.columns import Chunk
from sim.running.regimes import RegimeTrial


@dataclass(frozen=True)
class BranchTrial(RegimeTrial):
    """Each regime plays every root, and its shares are not used.

    Nothing has to be replayed. The regimes have the same random numbers, and an episode is given new ones whenever a
    treatment does not approve. So two episodes are one run until they part, and independent from then on.
    """

    def frame(self, numbers: Ints, text: bool) -> pd.DataFrame:
        """Play these roots, and return the rows of an episode for each root and regime."""
        names, parts = pd.Index(list(self.design.regimes)), []
        for regime, router in enumerate(self.routers):
            rows = Chunk(self.grounded, router, self.seed, numbers, text=text, branches=True).frame()
            root = rows["episode"].to_numpy(np.int64)
            rows[REGIME] = pd.Categorical.from_codes(np.full(len(rows), regime), names)
            # Blocks are numbered within a task, and the roots take the tasks in turn, so each root is one block.
            parts.append(rows.assign(episode=root * len(names) + regime, **{BLOCK: root // len(self.grounded.tasks)}))
        rows = pd.concat(parts).sort_values("episode", kind="stable", ignore_index=True)

        # A path is named by a hash of the steps and the arms of its interventions so far.
        arm = rows["assigned"].to_numpy() * (rows["verdict"] != "approve").to_numpy()
        marks = pd.util.hash_array(rows["step"].to_numpy(np.int64) * self.grounded.world.n_arms + arm) >> np.uint64(24)
        return rows.assign(**{PATH: pd.Series(marks.astype(np.int64) * (arm > 0)).groupby(rows["episode"]).cumsum()})
