"""The file of `stepin.branch`: its tables, and the paths that its events add up to.

A *root* is one task's run. It begins as one *path*, which all the policies share, and forks where they part. Nothing in
the file is ever changed. Each event belongs to one path, and a new path inherits all that its parent had until then.
"""

import json
import sqlite3
from dataclasses import dataclass, field, replace
from typing import Any

from ope.log.live.schema import Format

Record = dict[str, Any]

_STATEMENTS = (
    "CREATE TABLE trial (id TEXT NOT NULL, place TEXT NOT NULL, config TEXT /* JSON */, seed INTEGER)",
    "INSERT INTO trial (id, place) VALUES (:id, :place)",
    """CREATE TABLE roots (
        position INTEGER PRIMARY KEY,  -- in the order in which they started
        number INTEGER NOT NULL UNIQUE,  -- its index in `tasks`
        task TEXT NOT NULL,
        started REAL NOT NULL,
        policies TEXT NOT NULL  -- JSON: the indexes of those that it runs, in the lists under "design" in the config
    )""",
    """CREATE TABLE events (
        root INTEGER NOT NULL,  -- its number
        position INTEGER NOT NULL,  -- counts from 0 within the root
        path INTEGER NOT NULL,  -- counts from 0 within the root
        kind TEXT NOT NULL,  -- `Root.apply` lists the kinds
        data TEXT NOT NULL,  -- JSON. Remembered values, and a review's "unredacted", have had no redaction.
        UNIQUE (root, position)
    )""",
)
BRANCHES = Format("branch file", 0x53747042, 1, _STATEMENTS)  # "StpB"


@dataclass
class Path:
    """One run of the agent, from the start of its root.

    Attributes:
        policies: The indexes of the policies that are still on it.
        values: The events of what it has remembered, by their key, if any, and their number under that key.
        calls: The event of each decision, by step.
        followed: At each step, the arm whose verdict it followed, or 0 if the call ran as proposed.
        path_after: At each step, the number of the path that it was on after the decision.
        results: The event of each call's result, by step.
        verdicts: Reviews of a call that has yet to be decided, by (step, signature, arm).
        end: The event with which it ended, if it has.
    """

    number: int
    policies: list[int]
    values: dict[tuple[str | None, int], Record] = field(default_factory=dict)
    calls: list[Record] = field(default_factory=list)
    followed: list[int] = field(default_factory=list)
    path_after: list[int] = field(default_factory=list)
    results: dict[int, Record] = field(default_factory=dict)
    verdicts: dict[tuple[int, str, int], Record] = field(default_factory=dict)
    end: Record | None = None

    def forked(self, number: int, policies: list[int], arm: int) -> "Path":
        """Return the path on which these policies follow another arm at the latest step."""
        own: Any = {"values": dict(self.values), "calls": list(self.calls), "results": dict(self.results)}
        own |= {"followed": [*self.followed[:-1], arm], "path_after": [*self.path_after[:-1], number], "verdicts": {}}
        return replace(self, number=number, policies=policies, **own)


@dataclass
class Root:
    """One task's paths.

    Attributes:
        policies: The indexes of the policies that it runs.
        events: How many it has.
        steps: How many decisions it has made afresh.
        spent: What its reviews and remembered values have cost, by name.
        reviews: The (arm, status) of each review.
        error: Why a replay could not go on, if one could not. The whole root is then void.
    """

    number: int
    policies: list[int]
    paths: list[Path] = field(default_factory=list)
    events: int = 0
    steps: int = 0
    spent: dict[str, float] = field(default_factory=dict)
    reviews: list[tuple[int, str]] = field(default_factory=list)
    error: str | None = None

    def __post_init__(self) -> None:
        self.paths.append(Path(0, self.policies))

    @property
    def has_ended(self) -> bool:
        return self.error is not None or all(path.end for path in self.paths)

    def apply(self, number: int, kind: str, data: Record) -> None:
        """Add an event to the path with this number."""
        path = self.paths[number]
        self.events += 1
        if kind == "value":  # as `stepin.branching.values` makes it
            path.values[data.get("key"), data["number"]] = data
            self._spend(data["costs"])
        elif kind == "verdict":  # step, signature, arm, review
            path.verdicts[data["step"], data["signature"], data["arm"]] = data["review"]
            self._spend(data["review"]["costs"])
            self.reviews.append((data["arm"], data["review"]["status"]))
        elif kind == "call":  # as `stepin.branching.deciding` makes it. The first of its `sides` stays on this path.
            asked = path.verdicts.items()
            reviews = {arm: review for (_, signature, arm), review in asked if signature == data["signature"]}
            path.calls.append(data | {"reviews": reviews})
            (arm, path.policies), *others = data["sides"]
            path.followed.append(arm)
            path.path_after.append(number)
            path.verdicts.clear()
            self.paths += [path.forked(len(self.paths) + k, policies, arm) for k, (arm, policies) in enumerate(others)]
            self.steps += 1
            self._spend(data.get("costs", {}))
        elif kind == "result":  # step, result, error, proximal
            path.results[data["step"]] = data
        elif kind == "end":  # outcomes, and the error if the agent raised one
            path.end = data
        else:  # "diverged": error
            self.error = data["error"]

    def _spend(self, costs: dict[str, float]) -> None:
        for name, amount in costs.items():
            self.spent[name] = self.spent.get(name, 0.0) + amount


def load_root(connection: sqlite3.Connection, row: sqlite3.Row) -> Root:
    """Return the root of this row of the table `roots`."""
    root = Root(row["number"], json.loads(row["policies"]))
    query = "SELECT path, kind, data FROM events WHERE root = ? ORDER BY position"
    for path, kind, data in connection.execute(query, (root.number,)):
        root.apply(path, kind, json.loads(data))
    return root
