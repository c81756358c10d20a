"""A trial's frozen configuration."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ope.errors import InputError, shown
from ope.log.columns import has_role
from stepin.live.assignment import Odds
from stepin.live.calls import Call, Request
from stepin.live.fingerprint import described
from stepin.live.redaction import Redactor
from stepin.live.reviewing import Panel

if TYPE_CHECKING:
    from policies import Plan
    from policies.rules.rule import Rule

Barrier = Callable[[Call], str | bool | None]
Trigger = Callable[[Request], bool | tuple[bool, str]]
_BARRED = "This call is not allowed."


@dataclass(frozen=True)
class Design:
    panel: Panel
    odds: Odds
    barrier: Barrier | None
    rule: "Rule | None"  # eligibility, by features
    trigger: Trigger | None  # or by a function
    features: Callable[[Call], Mapping[str, Any]] | None
    redactor: Redactor
    plan: "Plan | None"
    max_reviews: int | None
    shadow: bool
    dry_run: bool
    deadline: float | None
    crash_outcome: dict[str, float]
    changed_by_approval: tuple[str, ...]
    own_config: Any
    lower_is_better: frozenset[str]

    @cached_property
    def config(self) -> str:
        panel = self.panel
        settings = {
            "arms": self.odds.arms,
            "reviewers": list(map(described, panel.reviewers)),
            "propensity": described(self.odds.source),
            "floor": self.odds.floor,
            "barrier": described(self.barrier),
            "eligible": described(self.rule or self.trigger),
            "features": described(self.features),
            "plan": self.plan and self.plan.digest,
            **{name: getattr(panel, name) for name in ("timeout", "fallback", "verdicts")},
            **{name: getattr(self, name) for name in ("shadow", "dry_run", "crash_outcome", "changed_by_approval")},
            "config": self.own_config,
        }
        return json.dumps(self.redactor.clean(settings), sort_keys=True)

    @cached_property
    def phase(self) -> str:
        return "p" + hashlib.sha256(self.config.encode()).hexdigest()[:11]

    @cached_property
    def plan_key(self) -> str:
        return self.plan.digest if self.plan else ""

    def refusal(self, calls: tuple[Call, ...]) -> str | None:
        """What the barrier says of the first call that it stops. If it fails, nothing runs."""
        for call in calls if self.barrier else ():
            assert self.barrier is not None
            if answer := self.barrier(call):
                return answer if isinstance(answer, str) else _BARRED
        return None

    def own_features(self, calls: tuple[Call, ...], given: Mapping[str, Any] | None) -> dict[str, Any]:
        features = {**(self.features(calls[0]) if self.features else {}), **(given or {})}
        for name, value in (cleaned := self.redactor.clean(features)).items():
            if has_role(name):
                raise InputError(f"The feature {shown(name)} has the name of one of a log's own columns. Rename it.")
            if isinstance(value, (dict, list)):
                raise InputError(f"The feature {shown(name)} is not a number or text. Pass it in `context` instead.")
        return {"tool": "+".join(sorted({self.redactor.clean(call.tool) for call in calls}))} | cleaned
