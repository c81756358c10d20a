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
    world: Annotated[str | None, Option(metavar="W", help="The world. Default: retail.")] = None,
    seed: Annotated[int | None, Option(metavar="S", help="Seed of the random numbers. Default: 0.")] = None,
    cost: Annotated[
        float | None,
        Option(metavar="C", help="What one review costs, as a chance of success. Default: 0.01."),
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

    result = run_study(settings, lambda stage: tell(f"{stage}..."), config.parent if config else Path())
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
    propensity: o.Propensity = 0.5,
    overwrite: o.Overwrite = False,
    as_json: o.Json = False,
) -> None:
    """Log a randomized trial in a simulated world."""
    import pandas as pd

    import ope
    import sim
    from ope.files.writing import check_free
    from ope.log.storage import is_trial_folder_path
    from stepin.specs import named_policy

    check_free(out, overwrite, folder=is_trial_folder_path(out))
    log = sim.simulate(world, episodes, seed=seed, policy=named_policy(policy)[1], propensity=propensity)
    ope.write_log(log, out, overwrite=overwrite)
    success, reviews = float(log.outcomes("outcome").mean()), float((log.arm > 0).sum() / episodes)
    if as_json:
        row = {
            "path": str(out),
            "episodes": episodes,
            "rows": len(log.rows),
            "success": success,
            "reviews": reviews,
        }
        return print_json(pd.DataFrame([row]))
    return print(
        f"Wrote {episodes:,} episodes ({len(log.rows):,} rows) to {printable(out)}: "
        f"{success:.1%} succeeded, with {reviews:.2f} reviews per episode."
    )


def truth(
    world: o.WorldName,
    more: o.MorePolicies = None,
    policy: o.Policies = None,
    baseline: o.Baseline = "never",
    episodes: Annotated[int | None, Option(metavar="N", help="Episodes per policy. Default: 1,000 per task.")] = None,
    seed: o.Seed = 0,
    propensity: o.Propensity = 0.5,
    as_json: o.Json = False,
) -> None:
    """Measure each policy's true value by running it at length."""
    import sim
    from stepin.specs import named_policies, named_policy

    candidates, (_, base) = named_policies(policy, more), named_policy(baseline)
    print_result(
        sim.truth(world, candidates, baseline=base, episodes=episodes, seed=seed, propensity=propensity),
        as_json,
    )
