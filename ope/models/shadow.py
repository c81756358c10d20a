"""Shadow verdicts: what the reviewer would have said on every row, whether or not a review was drawn.

The shadow assumption is that a review which approves changes nothing. An arm whose verdict is "approve" then acts like
control on that row. This module reads the verdicts and applies the checks that need no outcome. `approvals` has the
checks that do.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd

from ope.arrays import Bools
from ope.diagnostics import Code, Diagnostic
from ope.errors import LogError, listed, shown, warn
from ope.log.model import Log
from ope.log.randomization import Draws, leakage_evidence, signals, treatment_draws
from ope.models.approvals import ApprovalTest, picked_rows
from ope.models.mixture import Mixture
from ope.tuning import TUNING


@dataclass(frozen=True)
class Shadow:
    """How a log's shadow verdicts are used.

    Attributes:
        like_control: Whether drawing an arm leaves the trajectory as control would, shape [rows, arms].
        verdicts: The verdict columns, in a form that is safe for models to read.
        changed_by_approval: The columns that even an approving review changes, such as a count of reviews.
        rejection: Why the log's verdicts are not used, if it has some and they are not.
        test: The evidence against the shadow assumption, once the verdicts have been tested on an outcome.
    """

    like_control: Bools
    verdicts: pd.DataFrame = field(default_factory=pd.DataFrame)
    changed_by_approval: frozenset[str] = frozenset()
    rejection: str | None = None
    test: ApprovalTest | None = None

    @classmethod
    def unused(cls, log: Log, because: str | None = None) -> "Shadow":
        """Return the fallback to full importance weights, in which only arm 0 is like control."""
        rejection = because and rejection_message(log.source, because)
        return cls(np.tile(np.arange(log.n_arms) == 0, (len(log.rows), 1)), rejection=rejection)

    @cached_property
    def used(self) -> bool:
        """Whether any treatment is merged with control on any row."""
        return bool(self.like_control[:, 1:].any())

    def warn_if_set_aside(self) -> None:
        """Warn if the log has verdicts that were rejected."""
        if self.rejection:
            warn(Code.SHADOW_NOT_USED, self.rejection)

    def diagnostics(self) -> list[Diagnostic]:
        """Return the diagnostics of the `test`, if there is one."""
        return self.test.diagnostics() if self.test else []


def rejection_message(source: str, because: str) -> str:
    """Return the warning that a log's verdicts are not used."""
    return f"{source}: full importance weights are used instead of the shadow verdicts, because {because}"


def shadow_notes(used: bool, test: ApprovalTest | None, scope: str = "") -> list[str]:
    """Return the sentences that say whether a result rests on the shadow assumption. `scope` names the outcome."""
    if not used:
        return [f"Shadow verdicts are not used{scope}."]
    notes = ["Shadow verdicts are used, so the intervals assume that an approval changes nothing but cost and delay."]
    if test and not np.isnan(test.effect.se):
        low, high = test.effect.interval()
        notes.append(f"The log puts the effect of one approval{scope} between {low:+.4f} and {high:+.4f}.")
    return notes


def wants_shadow(shadow: str | bool) -> bool:
    """Return whether the user's `shadow` argument allows shadow verdicts."""
    if shadow not in ("auto", "on", "off", True, False):
        raise LogError(f"shadow is {shown(shadow)}, but must be 'auto' or 'off'.")
    return shadow not in ("off", False)


def read_shadow(log: Log) -> Shadow:
    """Return the log's verdicts, after every check that needs no outcome."""
    return log.memoize("shadow", lambda: _check_verdicts(log, recorded_shadow(log)))


def recorded_shadow(log: Log) -> Shadow:
    """Return the log's verdicts if they are complete and consistent. This makes no statistical test."""
    if not log.family("shadow_verdict") or not log.randomized.any():
        return Shadow.unused(log)
    if np.isnan(log.propensity).any():
        return Shadow.unused(log, "three or more arms need propensity_0, propensity_1, ... rather than pscore.")
    if log.n_arms > 2 and "shadow_verdict" in log.rows:
        return Shadow.unused(log, "with three or more arms each needs its own column, shadow_verdict_K.")
    like_control, verdicts = Shadow.unused(log).like_control, {}
    for arm, name in _verdict_columns(log).items():
        verdict, contradictions = _with_real_verdicts(log, name, arm)
        if contradictions:
            return Shadow.unused(
                log,
                f"{name} contradicts the real verdict on {contradictions:,} reviewed rows. "
                "Copy the real verdict there, and run shadow reviews only on the other rows.",
            )
        needed = ~log.forced & picked_rows(log) & log.possible[:, arm]
        if log.branches:  # A reviewer was asked only if a policy that was still on the path could have drawn it.
            needed &= verdict.notna().to_numpy()
        if lacking := int((needed & verdict.isna()).sum()):
            return Shadow.unused(
                log,
                f"{lacking:,} of {needed.sum():,} rows that need a {name} have none, and which rows have one may "
                "depend on the draws. Fill in the rest, or pick rows blindly and mark them in shadow_pick.",
            )
        like_control[:, arm], verdicts[name] = needed & (verdict == "approve").to_numpy(), verdict.where(needed)
    return Shadow(like_control, pd.DataFrame(verdicts))


def _check_verdicts(log: Log, shadow: Shadow) -> Shadow:
    """Test that the verdicts do not depend on the draws, and find the columns that an approval changes."""
    if shadow.verdicts.columns.empty:
        return shadow
    if log.branches and log.regimes:  # Real and shadow verdicts are the same, and an approval changes only the count.
        changed = frozenset({"reviews", *log.changed_by_approval})
        return Shadow.unused(log) if changed & {*log.regimes.reads} else replace(shadow, changed_by_approval=changed)
    picked, reject_z = picked_rows(log), TUNING.shadow_imbalance_reject_z
    if not picked.all() and leakage_evidence(picked.astype(float), treatment_draws(log), log.offsets) >= reject_z:
        return Shadow.unused(log, "shadow_pick depends on the draws. Pick rows or episodes without looking at them.")
    safe_verdicts = {}
    for arm, name in _verdict_columns(log).items():
        draws, approves = Draws.of(log, arm, picked), shadow.like_control[:, arm]
        if abs(draws.z(approves, centred=True)) > reject_z:
            treated, control = (approves[draws.rows & (log.arm == k)].mean() for k in (arm, 0))
            return Shadow.unused(
                log,
                f"the reviewer approves {treated:.1%} of reviewed rows but {control:.1%} of control rows. "
                "Run shadow reviews with the request, settings and deadline of real ones.",
            )
        # If shadow objections are worded differently from real ones, their kind would tell a model the arm.
        kinds_alike = all(abs(draws.z(kind, centred=True)) <= reject_z for _, kind in signals(shadow.verdicts[name]))
        safe_verdicts[name] = shadow.verdicts[name] if kinds_alike else pd.Series(approves, dtype=float)
    if not shadow.used:
        return Shadow.unused(log, "none of them is 'approve'. Spell approvals that way.")
    changed = _changed_by_approval(log, shadow.like_control)
    if "eligible" in changed:
        return Shadow.unused(log, "an approving review changes which later rows are eligible.")
    if log.regimes is not None and (read := sorted(changed.intersection(log.regimes.reads))):
        return Shadow.unused(log, f"a regime reads {listed(read)}, which an approving review changes.")
    if log.regimes is not None and (absent := sorted(set(log.regimes.reads) - set(log.rows))):
        return Shadow.unused(
            log, f"a regime read {listed(absent)}, which is not in the log, so an approval may change it."
        )
    return Shadow(shadow.like_control, pd.DataFrame(safe_verdicts), changed)


def _verdict_columns(log: Log) -> dict[int, str]:
    """Return the name of each treatment's column of shadow verdicts, by arm."""
    names = ((arm, name) for arm in range(1, log.n_arms) for name in ("shadow_verdict", f"shadow_verdict_{arm}"))
    return {arm: name for arm, name in names if name in log.rows}


def _with_real_verdicts(log: Log, name: str, arm: int) -> tuple[pd.Series, int]:
    """Return the shadow verdicts with real ones filling their empty cells, and how often the two disagree."""
    if "verdict" not in log.rows:
        return log.rows[name], 0
    words = sorted({*log.rows[name].cat.categories, *log.rows["verdict"].cat.categories})
    shadow, real = (log.rows[each].cat.set_categories(words) for each in (name, "verdict"))
    reviewed = (log.arm == arm) & real.notna()
    contradicts = reviewed & shadow.notna() & ((shadow == "approve") != (real == "approve"))
    return shadow.mask(reviewed & shadow.isna(), real).cat.remove_unused_categories(), int(contradicts.sum())


def _changed_by_approval(log: Log, like_control: Bools) -> frozenset[str]:
    """Return the declared columns, and those whose next value clearly depends on the draw of an approved row."""
    has_next = np.ones(len(log.rows), dtype=bool)
    has_next[log.offsets[1:] - 1] = False
    treatments, changed = range(1, log.n_arms), set(log.changed_by_approval)
    if any(Draws.of(log, arm, like_control[:, arm]).evidence(has_next) > TUNING.leakage_z for arm in treatments):
        changed.add("eligible")  # the log omits the rows after a budget runs out, instead of marking them ineligible
    approved_draws = [Draws.of(log, arm, has_next & like_control[:, arm]) for arm in treatments]
    pooled_draws = []
    if (mixture := Mixture.of(log, like_control)) is not None:
        # Under the full mixture, a regime is soon known from its approved rows, which leaves few draws to test. Draws
        # that ignore those rows stay uncertain for longer, but are correlated within an episode.
        pooled = replace(log, propensity=mixture.propensity)
        pooled_draws = [Draws.of(pooled, arm, has_next & like_control[:, arm]) for arm in treatments]
        changed.add("propensity")
    columns = log.covariates.assign(eligible=log.eligible.astype(float), propensity=log.propensity[:, 0])
    for name, column in columns.items():
        for _, signal in signals(column):
            change = np.roll(signal, -1) - signal
            evidence = [draws.evidence(change) for draws in approved_draws]
            evidence += [draws.evidence_by_episode(change, log.offsets) for draws in pooled_draws]
            if max(evidence) > TUNING.leakage_z:
                changed.add(str(name))
    return frozenset(changed)
