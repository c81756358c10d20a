"""`describe`: summary statistics of traces in which nothing was randomized."""

import math
from collections import Counter
from dataclasses import dataclass

import pandas as pd

from ope.analysis.results import Result
from policies.rules.rule import parse_rule
from stepin.traces.importing import Files, batches_of
from stepin.traces.session import Session

_MAX_K = 4
_PASS = 1 - 1e-6  # a run passes if its outcome is 1, up to rounding


@dataclass(frozen=True, eq=False, repr=False)
class Description(Result):
    """The result of `describe`, with one row per model and task type."""

    _decimals = 3
    _plotted = ("model", "mean_outcome", "Mean outcome")
    _split_by = "task_type"


def describe(files: Files, eligible: str = "always", *, encoding: str | None = None) -> Description:
    """Summarize traces: their outcomes, pass^k, error rates, and the calls that a trial would randomize.

    Args:
        files: Trace files, folders of them, or a table from `import_traces`.
        eligible: A rule for the calls that a trial would randomize. It may read `tool`, `step`, `errors` and
            `repeats`, as in a live trial.
        encoding: The encoding of the traces, such as "cp1250". Default: Unicode, or else Windows-1252.

    Returns:
        One row per model and task type. `calls` and `eligible` are means per session, and `error_rate` is per call.

    Examples:
        >>> import sim
        >>> from stepin.traces import describe
        >>> _ = sim.Traffic().write("traffic.jsonl", 50, overwrite=True)
        >>> int(describe("traffic.jsonl", eligible="step > 0").to_frame()["sessions"].sum())
        50
    """
    rule = parse_rule(eligible)
    rows = []
    for batch in batches_of(files, encoding=encoding):
        features = [row for k, session in enumerate(batch) for row in _call_features(k, session)]
        calls = pd.DataFrame(features, columns=["session", "tool", "step", "errors", "repeats"])
        eligible_calls = Counter(calls["session"][rule.choose(calls.drop(columns="session")) > 0] if features else ())
        for k, each in enumerate(batch):
            about = {"model": each.model or "unknown", "task_type": each.task_type or "unknown", "task": each.task}
            counts = {"calls": each.calls, "errors": each.errors, "eligible": eligible_calls[k]}
            rows.append({**about, **counts, "outcome": each.outcome})
    groups = pd.DataFrame(rows).astype({"outcome": float}).groupby(["model", "task_type"])
    table = pd.DataFrame([{"model": model, "task_type": kind, **_summarize(part)} for (model, kind), part in groups])
    notes = (
        "These statistics are descriptive. They show neither what a review would do, nor which model is better.",
        "pass^k is the probability that k runs of a task all have an outcome of 1, over the tasks with k runs or more.",
        "To size a trial, give stepin plan the mean outcome as --success, and the eligible calls as --decisions.",
    )
    return Description(table.assign(method="descriptive"), notes)


def _call_features(number: int, session: Session) -> list[tuple[object, ...]]:
    """Return (`number`, tool, step, earlier errors, earlier identical calls) for each of the agent's calls."""
    rows: list[tuple[object, ...]] = []
    made: Counter[tuple[str, str]] = Counter()
    errors = 0
    for event in session.events:
        errors += event.error
        if (event.role, event.kind) == ("assistant", "call"):
            rows.append((number, event.tool, len(rows), errors, made[event.tool, event.text]))
            made[event.tool, event.text] += 1
    return rows


def _summarize(sessions: pd.DataFrame) -> dict[str, float]:
    """Return the statistics of one group of sessions."""
    scored = sessions.dropna(subset=["outcome", "task"])
    runs = (scored["outcome"] >= _PASS).groupby(scored["task"]).agg(["sum", "size"]).to_numpy().tolist()
    row = {"sessions": len(sessions), "mean_outcome": sessions["outcome"].mean()}
    for k in range(1, _MAX_K + 1):
        by_task = [math.comb(passes, k) / math.comb(count, k) for passes, count in runs if count >= k]
        row[f"pass^{k}"] = sum(by_task) / len(by_task) if by_task else math.nan
    calls = sessions["calls"].sum()
    rate = sessions["errors"].sum() / calls if calls else math.nan
    return row | {"calls": sessions["calls"].mean(), "error_rate": rate, "eligible": sessions["eligible"].mean()}
