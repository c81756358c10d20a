"""Shadow verdicts: whether a log's can be used, and what they make of each arm."""

from dataclasses import dataclass, field
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd

from ope.arrays import Bools
from ope.diagnostics import Code, Diagnostic
from ope.errors import LogError, shown, warn
from ope.inference.estimate import Estimate
from ope.log.model import Log
from ope.log.randomization import CLEAR_EVIDENCE, Draws, leakage_evidence, signals

_DOUBT_LEVEL = 0.01  # an effect of approvals this clear flags the results
DOUBT_Z, ALARM_Z = 3.3, 4.0  # verdicts that differ by arm this much flag the results, or are not used


@dataclass(frozen=True)
class Shadow:
    like_control: Bools  # [row, arm]: drawing this arm leaves the trajectory as control would
    verdicts: pd.DataFrame = field(default_factory=pd.DataFrame)  # safe to use as inputs to models
    changed_by_approval: frozenset[str] = frozenset()
    approval_effect: Estimate | None = None
    set_aside: str | None = None  # why the log's verdicts are not used
    uneven: bool = False  # approval rates differ by arm, though not enough for that

    @classmethod
    def unused(cls, log: Log, because: str | None = None) -> "Shadow":
        message = f"{log.source}: shadow verdicts are not used, and full weights are, because {because}"
        return cls(np.tile(np.arange(log.n_arms) == 0, (len(log.rows), 1)), set_aside=because and message)

    @cached_property
    def used(self) -> bool:
        return bool(self.like_control[:, 1:].any())

    def warn_if_set_aside(self) -> None:
        if self.set_aside:
            warn(Code.SHADOW_NOT_USED, self.set_aside)

    def diagnostics(self) -> list[Diagnostic]:
        """Return the signs that the shadow assumption may be false, where they are too weak to reject it."""
        signs = {Code.SHADOW_IMBALANCE: "the reviewer may approve more often in one arm"} if self.uneven else {}
        if self.approval_effect is not None and self.approval_effect.p_value < _DOUBT_LEVEL:
            signs[Code.APPROVAL_EFFECT] = (
                f"approved reviews may have an effect (p = {self.approval_effect.p_value:.2g})"
            )
        advice = "which shadow verdicts assume away, so compare with --shadow off"
        return [Diagnostic(code, f"{sign}, {advice}") for code, sign in signs.items()]

    def notes(self, scope: str = "") -> list[str]:
        if not self.used:
            return [f"Shadow verdicts are not used{scope}."]
        notes = [
            "Shadow verdicts are used, so intervals are conditional on an approval changing nothing but cost and delay."
        ]
        if self.approval_effect is not None and not np.isnan(self.approval_effect.se):
            low, high = self.approval_effect.interval()
            notes.append(f"The log puts the effect of one approval{scope} between {low:+.4f} and {high:+.4f}.")
        return notes


def wants_shadow(shadow: str | bool) -> bool:
    if shadow not in ("auto", "on", "off", True, False):
        raise LogError(f"shadow is {shown(shadow)}, but must be 'auto' or 'off'.")
    return shadow not in ("off", False)


_READ: WeakKeyDictionary[Log, Shadow] = WeakKeyDictionary()


def read_shadow(log: Log) -> Shadow:
    """Apply every check that needs no outcome, once per log."""
    if log not in _READ:
        _READ[log] = _read_shadow(log)
    return _READ[log]


def recorded_shadow(log: Log) -> Shadow:
    """What the verdicts say, if they are all there. Nothing statistical is tested."""
    if not log.family("shadow_verdict") or not log.randomized.any():
        return Shadow.unused(log)
    if np.isnan(log.propensity).any():
        return Shadow.unused(
            log, "pooling three or more arms needs propensity_0, propensity_1, ... rather than pscore."
        )
    if log.n_arms > 2 and "shadow_verdict" in log.rows:
        return Shadow.unused(log, "with three or more arms each needs its own column, shadow_verdict_K.")
    like_control, verdicts = Shadow.unused(log).like_control, {}
    for arm, name in _verdict_columns(log).items():
        verdict, contradictions = _one_verdict_per_row(log, name, arm)
        if contradictions:
            return Shadow.unused(
                log,
                f"{name} contradicts the real verdict on {contradictions:,} reviewed rows. "
                "Copy the real verdict there, and run shadow reviews only on the other rows.",
            )
        in_play = log.randomized & _picked(log) & (log.propensity[:, arm] > 0)
        if lacking := int((in_play & verdict.isna()).sum()):
            return Shadow.unused(
                log,
                f"{lacking:,} of {in_play.sum():,} rows that need a {name} have none, and using only the others would "
                "depend on the coin. Fill in the rest, or mark a blind pick of rows in shadow_pick.",
            )
        like_control[:, arm], verdicts[name] = in_play & (verdict == "approve").to_numpy(), verdict.where(in_play)
    return Shadow(like_control, pd.DataFrame(verdicts))


def _read_shadow(log: Log) -> Shadow:
    shadow, picked = recorded_shadow(log), _picked(log)
    if shadow.verdicts.columns.empty:
        return shadow
    if not _blind(log, picked):
        return Shadow.unused(log, "shadow_pick depends on the coins. Pick rows or episodes without looking at them.")
    inputs, uneven = {}, False
    for arm, name in _verdict_columns(log).items():
        coin, approves = Draws.of(log, arm, picked), shadow.like_control[:, arm]
        imbalance = abs(coin.z(approves, centred=True))
        uneven |= imbalance > DOUBT_Z
        if imbalance > ALARM_Z:
            treated, control = (approves[coin.rows & (log.arm == k)].mean() for k in (arm, 0))
            return Shadow.unused(
                log,
                f"the reviewer approves {treated:.1%} of reviewed rows but {control:.1%} of control rows. "
                "Run shadow reviews with the request, settings and deadline of real ones.",
            )
        # If objections are worded differently in shadow, their kind would give the arm away.
        kinds_alike = all(abs(coin.z(kind, centred=True)) <= ALARM_Z for _, kind in signals(shadow.verdicts[name]))
        inputs[name] = shadow.verdicts[name] if kinds_alike else pd.Series(approves, dtype=float)
    if not shadow.used:
        return Shadow.unused(log, "none of them is 'approve'. Spell approvals that way.")
    changed = _changed_by_approval(log, shadow.like_control)
    if "eligible" in changed:
        return Shadow.unused(log, "an approved review changes which later rows are eligible.")
    return Shadow(shadow.like_control, pd.DataFrame(inputs), changed, uneven=uneven)


def _verdict_columns(log: Log) -> dict[int, str]:
    names = ((arm, name) for name in ("shadow_verdict", "shadow_verdict_{}") for arm in range(1, log.n_arms))
    return {arm: name.format(arm) for arm, name in names if name.format(arm) in log.rows}


def _picked(log: Log) -> Bools:
    return log.rows["shadow_pick"].to_numpy() if "shadow_pick" in log.rows else np.ones(len(log.rows), dtype=bool)


def _blind(log: Log, picked: Bools) -> bool:
    coins = [Draws.of(log, arm) for arm in range(1, log.n_arms)]
    return bool(picked.all()) or leakage_evidence(picked.astype(float), coins, log.offsets) < ALARM_Z


def _one_verdict_per_row(log: Log, name: str, arm: int) -> tuple[pd.Series, int]:
    if "verdict" not in log.rows:
        return log.rows[name], 0
    words = sorted({*log.rows[name].cat.categories, *log.rows["verdict"].cat.categories})
    shadow, real = (log.rows[each].cat.set_categories(words) for each in (name, "verdict"))
    reviewed = (log.arm == arm) & real.notna()
    contradicts = reviewed & shadow.notna() & ((shadow == "approve") != (real == "approve"))
    return shadow.mask(reviewed & shadow.isna(), real).cat.remove_unused_categories(), int(contradicts.sum())


def _changed_by_approval(log: Log, like_control: Bools) -> frozenset[str]:
    """The declared columns, and those whose next value clearly follows the coin of an approved row."""
    has_next = np.ones(len(log.rows), dtype=bool)
    has_next[log.offsets[1:] - 1] = False
    coins = [Draws.of(log, arm, has_next & like_control[:, arm]) for arm in range(1, log.n_arms)]
    columns = log.covariates.assign(eligible=log.eligible.astype(float), propensity=log.propensity[:, 0])
    changed = set(log.changed_by_approval)
    every_approval = (Draws.of(log, arm, like_control[:, arm]) for arm in range(1, log.n_arms))
    if any(coin.evidence(has_next) > CLEAR_EVIDENCE for coin in every_approval):
        changed.add("eligible")  # a log that leaves out the rows past a budget, rather than marking them
    for name, column in columns.items():
        for _, signal in signals(column):
            change = np.roll(signal, -1) - signal
            if any(coin.evidence(change) > CLEAR_EVIDENCE for coin in coins):
                changed.add(str(name))
    return frozenset(changed)
