"""Commands that plan a trial, choose a policy from its log, and confirm the choice."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from stepin.cli import options as o
from stepin.cli.output import print_json, print_result, print_sentences, tell


def plan(
    file: Annotated[
        Path | None, Argument(metavar="[PLAN.toml]", help="A plan to start from. With no flags, print its hash.")
    ] = None,
    *,
    effect: Annotated[float | None, Option(metavar="D", help="The smallest improvement worth detecting.")] = None,
    pilot: Annotated[Path | None, Option(metavar="LOG", help="Size the trial from this pilot log.")] = None,
    world: Annotated[str | None, Option(metavar="W", help="Size the trial from this simulated world.")] = None,
    success: Annotated[float | None, Option(metavar="RATE", help="Size it from this rate and --decisions.")] = None,
    decisions: Annotated[float | None, Option(metavar="N", help="Eligible decisions per episode.")] = None,
    objections: Annotated[float, Option(metavar="RATE", help="The share of shadow verdicts that object.")] = 1.0,
    policy: o.Policies = None,
    power: Annotated[float, Option(metavar="P", help="The probability of detecting the effect.")] = 0.8,
    episode_cost: Annotated[float, Option(metavar="MONEY", help="The price of one episode.")] = 0.0,
    review_cost: Annotated[float, Option(metavar="MONEY", help="The price of one review.")] = 0.0,
    rare: Annotated[float | None, Option(metavar="RATE", help="Also size for halving an event of this rate.")] = None,
    optimize: Annotated[bool, Option("--optimize", help="Design the logging policy for these candidates.")] = False,
    floor: Annotated[float, Option(metavar="P", help="The smallest propensity that --optimize may use.")] = 0.05,
    estimator: Annotated[str | None, Option(metavar="NAME", help="Default: the plan's, or auto.")] = None,
    shadow: Annotated[str | None, Option(metavar="auto|off", help="Default: the plan's, or auto.")] = None,
    cluster: o.Cluster = None,
    reading: o.Reading,
    out: Annotated[Path | None, Option(metavar="PLAN.toml", help="Write a plan, with its design and limits.")] = None,
    overwrite: o.Overwrite = False,
    as_json: o.Json = False,
) -> None:
    """Work out a trial's size and cost, and recommend its design."""
    import pandas as pd

    import policies
    from ope.errors import InputError
    from ope.files.writing import check_free
    from stepin import planning

    sources = [each for each in (pilot, world, success) if each is not None]
    if file and not sources and effect is None and out is None:
        digest = policies.read_plan(file).digest
        return print_json(pd.DataFrame([{"path": str(file), "hash": digest}])) if as_json else print(digest)
    if len(sources) != 1 or effect is None or (success is None) != (decisions is None):
        raise InputError("Give --effect, and one of --pilot LOG, --world W, or --success RATE with --decisions N.")
    if out:
        check_free(out, overwrite)
    log = reading.read(pilot) if pilot else None
    source: Any
    source, default_candidates = planning.source_of(world) if world else (log, {})
    if success is not None and decisions is not None:
        source = policies.BaseRates(success, decisions, objections)
    draft = planning.draft_plan(file, policy, default_candidates, estimator=estimator, shadow=shadow, cluster=cluster)
    sizing = policies.size_trial(
        source,
        draft,
        effect,
        power=power,
        episode_cost=episode_cost,
        review_cost=review_cost,
        rare=rare,
        floor=floor if optimize else None,
        lower_is_better=o.names(reading.lower_is_better),
    )
    if out:
        digest = planning.write_plan(draft, sizing, effect, out, overwrite, log.outcome_name() if log else "outcome")
        tell(f"Wrote {out}, whose hash is {digest}")
    return print_json(planning.sizing_rows(sizing)) if as_json else print_result(sizing, False)


def select(
    log: o.LogPath,
    plan: Annotated[Path, Argument(metavar="PLAN.toml", help="The trial's plan; see docs/planning.md.")],
    *,
    registered: Annotated[str | None, Option(metavar="HASH", help="The plan's hash from before the trial.")] = None,
    reading: o.Reading,
    as_json: o.Json = False,
) -> None:
    """Choose among a plan's candidates, and explain each rejection."""
    import policies

    declared = policies.read_plan(plan)
    print_result(policies.select(reading.read(log), declared, registered=registered), as_json)


def confirm(
    policy: Annotated[str, Argument(metavar="POLICY", help="The frozen router or rule.")],
    log: Annotated[Path | None, Argument(metavar="[LOG]", help="The confirmation log. It may be unfinished.")] = None,
    *,
    world: Annotated[str | None, Option(metavar="W", help="Run fresh episodes in this world, with no LOG.")] = None,
    baseline: o.Baseline = "never",
    cost: Annotated[str | None, Option(metavar="C", help="As for train. Default: the router's, or 0.")] = None,
    episodes: Annotated[
        int, Option(metavar="N", min=2, help="The planned size; keep it the same at every look. --world stops there.")
    ] = 2280,
    least_gain: Annotated[float, Option(metavar="D", help="Stop once the net improvement is surely below D.")] = 0.0,
    guard: Annotated[o.Names, Option(metavar="NAME", help="Stop if this outcome surely worsens. Repeatable.")] = None,
    explored: Annotated[Path | None, Option(metavar="LOG", help="The log on which the policy was chosen.")] = None,
    order: o.Order = None,
    seed: o.Seed = 0,
    analysis: o.Analysis,
    reading: o.Reading,
    as_json: o.Json = False,
) -> None:
    """Test a frozen policy on fresh episodes. You may look early."""
    import policies
    from ope.errors import InputError
    from stepin import planning
    from stepin.specs import costs_from, named_policies, named_policy

    if (log is None) == (world is None):
        raise InputError("Give either a confirmation LOG or --world W.")
    _, frozen = named_policy(policy)
    against = named_policies([baseline])
    price = (frozen.cost if isinstance(frozen, policies.Router) else 0.0) if cost is None else costs_from(cost)
    fresh: Any
    if log:
        fresh = reading.read(log)
    else:
        fresh, price = planning.fresh_batches(str(world), episodes, seed, price)
    # The explored log is from an earlier trial, with its own phases and regimes, and may lack the guarded outcomes.
    earlier = replace(reading, map=reading.map if log else None, phase=None, lower_is_better=None)
    earlier = replace(earlier, regimes=None) if log else earlier
    result = policies.confirm(
        frozen,
        fresh,
        cost=price,
        against=against,
        guards=o.names(guard),
        least_gain=least_gain,
        planned=episodes,
        explored=earlier.read(explored) if explored else None,
        order=order,
        lower_is_better=o.names(reading.lower_is_better),
        **vars(analysis),
    )
    print_result(result, as_json)
    if not as_json:
        row = result.table.iloc[0]
        advice = "More episodes may settle it." if row["trusted"] else f"The result is not trusted: {row['note']}."
        print_sentences([f"{result.verdict.capitalize()}. {f'Stop for {result.stop}.' if result.stop else advice}"])
