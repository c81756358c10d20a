"""What a trial tells an agent to do with a call."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ope.errors import InputError, shown
from stepin.live.calls import Arguments, Call, Verdict
from stepin.live.deciding import Proposal, barrier_refusal
from stepin.live.design import Design
from stepin.live.redaction import PLACEHOLDER_START, restore_secrets


@dataclass(frozen=True)
class Decision:
    """The answer to `Episode.decide`. Run `call`, or if it is None, give the agent `message` as the tool's result.

    Attributes:
        calls: The calls to run, with any replaced arguments. It is empty if they are withheld.
        message: What to tell the agent when the calls are withheld.
        arm: The arm that was drawn: 0 for control, and k for the k-th reviewer.
        eligible: Whether the call was eligible for randomization.
        reason: Why it was or was not eligible.
        propensity: The probability that it would be reviewed.
        verdict: The reviewer's verdict, or None if it was not reviewed.
        step: Its position in the episode, counting from 0, or None if it is not in the log.
        arm_name: The name of the arm, if the trial has named `arms`, and otherwise None.
    """

    calls: tuple[Call, ...]
    message: str | None
    arm: int = 0
    eligible: bool = False
    reason: str = ""
    propensity: float = 0.0
    verdict: Verdict | None = None
    step: int | None = None
    _save_result: Callable[[Any, bool, float | None], None] | None = field(default=None, repr=False, compare=False)
    arm_name: str | None = field(default=None, kw_only=True)

    @property
    def call(self) -> Call | None:
        """The call to run (the first, for a batch), or None if it is withheld."""
        return self.calls[0] if self.calls else None

    def record(self, result: Any = None, error: object = False, proximal: float | None = None) -> None:
        """Record what happened when the call ran. Only the first record of a decision is kept.

        In a running event loop this does not wait for the disk. The result is written before anything that follows it.

        Args:
            result: What the tool returned. Later reviewers in the episode see it.
            error: True, or the error itself, if the call failed. Failures are counted in the feature `errors`.
            proximal: A short-term outcome of this one call, for the log's `proximal` column.
        """
        if proximal is not None and not math.isfinite(proximal):
            raise InputError(f"proximal is {shown(proximal)}, but must be a finite number.")
        if result is None and not isinstance(error, bool):
            result = error
        if self._save_result:
            self._save_result(result, bool(error), None if proximal is None else float(proximal))


def apply_verdict(verdict: Verdict | None, proposal: Proposal, design: Design) -> tuple[tuple[Call, ...], str | None]:
    """Return the calls to run and None, or no calls and the message for the agent."""
    if verdict is None or verdict.kind == "approve":
        return proposal.calls, None
    if verdict.kind != "replace":
        return (), verdict.message or "A reviewer blocked this call."
    assert isinstance(verdict.arguments, list)
    calls = tuple(
        _replace_arguments(call, redacted["arguments"], new, proposal.placeholders)
        for call, redacted, new in zip(proposal.calls, json.loads(proposal.text), verdict.arguments, strict=True)
    )
    if repr(calls).count(PLACEHOLDER_START) > repr(proposal.calls).count(PLACEHOLDER_START):
        return (), "A reviewer changed this call, using a secret that is not available. It was not run."
    refusal = barrier_refusal(design, calls)
    return ((), refusal) if refusal else (calls, None)


def _replace_arguments(call: Call, redacted: Arguments, new: Arguments, placeholders: dict[str, str]) -> Call:
    """Return the call with new arguments and its secrets restored. An unchanged argument keeps its original object."""
    arguments = restore_secrets(new, placeholders)
    for name in call.arguments.keys() & redacted.keys() & new.keys():
        if new[name] == redacted[name]:
            arguments[name] = call.arguments[name]
    return Call(call.tool, arguments)
