"""What passes between an agent, a trial and a reviewer."""

import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from ope.errors import InputError, choices, shown

KINDS = ("approve", "replace", "ask", "block")

Arguments = Mapping[str, Any]


@dataclass(frozen=True)
class Call:
    """A tool call that an agent proposes."""

    tool: str
    arguments: Arguments = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not (isinstance(self.tool, str) and isinstance(self.arguments, (dict, Mapping))):
            raise InputError('A call has a name and a dict of arguments, as in Call("look", {"id": 7}).')


@dataclass(frozen=True)
class Verdict:
    """approve; replace, with new `arguments` (a list, for a batch); ask the agent `message`; or block.

    A block for the `rest_of_episode` also withholds the same call whenever it is repeated. `costs`, such as
    {"tokens": 900}, become the log's cost columns.
    """

    kind: str
    message: str = ""
    _: KW_ONLY
    arguments: Arguments | Sequence[Arguments] | None = None
    rest_of_episode: bool = False
    costs: Mapping[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise InputError(f"There is no verdict {shown(self.kind)}. {choices(str(self.kind), KINDS)}")
        if (self.kind == "replace") != (self.arguments is not None):
            raise InputError('New arguments go with "replace", and only with it: Verdict("replace", arguments={...}).')
        if not isinstance(self.message, str) or (self.kind == "ask" and not self.message):
            raise InputError('A verdict\'s message is text, and "ask" needs one: Verdict("ask", "Which order?").')
        if self.rest_of_episode and self.kind != "block":
            raise InputError('rest_of_episode goes with "block" only.')
        if not all(math.isfinite(amount) for amount in self.costs.values()):
            raise InputError(f"A verdict's costs are {shown(self.costs)}. Give each a finite number.")


@dataclass(frozen=True)
class Turn:
    """An earlier decision of the episode, as far as it was known."""

    calls: tuple[Call, ...]  # as they ran, or as proposed if they were withheld
    withheld: str | None  # what the agent was told instead
    result: Any
    error: bool | None  # None if no result had been recorded


@dataclass(frozen=True)
class Request:
    """What a reviewer sees, without secrets. It is the same live, in shadow and in a replay."""

    calls: tuple[Call, ...]
    features: Mapping[str, Any] = field(default_factory=dict)
    context: Any = None
    history: tuple[Turn, ...] = ()
    task: str | None = None

    @property
    def call(self) -> Call:
        """The only call, or a batch's first."""
        return self.calls[0]


Reviewer = Callable[[Request], Verdict | str | Awaitable[Verdict | str]]
