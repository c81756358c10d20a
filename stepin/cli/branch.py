"""`stepin branch`."""

import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import stepin
from stepin.cli import options as o
from stepin.cli.live import Reviewers
from stepin.cli.output import print_result


@dataclass(frozen=True, kw_only=True)
class BranchOptions:
    """The options that become arguments of `stepin.branch`."""

    baseline: o.Baseline = "never"
    placebo: Annotated[bool, Option("--placebo", help="Also run the baseline twice, to measure the noise.")] = False
    shadow: Annotated[str, Option(metavar="auto|off", help="With off, policies part at an approval too.")] = "auto"
    max_paths: Annotated[int | None, Option(metavar="N", help="The most runs for each root.")] = None
    max_spend: Annotated[
        o.Names, Option(metavar="NAME=LIMIT", help="Start no root beyond this total, as in money=20. Repeatable.")
    ] = None
    jobs: Annotated[int, Option(metavar="N", help="How many roots run at once.")] = 4
    seed: Annotated[int | None, Option(metavar="S", help="The seed of the draws. Default: random.")] = None
    check_results: Annotated[bool, Option(help="Whether a replay must give each tool's first result.")] = True
    eligible: Annotated[str | None, Option(metavar="RULE", help="Which calls a policy may review. Default: all.")] = (
        None
    )
    barrier: Annotated[str | None, Option(metavar="MODULE:NAME", help="A function that refuses calls.")] = None
    features: Annotated[str | None, Option(metavar="MODULE:NAME", help="A function from a call to features.")] = None
    timeout: Annotated[float | None, Option(metavar="SECONDS", help="A review's time limit. Default: none.")] = None
    fallback: Annotated[str, Option(metavar="approve|block", help="The verdict if a review fails.")] = "approve"
    crash_outcome: Annotated[float | None, Option(metavar="X", help="The outcome if the agent raises.")] = None
    outcome: Annotated[str | None, Option(metavar="NAME", help="The outcome to show. Default: the main one.")] = None
    config: Annotated[
        str | None, Option(metavar="TEXT", help="The agent's version, which a resumed run must match.")
    ] = None
    lower_is_better: o.Lower = None

    def keywords(self) -> dict[str, Any]:
        """Return the keyword arguments of `stepin.branch`. This imports the modules of --barrier and --features."""
        from stepin.specs import function_from, limits_from, named_policy

        return vars(self) | {
            "baseline": named_policy(self.baseline)[1],
            "max_spend": limits_from(self.max_spend or ()),
            "barrier": function_from(self.barrier) if self.barrier else None,
            "features": function_from(self.features) if self.features else None,
            "lower_is_better": o.names(self.lower_is_better) or (),
        }


def branch(
    play: Annotated[str, Argument(metavar="MODULE:NAME", help="The function that runs the agent on episode.task.")],
    more: o.MorePolicies = None,
    *,
    policy: o.Policies = None,
    tasks: Annotated[
        str, Option(metavar="N|FILE|MODULE:NAME", help="A number of tasks, a file of JSON lines, or a function's list.")
    ],
    out: Annotated[Path, Option(metavar="FILE", help="The branch file. If it exists, the run is resumed.")],
    repeats: Annotated[int, Option(metavar="N", min=1, help="The roots for each task.")] = 1,
    named: Reviewers,
    options: BranchOptions,
    as_json: o.Json = False,
) -> None:
    """Compare policies on a sandboxed agent, by replaying each run up to where they part."""
    from stepin.specs import function_from, named_policies, tasks_from

    with redirect_stdout(sys.stderr):  # Whatever the agent prints must not be mixed into the result.
        function, policies = function_from(play), named_policies(policy, more)
        keywords: dict[str, Any] = options.keywords() | {"tasks": tasks_from(tasks), "reviewer": named.load()}
        result = stepin.branch(function, policies, out=out, repeats=repeats, progress=True, **keywords)
    print_result(result, as_json)
