"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Names = list[str] | None
LogPath = Annotated[
    Path,
    Argument(
        metavar="LOG",
        help="A trial folder, a live database (or a folder of them), or a CSV, TSV, JSONL, Parquet or .xlsx file.",
    ),
]
WORLD_HELP = (
    "retail, phone, coding, tabular, or your own .toml or .py file; options may follow, as in tabular:horizon=9."
)
WorldName = Annotated[str, Argument(metavar="WORLD", help=WORLD_HELP)]
Policies = Annotated[
    list[str] | None,
    Option(
        "--policy",
        metavar="POLICY",
        help="never, always, logged, a saved router or a rule; NAME=POLICY names it. Repeatable.",
    ),
]
MorePolicies = Annotated[list[str] | None, Argument(metavar="POLICY", hidden=True)]  # so that --policy A B works too
Baseline = Annotated[str, Option(metavar="POLICY", help="The policy that gains are measured from.")]
Map = Annotated[
    list[str] | None,
    Option("--map", metavar="THEIRS=OURS", help="Rename one of the file's columns. Repeatable."),
]
Encoding = Annotated[
    str | None,
    Option(metavar="NAME", help="A text file's encoding, such as cp1250. Default: Unicode, or else Windows-1252."),
]
Features = Annotated[
    list[str] | None,
    Option(metavar="NAME,...", help="The features that models and learners use. Default: all."),
]
Phase = Annotated[
    list[str] | None, Option(metavar="NAME", help="Keep this phase (repeatable), or pool them with 'all'.")
]
Changed = Annotated[
    list[str] | None,
    Option(metavar="NAME,...", help="Features or outcomes that even an approved review changes."),
]
Cluster = Annotated[
    str | None,
    Option(
        metavar="task|episode",
        help="task (the default if there are tasks) speaks of new tasks; episode of these.",
    ),
]
Shadow = Annotated[str, Option(metavar="auto|off", help="Use shadow verdicts if they pass their test, or never.")]
Estimator = Annotated[
    str,
    Option(
        metavar="NAME",
        help="auto, dr, snmm, dm, tis, pdis, sntis, snpdis, sndr, switch-dr, shrinkage-dr, mis or mdr.",
    ),
]
Lower = Annotated[
    list[str] | None, Option(metavar="NAME,...", help="Results of which less is better. Costs always are.")
]
Order = Annotated[
    str | None, Option(metavar="COLUMN", help="When each episode started. Default: its id, if the ids count up.")
]
Outcome = Annotated[str | None, Option(metavar="NAME", help="Use the column outcome_NAME, or proximal_NAME.")]
By = Annotated[str | None, Option(metavar="COLUMN", help="Give an effect for each value of this feature.")]
Cost = Annotated[float, Option(metavar="C", help="What one review costs, in units of the outcome.")]
Seed = Annotated[int, Option(metavar="S", min=0, help="Seed of the random numbers.")]
Propensity = Annotated[
    float | None, Option(metavar="P", help="The coin's chance of a review. Default: the world's own, usually 0.5.")
]
Jobs = Annotated[int | None, Option(metavar="N", help="Cores to use. Default: all. No result depends on it.")]
Scheduler = Annotated[str | None, Option(metavar="ADDRESS", help="Or use this Dask cluster; see docs/scale.md.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the output if it exists.")]
Json = Annotated[bool, Option("--json", help="Print one JSON list of rows.")]


def names(values: list[str] | None) -> list[str] | None:
    """o.Names given one per flag, or with commas between."""
    return None if values is None else [name.strip() for value in values for name in value.split(",") if name.strip()]


def page_path(out: Path) -> Path:
    """A folder stands for the report.html in it."""
    return out / "report.html" if out.is_dir() or not out.suffix else out
