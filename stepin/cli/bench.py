"""The command that benchmarks estimators."""

from pathlib import Path
from typing import Annotated

from typer import Option

from stepin.cli import options as o
from stepin.cli.output import print_result, progress_bar, tell


def bench(
    out: Annotated[Path, Option(metavar="DIR", help="The folder for report.html and the tables.")] = Path("bench"),
    estimator: Annotated[
        o.Names, Option(metavar="NAME", help="A built-in estimator, MODULE:FUNCTION or an entry point. Repeatable.")
    ] = None,
    preset: Annotated[str, Option(metavar="quick|full", help="The levels, repeats and estimators to run.")] = "quick",
    scenario: Annotated[o.Names, Option(metavar="NAME", help="Run only this scenario. Repeatable.")] = None,
    repeats: Annotated[int | None, Option(metavar="N", help="Logs per setting. Default: 5, or 100 in full.")] = None,
    timeout: Annotated[float, Option(metavar="SECONDS", help="The time limit for your estimator on one log.")] = 300.0,
    seed: o.Seed = 0,
    jobs: o.Jobs = None,
    scheduler: o.Scheduler = None,
    overwrite: o.Overwrite = False,
    as_json: o.Json = False,
) -> None:
    """Test estimators against known truth. Run it again to resume."""
    from stepin.bench import run

    with progress_bar() as progress:
        result = run(
            o.names(estimator) or (),
            out=out,
            preset=preset,
            scenarios=o.names(scenario) or (),
            repeats=repeats,
            seed=seed,
            timeout=timeout,
            jobs=jobs,
            scheduler=scheduler,
            overwrite=overwrite,
            progress=progress,
        )
    print_result(result, as_json)
    tell(f"Wrote {out / 'report.html'}")
