"""`stepin serve-trial`, and `stepin hook`."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

import stepin
from stepin.cli import options as o
from stepin.cli.live import Reviewers, TrialOptions
from stepin.cli.output import tell

_REVIEW_SECONDS, _WAIT_MARGIN = 60.0, 30.0  # A client waits longer than a review may take.


@dataclass(frozen=True, kw_only=True)
class ServiceOptions(TrialOptions):
    """The options of `stepin serve-trial` that become arguments of `Trial`."""

    timeout: Annotated[float, Option(metavar="SECONDS", help="The time that a review may take.")] = _REVIEW_SECONDS
    on_log_failure: Annotated[
        str, Option(metavar="raise|run|block", help="What to do if logging fails. With raise, the answer is 503.")
    ] = "raise"
    max_reviews: Annotated[int | None, Option(metavar="N", min=0, help="The whole fleet's budget.")] = None
    shadow: Annotated[bool, Option("--shadow", help="Also ask about the calls that are not reviewed.")] = False
    verdict: Annotated[o.Names, Option(metavar="KIND", help="A verdict that reviewers may give. Default: all.")] = None
    arm: Annotated[o.Names, Option(metavar="NAME[=PRICE]", help="Name the arms, control first. Repeatable.")] = None
    derive: Annotated[str | None, Option(metavar="MODULE:NAME", help="A function from a request to features.")] = None
    crash_outcome: Annotated[float | None, Option(metavar="X", help="The outcome of a reported crash.")] = None
    redact_file: Annotated[Path | None, Option(metavar="PATH", help="Your own secrets, one on each line.")] = None
    changed_by_approval: Annotated[
        o.Names, Option(metavar="NAME", help="A feature or outcome that even an approval changes.")
    ] = None

    def keywords(self) -> dict[str, Any]:
        from ope.errors import InputError
        from ope.files.text import read_text
        from stepin.live.calls import KINDS
        from stepin.specs import function_from, limits_from

        keywords = super().keywords()
        arms, verdicts, secrets = map(keywords.pop, ("arm", "verdict", "redact_file"))
        if len({"=" in each for each in arms or ()}) > 1:
            raise InputError("Give every --arm a price, as in --arm small=0 --arm large=0.02, or give none.")
        return keywords | {
            "verdicts": o.names(verdicts) or KINDS,
            "arms": limits_from(arms) if arms and any("=" in each for each in arms) else arms or None,
            "derive": function_from(self.derive) if self.derive else None,
            "redact": list(filter(None, map(str.strip, read_text(secrets, InputError).split("\n")))) if secrets else (),
            "changed_by_approval": o.names(self.changed_by_approval) or (),
        }


def serve_trial(
    log: Annotated[Path, Argument(metavar="TRIAL.db", help="The trial's database. Created if it does not exist.")],
    *,
    named: Reviewers,
    host: o.Host = "127.0.0.1",
    port: o.Port = 8000,
    token_file: o.TokenFile = None,
    policy: Annotated[
        o.Names, Option(metavar="[NAME=]POLICY", help="A policy whose gain the page shows. Default: the trial's own.")
    ] = None,
    options: ServiceOptions,
) -> None:
    """Run a trial as a service, which decides for agents in any language and on any machine."""
    from stepin import serving
    from stepin.service.app import make_app
    from stepin.specs import named_policies

    token = o.read_secret(token_file) if token_file else None
    serving.check_host(host, token)
    reviewers, keywords, policies = named.load(), options.keywords(), named_policies(policy) if policy else None
    options.check_reviewers(reviewers or keywords["arms"] or options.router)
    listener, url = serving.listen(host, port)
    warnings.showwarning = lambda message, *_, **__: tell(f"warning: {message}")  # Show them at once, not at exit.
    with listener, stepin.Trial(log, reviewers, **keywords) as trial:
        app = make_app(trial, token, policies)
        tell(f"The trial is at {url}")
        serving.run(app, listener, log_level="warning")


def hook(
    action: Annotated[Literal["install", "uninstall"], Argument(metavar="install|uninstall")],
    agent: Annotated[Literal["claude-code", "codex", "gemini"], Argument(metavar="claude-code|codex|gemini")],
    project: Annotated[Path, Option(metavar="FOLDER", help="Where the agent runs.")] = Path(),
    url: Annotated[str, Option("--url", metavar="URL", help="That of stepin serve-trial.")] = "http://127.0.0.1:8000",
    outcome_command: Annotated[
        str | None, Option(metavar="COMMAND", help="Run when a session ends. Its success is the outcome.")
    ] = None,
    fallback: Annotated[
        Literal["approve", "block"] | None,
        Option(metavar="approve|block", help="For a call that gets no decision. Default: the service's."),
    ] = None,
    timeout: Annotated[
        float | None, Option(metavar="SECONDS", min=1, help="How long a call waits. Default: the service's, plus 30.")
    ] = None,
    token_file: o.TokenFile = None,
) -> None:
    """Add a trial's hooks to a coding agent's settings for one project, or take them out."""
    from ope.errors import InputError
    from stepin import client
    from stepin.hooks.hosts import HOSTS
    from stepin.hooks.settings import HookOptions, install, uninstall

    host = HOSTS[agent]
    if action == "uninstall":
        path = uninstall(host, project)
        return tell(f"Removed the hooks from {path}." if path else f"{project / host.settings} has none of stepin's.")
    try:
        token = o.read_secret(token_file) if token_file else None
        service = client.Trial(url, token, timeout=5, retry_seconds=0)._request("/health")
    except ValueError as cause:
        raise InputError(str(cause)) from None
    except client.ServiceError as cause:
        service = {"fallback": "approve", "timeout": _REVIEW_SECONDS}
        tell(f"warning: {cause} So the hooks could not be checked against its --fallback and --timeout.")
    review_seconds = service["timeout"] or _REVIEW_SECONDS
    if timeout and timeout <= review_seconds:
        tell(f"warning: A review may take {review_seconds:g} seconds, and a call would not wait for it.")
    fallback, timeout = fallback or service["fallback"], timeout or review_seconds + _WAIT_MARGIN
    path = install(host, project, HookOptions(url.rstrip("/"), str(fallback), timeout, outcome_command, token_file))
    tell(f"Added the hooks to {path}. A call that gets no decision {'is blocked' if fallback == 'block' else 'runs'}.")
    if fallback == "block" and not host.can_fail_closed:
        tell(f"But if the hook itself hangs past its time limit, {agent} lets the call run.")
    if not outcome_command:
        tell("There is no --outcome-command, so give each session's outcome with stepin finish.")
    return tell(host.advice) if host.advice else None
