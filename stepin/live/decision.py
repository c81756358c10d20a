"""What a trial tells an agent to do."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ope.errors import InputError, shown
from stepin.live.calls import Call, Verdict
from stepin.live.design import Design
from stepin.live.ledger import Proposal
from stepin.live.redaction import MARK, restored

_BLOCKED = "A reviewer blocked this call."


@dataclass(frozen=True)
class Decision:
    """Run `call`, unless it is None; then give the agent `message` as the tool's result."""

    calls: tuple[Call, ...]  # of a batch; empty if it is withheld
    message: str | None
    arm: int = 0
    eligible: bool = False
    reason: str = ""  # why it was eligible, or not
    propensity: float = 0.0  # the chance that it had of a review
    verdict: Verdict | None = None  # None if it was not reviewed
    step: int | None = None  # None if it is not in the log
    _record: Callable[[Any, bool, float | None], None] | None = field(default=None, repr=False, compare=False)

    @property
    def call(self) -> Call | None:
        return self.calls[0] if self.calls else None

    def record(self, result: Any = None, error: object = False, proximal: float | None = None) -> None:
        """What happened. Later reviewers see it, and an `error` counts in the feature `errors`."""
        if proximal is not None and not math.isfinite(proximal):
            raise InputError(f"proximal is {shown(proximal)}, but must be a finite number.")
        if self._record is not None:
            said = result if result is not None or isinstance(error, bool) else error
            self._record(said, bool(error), None if proximal is None else float(proximal))


def carried_out(verdict: Verdict | None, proposal: Proposal, design: Design) -> tuple[tuple[Call, ...], str | None]:
    """The calls to run, or else what to say."""
    if verdict is None or verdict.kind == "approve":
        return proposal.calls, None
    if verdict.kind != "replace":
        return (), verdict.message or _BLOCKED
    assert isinstance(verdict.arguments, list)
    pairs = zip(proposal.calls, json.loads(proposal.text), verdict.arguments, strict=True)
    calls = tuple(
        Call(call.tool, _with_secrets(new, seen["arguments"], call.arguments, proposal.marks))
        for call, seen, new in pairs
    )
    if repr(calls).count(MARK[:-1]) > repr(proposal.calls).count(MARK[:-1]):
        return (), "A reviewer changed this call, using a secret that is not available. It was not run."
    refusal = design.refusal(calls)
    return (calls, None) if refusal is None else ((), refusal)


def _with_secrets(
    new: Mapping[str, Any], seen: Mapping[str, Any], real: Mapping[str, Any], marks: dict[str, str]
) -> dict[str, Any]:
    """An argument that the reviewer left alone keeps its very object."""
    return {
        name: real[name] if name in real and name in seen and seen[name] == value else restored(value, marks)
        for name, value in new.items()
    }
