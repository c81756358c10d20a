"""Commands for a trial on a real agent."""

import sys
import warnings
from contextlib import closing, redirect_stdout
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import stepin
from stepin.cli import options as o
from stepin.cli.output import print_json, tell

Database = Annotated[Path, Argument(metavar="LOG", help="A live trial's database.")]


@dataclass(frozen=True, kw_only=True)
class Reviewers:
    """The options that name the reviewers."""

    reviewer: Annotated[
        o.Names, Option("--reviewer", metavar="MODULE:NAME", help="A function in a module or a .py file. One per arm.")
    ] = None
    endpoint: Annotated[str | None, Option(metavar="URL", help="A reviewer model's OpenAI-compatible URL.")] = None
    model: Annotated[str | None, Option(metavar="NAME", help="The model's name at --endpoint.")] = None
    key_file: Annotated[Path | None, Option(metavar="PATH", help="A file with the API key for --endpoint.")] = None

    def load(self) -> list[Any]:
        """Return the reviewers: the functions first, and then any model."""
        from ope.errors import InputError
        from ope.files.text import read_text
        from stepin.specs import function_from

        reviewers = [function_from(spec) for spec in self.reviewer or ()]
        if (self.endpoint is None) != (self.model is None):
            raise InputError("Give --endpoint and --model together.")
        if self.endpoint and self.model:
            from stepin.llm import ChatModel, ModelReviewer

            key = read_text(self.key_file, InputError, 2**16).strip() if self.key_file else None
            reviewers.append(ModelReviewer(ChatModel(self.endpoint, self.model, api_key=key)))
        return reviewers


@dataclass(frozen=True, kw_only=True)
class TrialOptions:
    """The options that become arguments of `Trial`, in both `stepin proxy` and `stepin serve-trial`."""

    propensity: Annotated[float | None, Option(metavar="P", help="The probability of review. Default: 0.5.")] = None
    router: Annotated[Path | None, Option(metavar="ROUTER", help="Follow this router, not --propensity.")] = None
    floor: Annotated[float, Option(metavar="P", help="Each arm's minimum probability under --router.")] = 0.05
    design: o.Design = None
    explore: o.Explore = None
    plan: Annotated[Path | None, Option(metavar="PLAN.toml", help="Use this plan's limits and design.")] = None
    eligible: Annotated[str | None, Option(metavar="RULE", help="Which calls to randomize. Default: all.")] = None
    barrier: Annotated[str | None, Option(metavar="MODULE:NAME", help="A function that refuses calls.")] = None
    features: Annotated[str | None, Option(metavar="MODULE:NAME", help="A function from a call to features.")] = None
    fallback: Annotated[str, Option(metavar="approve|block", help="The verdict if a review fails.")] = "approve"
    deadline: Annotated[float, Option(metavar="SECONDS", help="How long an episode's outcome may take.")] = 3600.0
    config: Annotated[str | None, Option(metavar="TEXT", help="The agent's version. Each is its own phase.")] = None
    dry_run: Annotated[bool, Option("--dry-run", help="Only count the eligible calls.")] = False
    seed: Annotated[int | None, Option(metavar="S", help="The seed of the draws. Default: random.")] = None
    lower_is_better: o.Lower = None

    def keywords(self) -> dict[str, Any]:
        """Return the keyword arguments of `Trial`. This imports the modules of --barrier and --features."""
        from stepin.specs import design_from, function_from

        return {name: value for name, value in vars(self).items() if name != "explore"} | {
            "barrier": function_from(self.barrier) if self.barrier else None,
            "features": function_from(self.features) if self.features else None,
            "design": design_from(self.design, self.explore),
            "lower_is_better": o.names(self.lower_is_better) or (),
        }

    def check_reviewers(self, reviewers: object) -> None:
        from ope.errors import InputError

        if not reviewers and not self.dry_run:
            raise InputError(
                "Name a reviewer, with --reviewer MODULE:NAME, or --endpoint and --model; or use --dry-run."
            )


@dataclass(frozen=True, kw_only=True)
class ProxyOptions(TrialOptions):
    """The options of `stepin proxy` that become arguments of `Trial`."""

    timeout: Annotated[
        float,
        Option(metavar="SECONDS", help="The time for a review and its tool together. Keep it below the client's."),
    ] = 4.0
    tool_seconds: Annotated[
        float | None,
        Option(metavar="SECONDS", min=0, help="The part of --timeout left for the tool. Default: half, but at most 2."),
    ] = None
    on_log_failure: Annotated[str, Option(metavar="run|block", help="What to do if logging fails.")] = "block"

    def keywords(self) -> dict[str, Any]:
        from ope.errors import InputError

        tool_seconds = min(self.timeout / 2, 2.0) if self.tool_seconds is None else self.tool_seconds
        if 0 < self.timeout <= tool_seconds:
            raise InputError("--tool-seconds leaves no time for a review. Raise --timeout, and the client's own.")
        context = "the episode's MCP calls and results, and any stepin/context"  # This text is in the phase's hash.
        return {name: value for name, value in super().keywords().items() if name != "tool_seconds"} | {
            "timeout": self.timeout - tool_seconds,
            "lock_timeout": self.timeout,
            "config": {"agent": self.config, "context": context},
        }


def finish(
    log: Annotated[str, Argument(metavar="LOG", help="A trial's database, a folder of them, or its service's URL.")],
    outcomes: Annotated[
        Path | None,
        Argument(metavar="[FILE]", help="A table with columns episode and outcome, and any attempt or outcome_NAME."),
    ] = None,
    episode: Annotated[str | None, Option(metavar="ID", help="One episode to finish, instead of FILE.")] = None,
    outcome: Annotated[float | None, Option(metavar="X", help="The outcome of --episode.")] = None,
    attempt: Annotated[int | None, Option(metavar="N", min=0, max=2**31, help="Default: the latest attempt.")] = None,
    map: o.Map = None,
    as_json: o.Json = False,
    encoding: o.Encoding = None,
    token_file: o.TokenFile = None,
) -> None:
    """Record outcomes that arrive after their episodes."""
    import pandas as pd

    from ope.diagnostics import Code
    from ope.errors import InputError, warn
    from stepin.live.database import Database
    from stepin.live.outcome_tables import OutcomeRow, read_outcomes, record_in_folder, record_table
    from stepin.live.outcomes import outcome_columns
    from stepin.specs import column_map

    if (episode is None) != (outcome is None) or (outcomes is None) == (episode is None):
        raise InputError("Give either a FILE of outcomes, or --episode ID and --outcome X.")
    if outcomes:
        rows = read_outcomes(outcomes, column_map(map or []), encoding)
    else:
        rows = [OutcomeRow(log, str(episode).strip(), attempt, None, outcome_columns(outcome))]
    adding = outcomes is not None  # A table may list episodes that made no call. One unknown id is likelier a slip.
    if "://" in log:
        body = {"rows": [row._asdict() for row in rows], "add_unknown": adding}
        counts = _ask_service(log, token_file, "/v1/outcomes", body)
    elif Path(log).is_dir():
        counts = record_in_folder(Path(log), rows)
    else:
        with closing(Database(log)) as database:
            counts = database.write(partial(record_table, rows, adding))
    if counts["added"]:
        warn(Code.UNKNOWN_EPISODES, f"{counts['added']:,} episodes were not in the trial, and are added with no calls.")
    if as_json:
        return print_json(pd.DataFrame([counts]))
    return print("Outcomes: {recorded:,} recorded, {unchanged:,} already known, {empty:,} empty.".format(**counts))


def _ask_service(url: str, token_file: Path | None, path: str, body: Any = None) -> Any:
    """Return the answer of a trial's service. Any failure is raised as `InputError`."""
    from ope.errors import InputError
    from stepin import client

    token = o.read_secret(token_file) if token_file else None
    try:
        return client.Trial(url, token, retry_seconds=0)._request(path, body)
    except (ValueError, client.ServiceError) as cause:
        raise InputError(str(cause)) from None


def replay(
    log: Database,
    *,
    named: Reviewers,
    limit: Annotated[int | None, Option(metavar="N", help="The most reviewer calls; 0 only counts them.")] = None,
    rate: Annotated[float | None, Option(metavar="N", help="The most reviewer calls per minute.")] = None,
    jobs: Annotated[int, Option(metavar="N", help="How many reviewer calls run at once.")] = 1,
    any_reviewer: Annotated[bool, Option("--any-reviewer", help="Accept a reviewer whose code has changed.")] = False,
    as_json: o.Json = False,
) -> None:
    """Fill in a live trial's shadow verdicts from its stored requests. Run it again to resume."""
    from ope.errors import InputError

    if not (reviewers := named.load()):
        raise InputError("Name the trial's reviewer, with --reviewer MODULE:NAME, or --endpoint and --model.")
    counts = stepin.replay(log, reviewers, limit=limit, rate=rate, jobs=jobs, any_reviewer=any_reviewer, announce=tell)
    if as_json:
        return print_json(counts)
    return print("Made {calls:,} calls, of which {failed:,} failed. {remaining:,} remain.".format(**counts.iloc[0]))


def proxy(
    log: Annotated[Path, Argument(metavar="LOG", help="The trial's database; give an absolute path.")],
    command: Annotated[list[str], Argument(metavar="-- COMMAND...", help="The command that starts the MCP server.")],
    *,
    named: Reviewers,
    episode_arg: Annotated[str | None, Option(metavar="NAME", help="The tool argument that names the episode.")] = None,
    episode: Annotated[str | None, Option(metavar="ID", help="One episode id for all of this process's calls.")] = None,
    options: ProxyOptions,
) -> None:
    """Run a trial between an MCP client and a stdio server."""
    from ope.errors import InputError
    from stepin.adapters.mcp_proxy import run_proxy

    with redirect_stdout(sys.stderr):  # A user's module may print as it loads, and standard output is the protocol's.
        reviewers = named.load()
        keywords = options.keywords()
    options.check_reviewers(reviewers)
    if stepin.terminal_reviewer in reviewers:
        raise InputError("The proxy's standard input belongs to the protocol, so it cannot ask at the terminal.")
    warnings.showwarning = lambda message, *_, **__: tell(f"warning: {message}")  # Show them at once, not at exit.
    with stepin.Trial(log, reviewers, **keywords) as trial:
        status = run_proxy(trial, command, episode, episode_arg)
    raise typer.Exit(status)
