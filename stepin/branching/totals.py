"""A branch file as a log with one row for each root and policy, which is all that `branch` needs for its result.

The roots are read one at a time, so their calls are never in memory together.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from sqlite3 import Connection

import pandas as pd

import ope
from ope.arms import Arms
from ope.errors import warn
from ope.log.branches import PATH
from ope.log.failures import review_failures
from ope.log.live.path_episodes import episodes_of, stored_config
from ope.log.live.paths import Record, Root, load_root
from ope.log.regimes import BLOCK, REGIME
from ope.policy import Never

REVIEWS = "cost_reviews"  # An episode's count of reviews, which is estimated as a cost is.


@dataclass
class Totals:
    """What is kept of each root.

    Attributes:
        rows: Each episode's outcomes and total costs.
        reviews: How many reviews there were, by (arm, status).
        shares_approvals: Whether any policy went on from a review that approved as if there had been none.
    """

    config: Record
    rows: list[Record] = field(default_factory=list)
    reviews: Counter[tuple[int, str]] = field(default_factory=Counter)
    shares_approvals: bool = False

    @classmethod
    def read(cls, connection: Connection) -> "Totals":
        totals = cls(stored_config(connection) or {})
        for row in connection.execute("SELECT * FROM roots ORDER BY position"):
            root = load_root(connection, row)
            totals.rows += totals._rows(root, row["task"])
            totals.reviews.update(root.reviews)
        return totals

    def _rows(self, root: Root, task: str) -> Iterator[Record]:
        names = self.config["design"]["names"]
        for episode in episodes_of(root, self.config):
            arms, costs = [decision["arm"] for decision in episode["decisions"]], Counter[str]()
            for decision in episode["decisions"]:
                costs.update((decision["review"] or {}).get("costs", {}))
                if "prices" in self.config:
                    costs["price"] += self.config["prices"][decision["arm"]] * decision["eligible"]
            for by_name in episode.get("agent_costs", {}).values():
                costs.update({f"agent_{name}": amount for name, amount in by_name.items()})
            # A review that was drawn, and yet followed as arm 0, was an approval that the path shared.
            self.shares_approvals |= bool(arms) and arms != root.paths[episode["path"]].followed
            row = {"episode": root.number * len(names) + episode["regime"], "task": task, BLOCK: root.number}
            row |= {REGIME: names[episode["regime"]], PATH: episode["path"], "outcome": None}
            row |= (episode["outcomes"] or {}) | {f"cost_{name}": amount for name, amount in costs.items()}
            yield row | {REVIEWS: sum(map(bool, arms))}

    def as_log(self, source: str, arms: Arms) -> ope.Log:
        """Return the log. Its regimes all look like `Never`, and `evaluate` finds each one's paths by its name."""
        rows = pd.DataFrame(self.rows).assign(assigned=0)
        rows = rows.fillna(dict.fromkeys(rows.filter(regex="^cost_"), 0.0))
        results = rows.filter(regex="^outcome").dropna(axis="columns", how="all").columns
        lower = [name for name in self.config["lower_is_better"] if {name, f"outcome_{name}"} & {*results}]
        regimes = dict.fromkeys((name for name in self.config["design"]["names"] if name in {*rows[REGIME]}), Never())
        log = ope.read_log(rows, regimes=regimes, lower_is_better=lower)
        failures = review_failures(self.reviews, arms)
        for each in failures:
            warn(each.code, f"{source}: {each}.")
        return replace(log, source=source, faults=(*log.faults, *failures))
