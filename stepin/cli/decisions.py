"""Commands that plan a trial, choose from its log, and confirm the choice."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from stepin.cli import options as o
from stepin.cli.logs import read
from stepin.cli.output import print_json, print_result, printable, tell

PlanPath = Annotated[Path, Argument(metavar="PLAN.toml", help="A plan; see docs/planning.md.")]


def plan(
    file: Annotated[Path | None, Argument(metavar="[PLAN.toml]", help="Alone, this prints its hash.")] = None,
    effect: Annotated[float | None, Option(metavar="D", help="The least gain worth detecting.")] = None,
    pilot: Annotated[Path | None, Option(metavar="LOG", help="Size the trial from this log.")] = None,
    world: Annotated[str | None, Option(metavar="W", help="Or from this simulated world.")] = None,
    success: Annotated[float | None, Option(metavar="RATE", help="Or from this rate, with --decisions.")] = None,
    decisions: Annotated[float | None, Option(metavar="N", help="Eligible decisions per episode.")] = None,
    objections: Annotated[float, Option(metavar="RATE", help="With shadow verdicts, the share not approved.")] = 1.0,
    policy: o.Policies = None,
    power: Annotated[float, Option(metavar="P", help="The chance of detecting the effect.")] = 0.8,
    episode_cost: Annotated[float, Option(metavar="MONEY", help="The price of one episode.")] = 0.0,
    review_cost: Annotated[float, Option(metavar="MONEY", help="The price of one review.")] = 0.0,
    rare: Annotated[float | None, Option(metavar="RATE", help="Also size for halving an event this rare.")] = None,
    optimize: Annotated[bool, Option("--optimize", help="Design the coin for these candidates.")] = False,
    floor: Annotated[float, Option(metavar="P", help="The least chance that the coin may give an arm.")] = 0.05,
    estimator: Annotated[str | None, Option(metavar="NAME", help="Default: the plan's, or auto.")] = None,
    shadow: Annotated[str | None, Option(metavar="auto|off", help="Default: the plan's, or auto.")] = None,
    cluster: o.Cluster = None,
    map: o.Map = None,
    out: Annotated[Path | None, Option(metavar="PLAN.toml", help="Write a plan, with limits and the coin.")] = None,
    overwrite: o.Overwrite = False,
    as_json: o.Json = False,
) -> None:
    """Work out the episodes, cost and coin that a trial needs."""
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
    source: Any
    source, usual = planning.source_of(world) if world else (pilot and read(pilot, map, None, None), {})
    if success is not None and decisions is not None:
        source = policies.BaseRates(success, decisions, objections)
    draft = planning.drafted(file, policy, usual, estimator=estimator, shadow=shadow, cluster=cluster)
    sizing = policies.size_trial(
        source,
        draft,
        effect,
        power=power,
        episode_cost=episode_cost,
        review_cost=review_cost,
        rare=rare,
        floor=floor if optimize else None,
    )
    if out:
        tell(f"Wrote {out}, whose hash is {planning.write_plan(draft, sizing, effect, out, overwrite)}")
    return print_result(sizing, as_json)


def select(
    log: o.LogPath,
    plan: PlanPath,
    registered: Annotated[str | None, Option(metavar="HASH", help="The plan's hash from before the trial.")] = None,
    map: o.Map = None,
    features: o.Features = None,
    phase: o.Phase = None,
    changed_by_approval: o.Changed = None,
    as_json: o.Json = False,
) -> None:
    """Choose among a plan's candidates, and explain each rejection."""
    import policies

    terms = policies.read_plan(plan)
    print_result(
        policies.select(read(log, map, features, phase, changed_by_approval), terms, registered=registered), as_json
    )


def confirm(
    policy: Annotated[str, Argument(metavar="POLICY", help="The frozen router or rule.")],
    log: Annotated[Path | None, Argument(metavar="[LOG]", help="Its confirmation log, finished or not.")] = None,
    world: Annotated[str | None, Option(metavar="W", help="Or run fresh episodes in this world.")] = None,
    baseline: o.Baseline = "never",
    cost: Annotated[float | None, Option(metavar="C", help="Of one review. Default: the router's, or 0.")] = None,
    episodes: Annotated[
        int, Option(metavar="N", min=2, help="The planned size; keep it the same at every look. A world stops there.")
    ] = 2280,
    least_gain: Annotated[float, Option(metavar="D", help="Stop once the net gain is surely below this.")] = 0.0,
    guard: Annotated[o.Names, Option(metavar="NAME", help="Stop if this outcome surely falls. Repeatable.")] = None,
    explored: Annotated[Path | None, Option(metavar="LOG", help="The log on which the policy was chosen.")] = None,
    order: o.Order = None,
    outcome: o.Outcome = None,
    seed: o.Seed = 0,
    cluster: o.Cluster = None,
    shadow: o.Shadow = "auto",
    map: o.Map = None,
    features: o.Features = None,
    phase: o.Phase = None,
    as_json: o.Json = False,
) -> None:
    """Test a frozen policy on fresh episodes. You may look early."""
    import policies
    from ope.errors import InputError
    from stepin import planning
    from stepin.specs import named_policy

    if (log is None) == (world is None):
        raise InputError("Give either a confirmation LOG or --world W.")
    (_, frozen), (name, rival) = named_policy(policy), named_policy(baseline)
    own = frozen.cost if isinstance(frozen, policies.Router) else 0.0
    fresh: Any
    if log:
        fresh, price = read(log, map, features, phase), own if cost is None else cost
    else:
        fresh, price = planning.fresh_batches(str(world), episodes, seed, own if cost is None else cost)
    result = policies.confirm(
        frozen,
        fresh,
        cost=price,
        against={name: rival},
        outcome=outcome,
        guards=o.names(guard) or (),
        least_gain=least_gain,
        planned=episodes,
        explored=read(explored, map if log else None, features, None) if explored else None,
        order=order,
        cluster=cluster,
        shadow=shadow,
    )
    print_result(result, as_json)
    if not as_json:
        doubt = result.table["note"].iloc[0]
        advice = (
            f"Stop for {result.stop}."
            if result.stop
            else f"Not yet: {doubt}."
            if doubt
            else "More episodes may settle it."
        )
        print(f"\n{result.verdict.capitalize()}. {printable(advice)}")
