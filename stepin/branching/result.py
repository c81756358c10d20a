"""The result of `branch`."""

from dataclasses import dataclass, field

import pandas as pd

import ope
from ope.analysis.results import Result
from ope.diagnostics import Code
from ope.errors import gathered_warnings, listed, shown, warn
from ope.log.live.path_episodes import warn_of_divergence
from ope.log.outcomes import Outcome, cost_names
from ope.models.shadow import shadow_notes
from ope.policy import Never
from stepin.branching.running import Progress
from stepin.branching.totals import REVIEWS, Totals
from stepin.live.database import Database
from stepin.live.design import Design

ERROR_COLUMNS = ("root", "task", "kind", "message")


@dataclass(frozen=True, eq=False, repr=False)
class Branching(Result):
    """The result of `branch`: a row for each policy. docs/branching.md explains the columns.

    Attributes:
        errors: The `root`, `task`, `kind` and `message` of each root that "diverged" in a replay, or in which the agent
            "crashed".
    """

    errors: pd.DataFrame = field(default_factory=pd.DataFrame)

    _plotted = ("policy", "gain", "Gain over the baseline")
    _headline = ("policy", "value", "gain", "se", "low", "high", "missing_low", "missing_high", "reviews")
    _details = ("rescue", "rescue_low", "rescue_high", "harm", "harm_low", "harm_high", "cost_money", "cost_tokens")


def summarize(database: Database, design: Design, progress: Progress, tasks: int, outcome: str | None) -> Branching:
    """Evaluate each policy on its own paths. `tasks` is the number of roots that were asked for."""
    assert design.regimes is not None
    errors = pd.DataFrame(sorted(progress.errors), columns=list(ERROR_COLUMNS))
    warn_of_divergence(str(database.path), errors.loc[errors["kind"] == "diverged", "message"].tolist())
    totals = database.read(Totals.read)
    log = totals.as_log(str(database.path), design.logging_policy.arms)
    outcome, baseline = log.outcome_name(outcome), str(design.regimes.policies[0])
    assert log.regimes is not None
    ran = dict.fromkeys(log.regimes.names[1:], Never())  # Under a cap, a few roots may not reach every policy.
    with gathered_warnings(pass_on=False) as warnings:
        result = ope.evaluate(log, ran, outcomes=[outcome])
    for each in warnings:  # That one counts the episodes by arm, which this log does not hold.
        if each.code is not Code.MISSING_OUTCOMES:
            warn(each.code, each.message)
    with gathered_warnings(pass_on=False):  # They would repeat the outcome's, or seem to be about it.
        by_cost = ope.evaluate(log, ran, outcomes=cost_names(log))

    table = result.table.assign(
        baseline=baseline, shadow=totals.shares_approvals, **design.logging_policy.arms.control_column
    )
    for name in cost_names(log):
        costs = pd.DataFrame(by_cost.value(policy, name).columns(name, f"{name}_") for policy in ran)
        table = table.assign(reviews=costs[name]) if name == REVIEWS else table.join(costs)
    counts = errors["kind"].value_counts()
    table = table.assign(
        roots=progress.roots,
        diverged_roots=counts.get("diverged", 0),
        crashed_roots=counts.get("crashed", 0),
        steps=progress.steps,
        split_test_steps=progress.direct_steps,
    )
    notes = [
        f"Gains in {outcome} are over {shown(baseline, 200)}, from paired runs.",
        Outcome.of(log, outcome).direction_note,
        result._assumptions[0],
        *shadow_notes(totals.shares_approvals, None),
        *_notes_on_the_run(progress, tasks, table),
    ]
    if len(heavy := by_cost.table.loc[[Code.HEAVY_TAIL in each for each in by_cost.table["diagnostics"]], "outcome"]):
        notes.append(f"A few roots make up most of {listed(heavy.unique())}, so those intervals may be too narrow.")
    return Branching(table, tuple(notes), errors)


def _notes_on_the_run(progress: Progress, tasks: int, table: pd.DataFrame) -> list[str]:
    saved = 1 - progress.steps / progress.direct_steps if progress.direct_steps else 0
    notes = [
        f"{progress.roots:,} roots took {progress.steps:,} fresh steps. A split test with as many episodes of each "
        f"policy would take {progress.direct_steps:,}, so {saved:.0%} were saved.",
        f"Spent: {', '.join(f'{name} {amount:,.6g}' for name, amount in sorted(progress.spent.items())) or 'nothing'}.",
    ]
    if progress.roots < tasks:
        notes.append(f"max_spend was reached, so {tasks - progress.roots:,} roots, picked at random, were not started.")
    if "placebo" in table["policy"].tolist():
        notes.append("The placebo takes the baseline's own arms on a run of its own, so its rescue and harm are noise.")
    if missing := table["missing_outcomes"].iloc[0]:
        notes.append(
            f"{missing:,} episodes have no outcome. A gain is from the roots where both sides have one, and a value is "
            "the baseline's plus that. missing_low and missing_high give the least and the greatest possible gain."
        )
        warn(Code.MISSING_OUTCOMES, notes[-1])
    return notes
