"""`stepin tau2`."""

import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from stepin.cli import options as o
from stepin.cli.output import print_result, tell

Prices = tuple[float, float] | None


@dataclass(frozen=True, kw_only=True)
class Models:
    """The options that say which model plays each role."""

    endpoint: Annotated[str | None, Option(metavar="URL", help="The agent's OpenAI-compatible URL.")] = None
    model: Annotated[str | None, Option(metavar="NAME", help="The agent's model.")] = None
    key_file: Annotated[Path | None, Option(metavar="PATH", help="A file with the API key for --endpoint.")] = None
    prices: Annotated[Prices, Option(metavar="IN OUT", help="The prices of a million tokens of --model.")] = None
    user_endpoint: Annotated[str | None, Option(metavar="URL", help="The user's URL. Default: --endpoint.")] = None
    user_model: Annotated[str | None, Option(metavar="NAME", help="The user's model. Default: --model.")] = None
    user_key_file: Annotated[Path | None, Option(metavar="PATH", help="The key for --user-endpoint.")] = None
    user_prices: Annotated[Prices, Option(metavar="IN OUT", help="The prices of --user-model.")] = None
    reviewer_endpoint: Annotated[str | None, Option(metavar="URL", help="Default: --endpoint.")] = None
    reviewer_model: Annotated[str | None, Option(metavar="NAME", help="Default: --model.")] = None
    reviewer_key_file: Annotated[Path | None, Option(metavar="PATH", help="The key for --reviewer-endpoint.")] = None
    reviewer_prices: Annotated[Prices, Option(metavar="IN OUT", help="The prices of --reviewer-model.")] = None
    temperature: Annotated[float, Option(metavar="T", help="The temperature of the agent and the user.")] = 0.0
    max_tokens: Annotated[int | None, Option(metavar="N", help="The most tokens in a reply.")] = None
    timeout: Annotated[float, Option(metavar="SECONDS", help="The time limit of each request.")] = 600.0


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """The options that say what is run, and how."""

    method: Annotated[str, Option(metavar="branches|trial", help="Replay to each fork, or randomize.")] = "branches"
    split: Annotated[str, Option(metavar="NAME", help="The split of tasks, such as train or test.")] = "base"
    task: Annotated[o.Names, Option(metavar="ID", help="Run this task, in place of --split. Repeatable.")] = None
    limit: Annotated[int | None, Option(metavar="N", help="Run only the first N tasks.")] = None
    repeats: Annotated[int, Option(metavar="N", help="How many times to go through the tasks.")] = 1
    max_steps: Annotated[int, Option(metavar="N", help="The most messages in a conversation.")] = 200
    max_errors: Annotated[int, Option(metavar="N", help="The most calls that may fail in one.")] = 10
    placebo: Annotated[bool, Option("--placebo", help="Branches: also run never twice, to measure the noise.")] = False
    propensity: Annotated[
        float | None, Option(metavar="P", help="Trial: review each call at random. Default: a policy per episode.")
    ] = None
    cost: Annotated[float, Option(metavar="C", help="A review's cost in units of reward, for the report.")] = 0.0
    config: Annotated[
        str | None, Option(metavar="TEXT", help="The version of --agent or --user, which a resumed run must match.")
    ] = None
    jobs: Annotated[int, Option(metavar="N", help="How many episodes run at once.")] = 4
    seed: Annotated[int | None, Option(metavar="S", help="The seed of the draws. Default: random.")] = None


def tau2(
    domain: Annotated[str, Argument(metavar="DOMAIN", help="retail, airline, telecom, or another of tau2's.")],
    more: o.MorePolicies = None,
    *,
    out: Annotated[Path, Option(metavar="DIR", help="The folder for the log and the report. A run there is resumed.")],
    models: Models,
    agent: Annotated[str | None, Option(metavar="MODULE:NAME", help="A function that makes your own agent.")] = None,
    user: Annotated[str | None, Option(metavar="MODULE:NAME", help="A function that makes your own user.")] = None,
    reviewer: Annotated[o.Names, Option(metavar="MODULE:NAME", help="Your own reviewer. One per arm.")] = None,
    policy: Annotated[
        o.Names, Option(metavar="[NAME=]POLICY", help="A rule or a saved router. Default: always, and writes.")
    ] = None,
    experiment: Experiment,
    max_spend: Annotated[
        o.Names, Option(metavar="NAME=LIMIT", help="Branches: start no root beyond this total, as in money=20.")
    ] = None,
    as_json: o.Json = False,
) -> None:
    """Compare review policies on tau2-bench, from a model's endpoint to a report."""
    from stepin.adapters.tau2 import run
    from stepin.adapters.tau2_domains import import_tau2
    from stepin.specs import function_from, limits_from, named_policies

    with redirect_stdout(sys.stderr):  # Whatever the agent prints must not be mixed into the result.
        import_tau2()  # before the user's modules can import it with its own defaults
        result = run(
            domain,
            out=out,
            agent=function_from(agent) if agent else None,
            user=function_from(user) if user else None,
            reviewer=[function_from(spec) for spec in reviewer or ()],
            policy=named_policies(policy, more) if policy or more else None,
            max_spend=limits_from(max_spend or ()),
            progress=True,
            **vars(models),
            **vars(experiment),
        )
    print_result(result, as_json)
    tell(f"Wrote {out / 'report.html'}")
