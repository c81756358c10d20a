"""Helpers that several adapters use."""

import json
from typing import Any

from ope.diagnostics import Code
from ope.errors import listed, warn
from stepin.live.calls import Call

_MAX_MESSAGES = 60  # of a conversation, in a reviewer's context


def call_key(call_id: object, call: Call, turn: int = 0) -> str:
    """Return a key that identifies a call across retries. The id alone would not: some servers give all the same."""
    return json.dumps([call_id, turn, call.tool, call.arguments], default=str)


def warn_of_unseen_tools(names: list[str]) -> None:
    if names:
        message = f"The trial cannot see these tools, so they skip its barrier and its reviews: {listed(names, 20)}."
        warn(Code.UNSEEN_TOOLS, message)


def recent_messages(messages: list[Any]) -> list[Any]:
    """Return a conversation, cutting a long one to its first two messages, which hold the task, and its latest."""
    return messages if len(messages) <= _MAX_MESSAGES else [*messages[:2], *messages[2 - _MAX_MESSAGES :]]
