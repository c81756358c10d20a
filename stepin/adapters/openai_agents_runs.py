"""Refusing to resume a run of the OpenAI Agents SDK with an agent that is not attached.

Given a `RunState`, the SDK runs the agent that the state was loaded with, and ignores the one that it is passed. No
hook of that agent is called, so the check has to wrap the SDK's runner. Runs of other agents are unchanged.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

from agents import RunState
from agents.run import AgentRunner

from ope.errors import InputError

TRIAL = "_stepin_trial"  # the attribute in which an attached agent or handoff holds its trial


def refuse_unattached_states() -> None:
    """Put the check in the SDK's runner. Calling this again changes nothing."""
    for name, checked in _CHECKED.items():
        setattr(AgentRunner, name, checked)


def _checking(run: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(run)
    def checked(runner: AgentRunner, starting_agent: Any, input: Any, **options: Any) -> Any:
        if isinstance(input, RunState) and hasattr(starting_agent, TRIAL) and not hasattr(input._starting_agent, TRIAL):
            raise InputError(
                "This RunState belongs to an agent that is not attached, so its calls would skip the trial. "
                "Load it with the attached one: RunState.from_string(attach(trial, agent), text)."
            )
        return run(runner, starting_agent, input, **options)

    return checked


_CHECKED = {name: _checking(getattr(AgentRunner, name)) for name in ("run", "run_sync", "run_streamed")}
