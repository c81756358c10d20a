"""The result of `branch`."""

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import pandas as pd

import ope
from ope.log.outcomes import cost_names
from stepin.branching.running import Progress
from stepin.live.regimes import Regimes

ERROR_COLUMNS = ("root", "task", "kind", "message")


@dataclass(frozen=True, eq=False, repr=False)
class Branching(ope.Evaluation):
    """The result of `branch`: a row for each policy, with the columns of `ope.evaluate`, and more in docs/branching.md.

    Attributes:
        errors: The `root`, `task`, `kind` and `message` of each root that "diverged" in a replay, or in which the agent
            "crashed".
    """

    errors: pd.DataFrame = field(default_factory=pd.DataFrame)

    _headline = ("policy", "value", "gain", "se", "low", "high", "missing_low", "missing_high", "reviews")
    _details = ("rescue", "rescue_low", "rescue_high", "harm", "harm_low", "harm_high", "cost_money", "cost_tokens")


def summarize(path: Path, regimes: Regimes, progress: Progress, tasks: int, outcome: str | None) -> Branching:
    """Evaluate each policy on its own paths. `tasks` is the number of roots that were asked for."""
    log = ope.read_log(path)
    (_, baseline), *policies = zip(regimes.names, regimes.policies, strict=True)
    ran = set(log.by_episode("regime"))  # Under a cap, a few roots may not have reached every policy.
    outcome = log.outcome_name(outcome)
    candidates = {name: policy for name, policy in policies if name in ran}
    result = ope.evaluate(log, candidates, baseline=baseline, outcomes=[outcome, *cost_names(log)])

    table = result.table[result.table["outcome"] == outcome].reset_index(drop=True)
    for name in cost_names(log):
        costs = [result.value(policy, name).columns(name, f"{name}_") for policy in table["policy"]]
        table = table.join(pd.DataFrame(costs))
    errors = pd.DataFrame(sorted(progress.errors), columns=list(ERROR_COLUMNS))
    counts = errors["kind"].value_counts()
    table = table.assign(
        roots=progress.roots, diverged_roots=counts.get("diverged", 0), crashed_roots=counts.get("crashed", 0)
    )
    table = table.assign(steps=progress.steps, split_test_steps=progress.direct_steps)

    saved = 1 - progress.steps / max(progress.direct_steps, 1)
    notes = [
        f"{progress.roots:,} roots took {progress.steps:,} fresh steps. A split test with as many episodes of each "
        f"policy would take {progress.direct_steps:,}, so {saved:.0%} were saved.",
        f"Spent: {', '.join(f'{name} {amount:,.6g}' for name, amount in sorted(progress.spent.items())) or 'nothing'}.",
    ]
    if progress.roots < tasks:
        notes.append(f"max_spend was reached, so {tasks - progress.roots:,} roots, picked at random, were not started.")
    if "placebo" in ran:
        notes.append("The placebo takes the baseline's own arms on a run of its own, so its rescue and harm are noise.")
    own: Any = {each.name: getattr(result, each.name) for each in fields(result)}
    return Branching(**own | {"table": table, "notes": (*notes, *result.notes)}, errors=errors)
