"""What happens to a call before any review: the barrier, its features, its eligibility, and the draw of its arm.

`decide` is pure: all that it knows of the episode, and its one random number, are in its arguments. The functions
before it touch no file either, but they call the user's own, which may be slow.
"""

import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from ope.diagnostics import Code
from ope.errors import InputError, shown, warn
from ope.log.calls import with_call_text
from ope.log.columns import has_role
from ope.log.deriving import derived_features
from ope.log.live.requests import load_calls
from ope.log.regimes import REGIME
from stepin.live.assignment import arm_drawn
from stepin.live.calls import Call, Features, Request
from stepin.live.design import Design
from stepin.live.plain import whole
from stepin.live.redaction import NOT_SECRETS, PLACEHOLDER, names_a_secret

MAX_CHARACTERS = 2**22  # in a call, and in its context


@dataclass(frozen=True)
class Proposal:
    """The calls that an agent proposes at one step, and all that is known of them before the draw.

    Attributes:
        calls: The calls as the agent made them, secrets included.
        text: The redacted calls, as JSON.
        signature: A hash that is equal for equal calls, whatever the order of their arguments.
        placeholders: Each secret in the calls, and the text that stands for it.
        context: The redacted context, as JSON.
        key: A hash of the key that identifies retries, if there is one.
        refusal: The message of the barrier, or of a framework's own approvers, if they refuse the calls.
        features: `tool` and the user's features, without the episode's running counts.
        trigger: Whether the trial's `eligible` function finds the calls eligible, and its reason.
    """

    calls: tuple[Call, ...]
    text: str
    signature: str
    placeholders: dict[str, str]
    context: str
    key: str | None
    refusal: str | None
    features: dict[str, Any]
    trigger: tuple[bool, str] = (True, "every call")


@dataclass(frozen=True)
class Situation:
    """What a decision needs to know of its episode.

    Attributes:
        step: The decision's position in the episode.
        counts: The features `errors`, `repeats` and `reviews`.
        earlier_block: The message of an earlier verdict that blocked these calls for the rest of the episode.
        not_randomized: The reason, if none of the episode's calls is randomized any longer.
        regime: The index of the episode's regime, if the trial has a design.
        earlier: Returns the features of the episode's eligible decisions so far, for a policy with memory.
    """

    step: int
    counts: dict[str, int]
    earlier_block: str | None
    not_randomized: str | None
    regime: int | None
    earlier: Callable[[], list[Features]]


@dataclass(frozen=True)
class Draw:
    """The arm that a decision was given. The defaults describe one that was not randomized."""

    reason: str  # why it was eligible, or was not
    eligible: bool = False
    propensities: Sequence[float] = (1.0,)  # of every arm, control first
    arm: int = 0
    by_regime: Sequence[Sequence[float]] = ()  # every regime's propensities, if they were asked
    block: str | None = None  # the message for the agent, if the barrier or an earlier verdict withholds the calls

    def under(self, regime: int, uniform: float) -> "Draw":
        """Return the draw that another regime makes at the same decision."""
        if not self.by_regime:
            return self
        own = self.by_regime[regime]
        return Draw(self.reason, self.eligible, own, arm_drawn(own, uniform), self.by_regime)


def as_calls(given: Any) -> tuple[Call, ...]:
    calls = tuple(given) if isinstance(given, (list, tuple)) else (given,)
    if not calls or not all(isinstance(call, Call) for call in calls):
        raise InputError('decide takes a call, as in stepin.Call("look", {"id": 7}), or a list of them.')
    return calls


def barrier_refusal(design: Design, calls: tuple[Call, ...]) -> str | None:
    """Return the barrier's message for the first call that it refuses, or None. If it raises, no call runs."""
    for call in calls:
        if design.barrier and (answer := design.barrier(call)):
            return answer if isinstance(answer, str) else "This call is not allowed."
    return None


def propose(
    design: Design, given: Any, features: Features | None, key: object, context: Any, refusal: str | None
) -> Proposal:
    """Check and redact the arguments of `Episode.decide`, and apply the barrier unless there is a `refusal` already."""
    calls, redactor = as_calls(given), design.redactor
    plain = whole([{"tool": call.tool, "arguments": call.arguments} for call in calls], MAX_CHARACTERS, "The call")
    context = whole(context, MAX_CHARACTERS, "The call's context", describe_base64=True)
    arguments, placeholders = redactor.clean_reversibly([call["arguments"] for call in plain])
    redacted = [
        {"tool": redactor.clean(call.tool), "arguments": own} for call, own in zip(calls, arguments, strict=True)
    ]
    features = {**(design.features(calls[0]) if design.features else {}), **(features or {})}
    tool = "+".join(sorted({call["tool"] for call in redacted}))
    return Proposal(
        calls=calls,
        text=json.dumps(redacted),
        signature=_digest(json.dumps(redacted, sort_keys=True)),
        placeholders=placeholders,
        context=json.dumps(redactor.clean(context, placeholders)),
        key=None if key is None else key_digest(key),
        refusal=refusal or barrier_refusal(design, calls),
        features={"tool": tool} | _clean_features(design, features, placeholders),
    )


def key_digest(key: object) -> str:
    return _digest(str(key))


def needs_request(design: Design, proposal: Proposal) -> bool:
    """Return whether `with_request` has anything to do."""
    return bool(design.derive or (design.trigger and proposal.refusal is None))


def with_request(design: Design, proposal: Proposal, request: Request) -> Proposal:
    """Return the proposal with the answers of the trial's functions of a `Request`, which may be slow."""
    if design.derive:
        derived = _clean_features(design, derived_features(design.derive, request), proposal.placeholders)
        proposal = replace(proposal, features=proposal.features | derived)
        request = replace(request, features={**request.features, **derived})
    if design.trigger and proposal.refusal is None:
        answer = design.trigger(request)
        eligible, reason = (
            answer if isinstance(answer, tuple) else (answer, "trigger" if answer else "not by the trigger")
        )
        proposal = replace(
            proposal, trigger=(bool(eligible), design.redactor.clean(str(reason), proposal.placeholders))
        )
    return proposal


def decide(design: Design, proposal: Proposal, situation: Situation, uniform: float) -> Draw:
    """Decide whether the proposal is eligible, and draw its arm with a number that is `uniform` in [0, 1)."""
    control = [1.0] + [0.0] * (len(design.logging_policy.arms) - 1)
    if proposal.refusal is not None:
        return Draw("barrier", propensities=control, block=proposal.refusal)
    if situation.earlier_block is not None:
        return Draw("blocked earlier", propensities=control, block=situation.earlier_block)
    if situation.not_randomized:
        return Draw(situation.not_randomized, propensities=control)

    features = situation.counts | proposal.features | {"step": situation.step}
    if design.rule or design.regimes or not design.logging_policy.is_constant:
        features = with_call_text(features, load_calls(proposal.text))
    eligible, reason = proposal.trigger
    if design.rule is not None:
        eligible = bool(design.rule.choose(pd.DataFrame([features]))[0])
        reason = "rule" if eligible else "not by the rule"
    if not eligible or design.dry_run:
        return Draw(reason, eligible, control)

    by_regime = design.regimes.probabilities(features, situation.earlier) if design.regimes else []
    if situation.regime is None:
        propensities = design.logging_policy.propensities(features, situation.earlier)
    else:
        propensities = by_regime[situation.regime]
    return Draw(reason, eligible, propensities, arm_drawn(propensities, uniform), by_regime)


def _clean_features(design: Design, given: Features, secrets: Iterable[str]) -> dict[str, Any]:
    """Return the user's features, checked and redacted. A number is never taken for a secret, whatever its name."""
    features = {}
    for name, value in whole(given, MAX_CHARACTERS, "The call's features").items():
        if has_role(name) or (design.regimes and name == REGIME):
            raise InputError(f"The feature {shown(name)} has the name of one of a log's own columns. Rename it.")
        if not (
            name.strip() and name.encode(errors="replace").decode() == name
        ):  # No reader could open the log afterwards.
            raise InputError(f"A feature's name is {name[:50]!a}, but must be valid text that is not empty. Rename it.")
        if isinstance(value, (dict, list)):
            raise InputError(f"The feature {shown(name)} is not a number or text. Pass it in `context` instead.")
        if isinstance(value, str) and names_a_secret(name) and value.casefold() not in NOT_SECRETS:
            message = f"The feature {shown(name)} is named like a secret, so its text is redacted before the draw."
            warn(Code.REDACTED_FEATURE, f"{message} If it is no secret, rename it.")
            value = PLACEHOLDER
        elif isinstance(value, str):
            value = design.redactor.clean(value, secrets)
        features[name] = value
    return features


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:32]
