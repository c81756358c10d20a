"""The rows of an evaluation, and the sentences under them."""

from collections.abc import Callable, Mapping
from typing import Any

from ope.analysis.evaluation.comparison import Comparison
from ope.analysis.evaluation.costs import spending
from ope.analysis.evaluation.ranges import missing_by_arm
from ope.analysis.evaluation.rescue import rescue_and_harm
from ope.arrays import Floats
from ope.diagnostics import Code, Diagnostic
from ope.errors import warn
from ope.inference.estimate import Estimate
from ope.inference.multiplicity import multiplicity_columns
from ope.log.model import Log
from ope.policy import Policy

Row = dict[str, Any]
UNSUPPORTED = Diagnostic(Code.BASELINE_UNSUPPORTED, "the baseline is unsupported")


def outcome_rows(comparisons: Mapping[str, Comparison], estimator: str, lower_is_better: bool) -> list[Row]:
    def more(each: Comparison) -> Row:
        about = {"better": "lower" if lower_is_better else "higher", "doubts": each.doubts(estimator)}
        return each.caveats() | rescue_and_harm(each, lower_is_better) | about

    return _rows(comparisons, lambda each: (each.value, each.gain), more)


def cost_rows(comparisons: Mapping[str, Comparison], costs: Floats) -> list[Row]:
    def more(each: Comparison) -> Row:
        by_blips = any(side.totals_by_blips for side in each.sides)
        method = "model-based: blip model" if by_blips else "weights normalised at each position"
        return {"model_based": by_blips, "method": method, "better": "lower", "doubts": each.doubts_about_support()}

    return _rows(comparisons, lambda each: spending(each, costs), more)


def _rows(
    comparisons: Mapping[str, Comparison],
    figures: Callable[[Comparison], tuple[Estimate, Estimate]],
    more: Callable[[Comparison], Row],
) -> list[Row]:
    found = {}
    for name, each in comparisons.items():
        found[name] = (*figures(each), each.support(), more(each))
        each.policy.shed()
    return joint_rows(found)


def joint_rows(found: Mapping[str, tuple[Estimate, Estimate, Row, Row]]) -> list[Row]:
    """From each policy's value, gain, support and other columns."""
    family = multiplicity_columns([gain for _, gain, _, _ in found.values()])
    return [
        {"policy": name, **value.columns("value", "value_"), **gain.columns("gain"), **support, "df": gain.df}
        | jointly
        | {"figures": (value, gain), **more}
        for (name, (value, gain, support, more)), jointly in zip(found.items(), family, strict=True)
    ]


def labelled(row: Row, comparisons: Mapping[str, Comparison], policies: Mapping[str, Policy]) -> Row:
    comparison = comparisons[row["policy"]]
    fitted, trained_on = comparison.policy.fit, getattr(policies[row["policy"]], "trained_on", None)
    if trained_on is not None and trained_on == comparison.policy.log.fingerprint:  # only routers need the log hashed
        row["doubts"].append(
            Diagnostic(Code.TRAINED_ON_LOG, "the router was trained on this log, so its gain here is optimistic")
        )
    row["doubts"] += [UNSUPPORTED] * (comparison.base is None)
    return row | {
        "episodes": int(fitted.observed.sum()),
        "missing_outcomes": int((~fitted.observed).sum()),
        "cluster": comparison.clusters.by,
        "clusters": comparison.clusters.count,
        "features": ", ".join(fitted.features),
    }


def notes_on(log: Log, comparisons: list[Comparison], scope: str) -> list[str]:
    fitted = max((each.policy.fit for each in comparisons), key=lambda each: each.shadow.used)
    methods = {each.policy.scored.method for each in comparisons}
    others = " (for the first policy; the method column has the rest)" * (len(methods) > 1)
    notes = [f"Method{scope}: {comparisons[0].policy.scored.method}{others}."]
    if any(each.model_based for each in comparisons):
        notes.append(
            "In a model-based row, a model stands in for episodes that follow the policy throughout. "
            "It can be biased if reviews interact strongly, so confirm the winner on fresh episodes."
        )
    notes += [comparisons[0].clusters.announce(), *fitted.shadow.notes(scope), fitted.inputs_note()]
    missing = ~fitted.observed
    return notes + missing_note(fitted.outcome, int(missing.sum()), log.n_episodes, missing_by_arm(log, missing))


def missing_note(outcome: str, missing: int, episodes: int, by_arm: list[int]) -> list[str]:
    if not missing:
        return []
    note = (
        f"{missing:,} of {episodes:,} episodes have a missing {outcome} and are left out "
        f"({', '.join(f'{count:,} drew arm {arm}' for arm, count in enumerate(by_arm))}). missing_low and "
        "missing_high give the gain had they ended as badly or as well for the policy as the outcome's range allows."
    )
    warn(Code.MISSING_OUTCOMES, note)
    return [note]
