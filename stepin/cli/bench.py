"""The command that tests estimators."""

from pathlib import Path
from typing import Annotated

from typer import Option

from stepin.cli import options as o
from stepin.cli.output import print_result, progress_shown, tell


def bench(
    out: Annotated[Path, Option(metavar="DIR", help="The folder for report.html and the Parquet tables.")] = Path(
        "bench"
    ),
    estimator: Annotated[
        o.Names, Option(metavar="NAME", help="One of ours, MODULE:FUNCTION or an entry point. Repeatable.")
    ] = None,
    preset: Annotated[str, Option(metavar="quick|full", help="The levels, repeats and estimators to run.")] = "quick",
    scenario: Annotated[o.Names, Option(metavar="NAME", help="Run only this one. Repeatable.")] = None,
    repeats: Annotated[
        int | None, Option(metavar="N", help="Logs of each setting. Default: 10, or 100 in full.")
    ] = None,
    timeout: Annotated[float, Option(metavar="SECONDS", help="For your estimator, on one log.")] = 300.0,
    seed: o.Seed = 0,
    jobs: o.Jobs = None,
    scheduler: o.Scheduler = None,
    overwrite: o.Overwrite = False,
    as_json: o.Json = False,
) -> None:
    """Test estimators against known truth. Run it again to resume."""
    from stepin.bench import run

    with progress_shown() as progress:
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
