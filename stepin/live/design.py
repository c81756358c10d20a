"""A trial's frozen settings, and the hash of them that names its phase."""

import hashlib
import inspect
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from types import CodeType
from typing import Any

from ope.arms import Arm
from ope.diagnostics import Code
from ope.errors import shown, warn
from ope.files.names import find_name
from ope.log.deriving import Derive
from policies import Plan
from policies.rules.rule import Rule
from stepin.live.assignment import LoggingPolicy
from stepin.live.calls import Call, Features, Request
from stepin.live.database import LogWriteError
from stepin.live.redaction import Redactor
from stepin.live.regimes import Regimes
from stepin.live.reviewing import Panel

Barrier = Callable[[Call], str | bool | None]
Trigger = Callable[[Request], bool | tuple[bool, str]]


@dataclass(frozen=True)
class Design:
    """The checked arguments of `Trial`, which documents them. `eligible` is held as either `rule` or `trigger`."""

    panel: Panel
    logging_policy: LoggingPolicy  # If there are `regimes`, only its arms are used.
    regimes: Regimes | None
    barrier: Barrier | None
    rule: Rule | None
    trigger: Trigger | None
    features: Callable[[Call], Features] | None
    prices: list[float] | None
    redactor: Redactor
    crash_outcome: dict[str, float]
    user_config: Any
    lower_is_better: frozenset[str]
    seed: int
    # `branch` has none of these.
    derive: Derive | None = None
    plan: Plan | None = None
    max_reviews: int | None = None
    shadow: bool = False
    dry_run: bool = False
    deadline: float | None = None
    on_log_failure: str = "raise"
    changed_by_approval: Sequence[str] = ()

    @cached_property
    def config(self) -> str:
        """The settings that define a phase, as JSON. Any change to these keys would split users' running trials."""
        settings = {
            "arms": len(self.logging_policy.arms),
            "reviewers": list(map(fingerprint, self.panel.reviewers)),
            "propensity": fingerprint(self.logging_policy.source),
            "floor": self.logging_policy.floor,
            "barrier": fingerprint(self.barrier),
            "eligible": fingerprint(self.rule or self.trigger),
            "features": fingerprint(self.features),
            "plan": self.plan and self.plan.digest,
            **{name: getattr(self.panel, name) for name in ("timeout", "fallback", "verdicts")},
            **{name: getattr(self, name) for name in ("shadow", "dry_run", "crash_outcome", "changed_by_approval")},
            "config": self.user_config,
        }
        later = {"arm_names": self.arm_names, "prices": self.prices, "derive": fingerprint(self.derive)}
        settings |= {name: value for name, value in later.items() if value}
        if regimes := self.regimes:
            # Lists, because redaction would remove the value under a regime's name if that were, say, "token".
            design = {"names": regimes.names, "shares": regimes.shares}
            design["policies"] = tuple(map(fingerprint, regimes.policies))
            settings |= {"propensity": None, "design": design, "regimes_read": self._regimes_read}
        return json.dumps(self.redactor.clean(settings), sort_keys=True)

    @property
    def arm_names(self) -> list[Arm] | None:
        """The arms' names, control first, if they have any."""
        return list(self.logging_policy.arms) if self.logging_policy.arms.named else None

    @property
    def _regimes_read(self) -> list[str] | None:
        """The features on which any regime's arm depends, or None if that may be any of them.

        The eligibility rule's count too, because one such as `reviews < 3` is in effect a part of every regime.
        """
        reads = self.regimes.reads if self.regimes else set()
        return None if reads is None else sorted(reads.union(self.rule.features if self.rule else ()))

    def warn_of_wasted_shadows(self) -> None:
        """Warn if the trial would pay for shadow verdicts that its regimes keep every analysis from using."""
        if not (self.shadow and self.regimes):
            return
        if (reads := self._regimes_read) is None:
            cause = "a regime has no `features` attribute, so it may read 'reviews'"
        elif changed := [name for name in reads if find_name(name, ["reviews", *self.changed_by_approval])]:
            cause = f"a regime or the rule for eligibility reads {shown(changed[0])}"
        else:
            return
        message = f"Shadow verdicts will not be used, because {cause}, which an approving review changes."
        warn(Code.SHADOW_NOT_USED, f"{message} Change that, or save their cost with shadow=False.")

    @cached_property
    def phase(self) -> str:
        """The name of the phase, which is a hash of `config`."""
        return "p" + hashlib.sha256(self.config.encode()).hexdigest()[:11]

    @cached_property
    def plan_key(self) -> str:
        """The key of this trial's row in the `exposure` table."""
        return self.plan.digest if self.plan else ""

    @contextmanager
    def handling_log_failure(self) -> Iterator[None]:
        """Handle a failed write in the block as `on_log_failure` says: raise, or warn and continue after the block."""
        try:
            yield
        except LogWriteError as cause:
            if self.on_log_failure == "raise":
                raise
            meanwhile = "run unreviewed" if self.on_log_failure == "run" else "are blocked"
            warn(Code.UNLOGGED_DECISIONS, f"{cause} Until it can be written, calls {meanwhile}.")


def fingerprint(setting: Any) -> Any:
    """Return a description that changes when the setting does, and is the same in every process.

    An object that has a `config` is described by that. A function is described by its name and compiled code, so a
    change to a value that it reads from elsewhere, such as a global prompt, goes unnoticed.
    """
    if hasattr(setting, "config"):
        return setting.config
    if isinstance(setting, partial):
        plain = [each for each in (*setting.args, *setting.keywords.values()) if isinstance(each, (str, int, float))]
        return [fingerprint(setting.func), *plain]
    if hasattr(setting, "probabilities"):
        return re.sub(r"^<(?:[\w<>]+\.)*(\w+) object at 0x\w+>$", r"\1", str(setting))
    if not callable(setting):
        return list(setting.items()) if isinstance(setting, Mapping) else setting
    function = inspect.unwrap(setting if inspect.isroutine(setting) else type(setting).__call__)
    name = getattr(setting, "__name__", type(setting).__name__)
    code = getattr(function, "__code__", None)
    return name if code is None else f"{name} {hashlib.sha256(_code_text(code).encode()).hexdigest()[:12]}"


def _code_text(part: Any) -> str:
    """Return compiled code as text that does not depend on its file, its line numbers or the order of a set."""
    if isinstance(part, CodeType):
        return _code_text((part.co_code, part.co_names, part.co_consts))
    if isinstance(part, frozenset):
        return ascii(sorted(map(_code_text, part)))
    return ascii(list(map(_code_text, part)) if isinstance(part, tuple) else part)
