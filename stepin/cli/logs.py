"""Commands that take a LOG."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from stepin.cli import options as o
from stepin.cli.output import (
    print_findings,
    print_json,
    print_ranking,
    print_result,
    print_sentences,
    print_table,
    tell,
)

if TYPE_CHECKING:
    import ope


def read(path: Path, pairs: o.Names, features: o.Names, phase: o.Names, changed: o.Names = None) -> "ope.Log":
    import ope

    return ope.read_log(path, **_reading(pairs, features, phase, changed))


def _reading(pairs: o.Names, features: o.Names, phase: o.Names, changed: o.Names) -> dict[str, Any]:
    from stepin.specs import column_map

    declared = {"features": o.names(features), "changed_by_approval": o.names(changed) or ()}
    return {"map": column_map(pairs or []), "phase": phase, **declared}


def check(
    log: o.LogPath,
    map: o.Map = None,
    features: o.Features = None,
    phase: o.Phase = None,
    plan: Annotated[Path | None, Option(metavar="PLAN.toml", help="Say whether this plan stops the trial.")] = None,
    order: o.Order = None,
    as_json: o.Json = False,
) -> None:
    """Validate a log, and show whether the trial ran as designed."""
    import ope
    import policies

    health = ope.check(rows := read(log, map, features, phase))
    if plan:
        health = replace(health, table=health.table.assign(stop=policies.read_plan(plan).stop_reason(rows, order)))
    print_result(health, as_json)


def effects(
    log: o.LogPath,
    by: o.By = None,
    estimand: Annotated[str, Option(metavar="local|once|proximal", help="Which effect of a review.")] = "local",
    controls: Annotated[
        str | None, Option(metavar="FORMULA", help="Features that only cut variance, as in 'a + b'.")
    ] = None,
    moderators: Annotated[
        str | None, Option(metavar="FORMULA", help="Model the effect as linear in these terms.")
    ] = None,
    numerator: Annotated[
        str | None, Option(metavar="P|COLUMN", help="For proximal. Default: the mean propensity.")
    ] = None,
    scale: Annotated[
        str, Option(metavar="difference|ratio", help="For proximal. ratio is EMEE, for a result that is 0 or 1.")
    ] = "difference",
    rank: Annotated[bool, Option("--rank", help="Rank the groups by risk and by effect.")] = False,
    outcome: o.Outcome = None,
    lower_is_better: o.Lower = None,
    cluster: o.Cluster = None,
    shadow: o.Shadow = "auto",
    map: o.Map = None,
    features: o.Features = None,
    phase: o.Phase = None,
    changed_by_approval: o.Changed = None,
    as_json: o.Json = False,
) -> None:
    """Estimate where one review helps or hurts."""
    import ope

    result = ope.effects(
        read(log, map, None, phase, changed_by_approval),
        by,
        estimand=estimand,
        controls=controls,
        moderators=moderators,
        numerator=numerator,
        outcome=outcome,
        cluster=cluster,
        shadow=shadow,
        features=o.names(features),
        scale=scale,
        lower_is_better=o.names(lower_is_better) or (),
    )
    if not rank:
        return print_result(result, as_json)
    if as_json:
        return print_json(result.ranking())
    print_ranking(result.ranking(), result._decimals)
    return print_sentences(result.notes)


def dose(
    log: o.LogPath,
    outcome: o.Outcome = None,
    cluster: o.Cluster = None,
    shadow: o.Shadow = "auto",
    map: o.Map = None,
    features: o.Features = None,
    phase: o.Phase = None,
    changed_by_approval: o.Changed = None,
    as_json: o.Json = False,
) -> None:
    """Estimate what more reviews do, beside what a naive regression says."""
    import ope

    result = ope.dose_response(
        read(log, map, features, phase, changed_by_approval), outcome=outcome, cluster=cluster, shadow=shadow
    )
    if not as_json:
        print_table(result.curve if result.curve["arm"].nunique() > 1 else result.curve.drop(columns="arm"))
        print()
    print_result(result, as_json)


def evaluate(
    log: o.LogPath,
    more: o.MorePolicies = None,
    policy: o.Policies = None,
    baseline: o.Baseline = "never",
    estimator: o.Estimator = "auto",
    outcome: Annotated[o.Names, Option(metavar="NAME", help="outcome_NAME, cost_NAME, or all. Repeatable.")] = None,
    basis: Annotated[
        str | None, Option(metavar="FORMULA", help="For snmm: what blips are linear in. Default: learned.")
    ] = None,
    bounds: Annotated[
        str | None, Option(metavar="betting|bernstein", help="Add limits that use no normal approximation.")
    ] = None,
    outcome_range: Annotated[
        tuple[float, float] | None,
        Option(metavar="LOW HIGH", help="The least and greatest outcome possible, for bounds."),
    ] = None,
    lower_is_better: o.Lower = None,
    cluster: o.Cluster = None,
    shadow: o.Shadow = "auto",
    map: o.Map = None,
    features: o.Features = None,
    phase: o.Phase = None,
    changed_by_approval: o.Changed = None,
    jobs: o.Jobs = None,
    scheduler: o.Scheduler = None,
    partition_rows: Annotated[
        int | None,
        Option(metavar="N", min=1, help="Score a longer Parquet log in parts this long. Default: past 3 million rows."),
    ] = None,
    as_json: o.Json = False,
) -> None:
    """Estimate what each policy would gain over a baseline."""
    import ope
    from ope.log.partitions import MOST_ROWS_IN_MEMORY, PARTITION_ROWS, is_scannable
    from stepin.specs import named_policies, named_policy

    candidates, (_, base) = named_policies(policy, more), named_policy(baseline)
    how, scan = _reading(map, features, phase, changed_by_approval), None
    if partition_rows or is_scannable(log):
        scan = ope.scan_log(log, **how, partition_rows=partition_rows or PARTITION_ROWS)
    result = ope.evaluate(
        scan if scan and scan.n_rows > (partition_rows or MOST_ROWS_IN_MEMORY) else ope.read_log(log, **how),
        candidates,
        baseline=base,
        estimator=estimator,
        cluster=cluster,
        shadow=shadow,
        outcomes=outcome,
        basis=basis,
        bounds=bounds,
        outcome_range=outcome_range,
        lower_is_better=o.names(lower_is_better) or (),
        jobs=jobs,
        scheduler=scheduler,
    )
    print_result(result, as_json)


def report(
    log: o.LogPath,
    more: o.MorePolicies = None,
    policy: o.Policies = None,
    out: Annotated[Path, Option(metavar="PATH", help="The page to write, or a folder for report.html.")] = Path(
        "report.html"
    ),
    baseline: o.Baseline = "never",
    cost: o.Cost = 0.0,
    by: o.By = None,
    estimator: o.Estimator = "auto",
    seed: o.Seed = 0,
    outcome: o.Outcome = None,
    cluster: o.Cluster = None,
    shadow: o.Shadow = "auto",
    map: o.Map = None,
    features: o.Features = None,
    phase: o.Phase = None,
    changed_by_approval: o.Changed = None,
    overwrite: o.Overwrite = False,
    as_json: o.Json = False,
) -> None:
    """Write a page of effects, gains and a learned router."""
    from ope.errors import gathered_warnings
    from ope.files.writing import check_free, staged
    from stepin.answer import answer
    from stepin.findings import analyse
    from stepin.report.page import render
    from stepin.specs import named_policies, named_policy

    out = o.page_path(out)
    check_free(out, overwrite)
    candidates, base = named_policies(policy or ["always"], more), named_policy(baseline)
    with gathered_warnings() as warnings:
        findings = analyse(
            read(log, map, features, phase, changed_by_approval),
            candidates,
            baseline=base,
            cost=cost,
            by=by,
            estimator=estimator,
            cluster=cluster,
            shadow=shadow,
            outcome=outcome,
            seed=seed,
            progress=lambda _: None,
        )
    conclusion = answer(findings)
    page = render(findings, conclusion, warnings)
    with staged(out, overwrite) as draft:
        draft.write_text(page, encoding="utf-8")
    print_findings(findings.table, conclusion, as_json)
    tell(f"Wrote {out}")
