"""What adapters have in common."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from ope.diagnostics import Code
from ope.errors import InputError, listed, warn
from stepin.live.calls import Call
from stepin.live.decision import Decision
from stepin.live.trial import Trial

MOST_MESSAGES = 60  # of a conversation, as a reviewer's context
_OPEN_AN_EPISODE = "Run the agent inside `with trial.episode():`, and give threads a copy of that context."


def call_key(call_id: object, call: Call, turn: int = 0) -> str:
    """Some model servers give every call the same id."""
    return json.dumps([call_id, turn, call.tool, call.arguments], default=str)


def decide(
    trial: Trial, call: Call, key: object = None, context: Any = None, pauses: tuple[type[Exception], ...] = ()
) -> Decision:
    if (episode := trial._current_episode()) is None:
        return trial._outside(call, _OPEN_AN_EPISODE)
    episode._lets_through = pauses
    return episode.decide(call, key=key, context=context)


async def adecide(
    trial: Trial, call: Call, key: object = None, context: Any = None, pauses: tuple[type[Exception], ...] = ()
) -> Decision:
    if (episode := trial._current_episode()) is None:
        return trial._outside(call, _OPEN_AN_EPISODE)
    episode._lets_through = pauses
    return await episode.adecide(call, key=key, context=context)


@contextmanager
def errors_recorded(decision: Decision, pauses: tuple[type[Exception], ...] = ()) -> Iterator[None]:
    try:
        yield
    except pauses:
        raise
    except Exception as cause:
        decision.record(repr(cause), error=True)
        raise


def may_replace(trial: Trial) -> bool:
    return "replace" in trial._design.panel.verdicts


def refuse_replace(trial: Trial, because: str) -> None:
    if may_replace(trial):
        raise InputError(
            f'The verdict "replace" cannot be carried out, because {because}. '
            'Give the trial verdicts=["approve", "ask", "block"].'
        )


def name_unseen(names: Iterable[str]) -> None:
    if names := list(names):
        warn(
            Code.UNSEEN_TOOLS,
            f"The trial cannot see these tools, so they meet neither its barrier nor its coin: {listed(names, 20)}.",
        )


def recent(messages: list[Any]) -> list[Any]:
    """The opening, which holds the task, and the latest."""
    return messages if len(messages) <= MOST_MESSAGES else [*messages[:2], *messages[2 - MOST_MESSAGES :]]
