"""What is known at a decision before its draw: the proposed calls, and the episode so far."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ope.errors import InputError
from ope.files.names import find_name

CALL = "call"  # the feature that holds a decision's calls as text

Arguments = Mapping[str, Any]
Features = Mapping[str, Any]


@dataclass(frozen=True)
class Call:
    """A tool call that an agent proposes.

    Attributes:
        tool: The tool's name.
        arguments: Its arguments, by name.
    """

    tool: str
    arguments: Arguments = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not (isinstance(self.tool, str) and isinstance(self.arguments, (dict, Mapping))):
            raise InputError('A call has a name and a dict of arguments, as in Call("look", {"id": 7}).')


@dataclass(frozen=True)
class Turn:
    """An earlier decision of the episode, as it was known when the current call was proposed.

    Attributes:
        calls: The calls as they ran, or as they were proposed if they were withheld.
        withheld: What the agent was told if the calls were withheld, and otherwise None.
        result: The result that was passed to `Decision.record`.
        error: Whether the call failed, or None if no result had been recorded.
    """

    calls: tuple[Call, ...]
    withheld: str | None
    result: Any
    error: bool | None


@dataclass(frozen=True)
class Request:
    """What a reviewer sees, with secrets removed. Live, shadow and replayed reviews of a call get the same request.

    Attributes:
        calls: The proposed calls. There is more than one only in a batch.
        features: The decision's features, except `reviews`.
        context: The `context` that was passed to `Episode.decide`.
        history: Up to 100 of the episode's latest decisions, oldest first.
        task: The episode's task.
    """

    calls: tuple[Call, ...]
    features: Features = field(default_factory=dict)
    context: Any = None
    history: tuple[Turn, ...] = ()
    task: str | None = None

    @property
    def call(self) -> Call:
        """The proposed call, or the first call of a batch."""
        return self.calls[0]


def with_call_text(features: Features, calls: Sequence[Call]) -> dict[str, Any]:
    """Return the features, and `call`, such as "bash(command='ls -l')". The user's own feature of that name is kept.

    A trial computes it from the stored, redacted calls, both when it decides and when it is read. Saved routers rely
    on its format. Text is not escaped, so that a rule finds a phrase just as the agent wrote it.
    """
    if find_name(CALL, features) is None:
        features = {**features, CALL: "; ".join(f"{call.tool}({_pairs(call.arguments)})" for call in calls)}
    # JSON can hold half of an emoji that was cut in two, but a table cannot.
    return {
        name: each.encode(errors="replace").decode() if isinstance(each, str) else each
        for name, each in features.items()
    }


def _pairs(arguments: Arguments) -> str:
    return ", ".join(f"{name}={_text(value)}" for name, value in arguments.items())


def _text(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"{{{_pairs(value)}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_text, value))}]"
    return f"'{value}'" if isinstance(value, str) else str(value)
