"""What traces with no coin can say."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass

import pandas as pd

from ope.analysis.results import Result
from policies.rules.rule import parse_rule
from stepin.traces.importing import Files, batches_of
from stepin.traces.session import Session

_MOST_K = 4
_PASS = 1 - 1e-6


@dataclass(frozen=True, eq=False, repr=False)
class Description(Result):
    """One row per model and task type."""

    _decimals = 3
    _plotted = ("model", "mean_outcome", "Mean outcome")
    _split_by = "task_type"


def describe(files: Files, eligible: str = "always") -> Description:
    """Outcomes, pass^k, error rates, and the calls that the rule `eligible` would give a coin.

    The rule may read `tool`, `step`, `errors` and `repeats`, as in a live trial.
    """
    rule, rows = parse_rule(eligible), []
    for batch in batches_of(files):
        calls = pd.DataFrame(
            [row for k, each in enumerate(batch) for row in _calls(k, each)],
            columns=["", "tool", "step", "errors", "repeats"],
        )
        points = Counter(calls[""][rule.arms(calls.iloc[:, 1:]) > 0]) if len(calls) else Counter[int]()
        for k, each in enumerate(batch):
            counts = {"calls": sum(e.kind == "call" for e in each.events), "errors": sum(e.error for e in each.events)}
            about = {"model": each.model or "unknown", "task_type": each.task_type or "unknown", "task": each.task}
            rows.append(about | counts | {"outcome": each.outcome, "eligible": points[k]})
    groups = pd.DataFrame(rows).astype({"outcome": float}).groupby(["model", "task_type"])
    table = pd.DataFrame([{"model": model, "task_type": kind, **_figures(part)} for (model, kind), part in groups])
    notes = (
        "These figures are descriptive. They show neither what a review would do, nor which model is better.",
        "pass^k is the chance that k runs of a task all have an outcome of 1, over the tasks with that many runs.",
        "To size a trial, give stepin plan the mean outcome as --success, and the eligible calls as --decisions.",
    )
    return Description(table.assign(method="descriptive"), notes)


def _calls(number: int, session: Session) -> list[tuple[object, ...]]:
    rows, errors, made = list[tuple[object, ...]](), 0, defaultdict[tuple[str, str], int](int)
    for event in session.events:
        errors += event.error
        if (event.role, event.kind) == ("assistant", "call"):
            rows.append((number, event.tool, len(rows), errors, made[event.tool, event.text]))
            made[event.tool, event.text] += 1
    return rows


def _figures(sessions: pd.DataFrame) -> dict[str, float]:
    scored = sessions.dropna(subset=["outcome", "task"])
    runs = (scored["outcome"] >= _PASS).groupby(scored["task"]).agg(["sum", "size"]).to_numpy().tolist()
    figures = {"sessions": len(sessions), "mean_outcome": sessions["outcome"].mean()}
    for k in range(1, _MOST_K + 1):
        chances = [math.comb(passes, k) / math.comb(count, k) for passes, count in runs if count >= k]
        figures[f"pass^{k}"] = sum(chances) / len(chances) if chances else math.nan
    calls = sessions["calls"].sum()
    rate = sessions["errors"].sum() / calls if calls else math.nan
    return figures | {"calls": sessions["calls"].mean(), "error_rate": rate, "eligible": sessions["eligible"].mean()}
