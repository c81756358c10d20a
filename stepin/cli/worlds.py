"""Commands that run a simulated WORLD."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from stepin.cli import options as o
from stepin.cli.output import print_findings, print_json, print_result, printable, tell


def study(
    out: Annotated[
        Path, Option(metavar="DIR", help="The folder for report.html, results.json, the log and the router.")
    ],
    config: Annotated[Path | None, Argument(metavar="[CONFIG.toml]", help="Settings; see docs/study.md.")] = None,
    world: Annotated[str | None, Option(metavar="W", help=f"{o.WORLD_HELP} Default: retail.")] = None,
    seed: Annotated[int | None, Option(metavar="S", help="Seed of the random numbers. Default: 0.")] = None,
    cost: Annotated[
        float | None,
        Option(metavar="C", help="What one review costs, in units of the outcome. Default: 0.01."),
    ] = None,
    cluster: o.Cluster = None,
    shadow: Annotated[
        str | None, Option(metavar="auto|off", help="Whether to use shadow verdicts. Default: auto.")
    ] = None,
    overwrite: o.Overwrite = False,
    as_json: o.Json = False,
) -> None:
    """Run a whole simulated study, from trial to confirmed rule."""
    from ope.files.writing import check_free
    from stepin.config import read_config

    settings = read_config(config, world=world, seed=seed, cost=cost, cluster=cluster, shadow=shadow)
    check_free(out, overwrite, folder=True)
    from stepin.study import run_study, write_study

    folder = config.parent if config else Path()
    result = run_study(settings, lambda stage: tell(f"{stage}..."), folder, world_folder=Path() if world else folder)
    write_study(result, out, overwrite)
    print_findings(result.findings.table, result.answer, as_json)
    tell(f"Wrote {out / 'report.html'}")


def simulate(
    world: o.WorldName,
    episodes: Annotated[int, Option(metavar="N", help="How many episodes; they take the tasks in turn.")],
    out: Annotated[Path, Option(metavar="PATH", help="A .csv, .tsv, .jsonl or .parquet file, or else a trial folder.")],
    seed: o.Seed = 0,
    policy: Annotated[
        str, Option("--policy", metavar="POLICY", help="Who decides on reviews; logged is the coin.")
    ] = "logged",
    propensity: o.Propensity = None,
    plan: Annotated[Path | None, Option(metavar="PLAN.toml", help="Use its coin, and record its hash.")] = None,
    jobs: o.Jobs = None,
    scheduler: o.Scheduler = None,
    overwrite: o.Overwrite = False,
    as_json: o.Json = False,
) -> None:
    """Log a randomized trial in a simulated world."""
    import policies
    import sim
    from ope.files.writing import check_free
    from ope.log.storage import is_trial_folder_path
    from stepin.specs import named_policy

    check_free(out, overwrite, folder=is_trial_folder_path(out))
    _, decides = named_policy(policy)
    summary = sim.write_trial(
        world,
        episodes,
        out,
        seed=seed,
        policy=decides,
        propensity=propensity,
        plan=policies.read_plan(plan) if plan else None,
        jobs=jobs,
        scheduler=scheduler,
        overwrite=overwrite,
    )
    if as_json:
        return print_json(summary)
    row = summary.iloc[0]
    lost = f" {row['missing_outcomes']:,} outcomes are missing." * bool(row["missing_outcomes"])
    return print(
        f"Wrote {episodes:,} episodes ({row['rows']:,} rows) to {printable(out)}: "
        f"mean outcome {row['outcome']:.3f}, with {row['reviews']:.2f} reviews per episode.{lost}"
    )


def truth(
    world: o.WorldName,
    more: o.MorePolicies = None,
    policy: o.Policies = None,
    baseline: o.Baseline = "never",
    best: Annotated[
        float | None,
        Option(metavar="COST", help="Add the best router at this cost per review, in a world that is solved exactly."),
    ] = None,
    estimand: Annotated[
        str | None, Option(metavar="local|once|proximal", help="Give the effect of one review, not policies' values.")
    ] = None,
    by: o.By = None,
    outcome: Annotated[list[str] | None, Option(metavar="NAME", help="outcome_NAME, or all. Repeatable.")] = None,
    episodes: Annotated[int | None, Option(metavar="N", help="Episodes per policy. Default: 228,000.")] = None,
    seed: o.Seed = 0,
    propensity: o.Propensity = None,
    jobs: o.Jobs = None,
    scheduler: o.Scheduler = None,
    as_json: o.Json = False,
) -> None:
    """Measure true values, rescue, harm and effects, by running each episode's twins."""
    import sim
    from ope.errors import InputError, shown
    from stepin.specs import named_policies, named_policy

    found = sim.load_world(world)
    if estimand or by:
        if policy or more or best is not None or baseline != "never" or len(outcome or ()) > 1:
            raise InputError(
                "--estimand and --by ask about one review, so give them no policy and at most one outcome."
            )
        effects = sim.true_effects(
            found,
            by,
            estimand=estimand or "local",
            outcome=outcome[0] if outcome else None,
            episodes=episodes,
            seed=seed,
            propensity=propensity,
            jobs=jobs,
            scheduler=scheduler,
        )
        return print_result(effects, as_json)

    candidates = {} if best is not None and not (policy or more) else named_policies(policy, more)
    if best is not None:
        if "best" in candidates:
            raise InputError("The name 'best' is taken by --best. Rename your policy with NAME=POLICY.")
        candidates["best"] = sim.best_router(found, best)
    _, base = named_policy(baseline)
    result = sim.truth(
        found,
        candidates,
        baseline=base,
        episodes=episodes,
        seed=seed,
        propensity=propensity,
        outcomes=outcome,
        jobs=jobs,
        scheduler=scheduler,
    )
    print_result(result, as_json)
    if best is not None:
        tell(f"At a cost of {best:g}, the best router is {shown(candidates['best'], 2000)}")
    return None
