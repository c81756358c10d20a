"""`design`: the regimes of a trial in which each episode follows one policy, and their shares."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from itertools import chain, count
from numbers import Real

import numpy as np
import pandas as pd

import ope
from ope.arms import Arms
from ope.arrays import Floats, Ints
from ope.errors import InputError, PolicyError, listed, shown
from ope.log.regime_reading import check_regimes
from ope.policy import Never, Policy, check_named
from policies.planning.agreement import Agreement, Named, usable_verdicts
from policies.routers.router import Router
from policies.rules.rule import RandomRule, Rule, rule

DEFAULT_EXPLORE = 0.3
EXPLORATION_RATES = (0.25, 0.5, 0.75)  # `dose_response` estimates the value of these same rates
# The least share, as a multiple of an equal one. It keeps a policy measurable if the policies agree less often in the
# trial than they did in the pilot.
_FLOOR = 0.5
_ITERATIONS = 200


@dataclass(frozen=True)
class Design:
    """A trial in which each episode follows one of several policies, its regime. Make one with `design`.

    Attributes:
        regimes: The policies, by name.
        shares: The share of the episodes that follows each, by name. They add up to 1.
    """

    regimes: Mapping[str, Policy]
    shares: Mapping[str, float]

    def __post_init__(self) -> None:
        if list(check_regimes(self.regimes) or ()) != list(self.regimes) or not all(self.regimes):
            raise InputError("Each regime's name must be text that is not empty, with no space at either end.")
        if set(self.shares) != set(self.regimes):
            odd = listed(sorted(set(self.shares) ^ set(self.regimes), key=str))
            raise InputError(f"The regimes and their shares differ in {odd}. Give each regime one share.")
        for name, share in self.shares.items():
            if not share > 0:
                raise InputError(f"The regime {shown(name)} has a share of {share}. Make it above 0, or remove it.")
        if abs((total := sum(self.shares.values())) - 1) > 1e-6:
            raise InputError(f"The regimes' shares add up to {total:.7g}. Make them add up to 1.")


def draw_blocks(design: Design, uniforms: Floats) -> Ints:
    """Return the index of each episode's regime, shape [blocks, regimes].

    A block is as many consecutive episodes of one task as there are regimes. It is drawn by systematic sampling, in a
    random order. So each episode gets each regime with a probability of exactly its share, and a regime's count in a
    block is within 1 of what its share calls for.

    Args:
        design: The design.
        uniforms: Independent random numbers from 0 to 1, shape [blocks, 1 + regimes].
    """
    points = (uniforms[:, :1] + np.argsort(uniforms[:, 1:], axis=1)) / len(design.regimes)
    return np.searchsorted(np.cumsum([design.shares[name] for name in design.regimes])[:-1], points, side="right")


def design(
    candidates: Mapping[str, Policy],
    baseline: Policy | None = None,
    pilot: ope.Log | None = None,
    explore: float = DEFAULT_EXPLORE,
) -> Design:
    """Design a trial in which each episode follows one policy, so that the candidates' gains have the least variance.

    The baseline is in every comparison. So without a pilot, its share is sqrt(K) times that of each of the K
    candidates. With a pilot, a policy gets less if others often agree with it, because their episodes count for it too.
    Every policy keeps at least half of an equal share.

    Args:
        candidates: The policies to compare, by name.
        baseline: The policy that they are compared with. By default it never reviews.
        pilot: An earlier log of the same agent, under any design. Its outcomes are not read. If it has shadow
            verdicts, the trial is assumed to have them too.
        explore: The share of the episodes that review at random, at rates of 0.25, 0.5 and 0.75. `effects` and
            `train` need them. Each rate is split evenly among the treatments of the policies and the pilot.

    Returns:
        The design. Its regimes are the baseline, the candidates, and "random 0.25" and so on. The baseline is named
        "never" if it never reviews and "baseline" otherwise, unless it is one of the candidates.

    Raises:
        InputError: If `explore` is not a share, or a policy cannot be run as a regime.

    Examples:
        >>> import policies
        >>> candidates = {f"from {k}": policies.rule(f"step >= {k}") for k in range(4)}
        >>> shares = policies.design(candidates, explore=0.4).shares
        >>> round(shares["never"], 3), round(shares["from 0"], 3), round(shares["random 0.5"], 3)
        (0.2, 0.1, 0.133)
    """
    check_named(candidates)
    baseline = rule("never") if baseline is None else baseline
    _check_arguments([("the baseline", baseline), *candidates.items()], pilot, explore)
    return design_for(candidates, baseline, pilot, explore)


def split_test(candidates: Mapping[str, Policy], baseline: Policy) -> Design:
    """Return the design of an ordinary A/B/n test, in which the baseline and each candidate have equal shares."""
    regimes = _with_baseline(candidates, baseline)
    return Design(regimes, dict.fromkeys(regimes, 1 / len(regimes)))


def design_for(
    candidates: Mapping[str, Policy],
    baseline: Policy,
    pilot: ope.Log | None,
    explore: float = DEFAULT_EXPLORE,
    shadow: bool = True,
) -> Design:
    """Do the work of `design`. Without `shadow`, the pilot's verdicts are ignored."""
    regimes = _with_baseline(candidates, baseline)

    # A policy that has several names counts once, and they divide its share. The baseline comes first.
    names_of: dict[object, list[str]] = {_identity(baseline): []}
    for name, policy in regimes.items():
        names_of.setdefault(_identity(policy), []).append(name)
    targets = [(names[0], regimes[names[0]]) for names in names_of.values()]
    n_arms = count_arms(regimes.values(), pilot)
    names = _named_arms(regimes.values(), pilot)
    n_treatments = len(names) - 1 if names else n_arms - 1
    exploring = [
        (_free_name(f"random {rate}", regimes), RandomRule((rate / n_treatments,) * n_treatments, arms=names))
        for rate in (EXPLORATION_RATES if explore else ())
    ]
    check_regimes(regimes := regimes | dict(exploring))

    roots = np.sqrt([max(len(targets) - 1, 1), *[1] * (len(targets) - 1)])
    shares = np.r_[(1 - explore) * roots / roots.sum(), [explore / len(EXPLORATION_RATES)] * len(exploring)]
    if pilot is not None:
        verdicts = usable_verdicts(pilot, targets) if shadow else None
        shares = _best_shares(Agreement.of(pilot, targets, exploring, verdicts, n_arms), shares)
    groups = [*names_of.values(), *([name] for name, _ in exploring)]
    by_name = {name: float(share) / len(names) for names, share in zip(groups, shares, strict=True) for name in names}
    return Design(regimes, {name: by_name[name] for name in regimes})


def _check_arguments(policies: Named, pilot: object, explore: object) -> None:
    if not isinstance(explore, Real) or not 0 <= float(explore) < 1:
        raise InputError(f"explore is {explore!r}, but must be a share from 0 to below 1.")
    if pilot is not None and not isinstance(pilot, ope.Log):
        raise InputError(f"pilot is a {type(pilot).__name__}, but must be a log. Read it with ope.read_log.")
    for name, policy in policies:
        if not isinstance(policy, Policy):
            raise PolicyError(f"{shown(name)} is not a policy. Make one from text with policies.rule(...).")
    check_regimes(dict(policies))


def _with_baseline(candidates: Mapping[str, Policy], baseline: Policy) -> dict[str, Policy]:
    if _identity(baseline) in map(_identity, candidates.values()):
        return dict(candidates)
    return {_free_name("never" if str(baseline) == "never" else "baseline", candidates): baseline, **candidates}


def _identity(policy: Policy) -> object:
    """Return a key that equal policies share. Only stepin's own policies are known to be described by their text."""
    return str(policy) if isinstance(policy, (Never, Rule, RandomRule, Router)) else id(policy)


def _free_name(name: str, taken: Container[str]) -> str:
    return next(each for each in chain([name], (f"{name} {k}" for k in count(2))) if each not in taken)


def _named_arms(policies: Iterable[Policy], pilot: ope.Log | None) -> Arms | None:
    """Return 0 and then the names to explore among: the pilot's treatments, or else those that the policies name."""
    if pilot is not None:
        return Arms([0, *pilot.arms[1:]]) if pilot.arms.named else None
    own = (arms for policy in policies if isinstance(arms := getattr(policy, "arms", None), Arms))
    names = sorted({arm for arms in own for arm in arms if isinstance(arm, str)})
    return Arms([0, *names]) if names else None


def count_arms(policies: Iterable[Policy], pilot: ope.Log | None) -> int:
    """Return the number of arms that the policies and the pilot have between them."""
    if pilot is not None and pilot.arms.named:
        return pilot.n_arms

    def own(policy: Policy) -> int:
        if isinstance(policy, Rule):
            return policy.n_arms
        blank = pd.DataFrame(columns=list({"episode", "step", *getattr(policy, "features", ())}), dtype=float)
        try:
            rows = blank if pilot is None else pilot.eligible_covariates.head(1).assign(episode=0)
            return np.shape(policy.probabilities(rows))[1]
        except Exception:  # a user's policy need not accept an empty table; a real fault shows when the policy is run
            return 2

    return max(2 if pilot is None else pilot.n_arms, *map(own, policies))


def _best_shares(agreement: Agreement, start: Floats) -> Floats:
    """Return the shares, shape [policies], with the least total variance. Only those of the targets may change.

    The variance is convex in the shares. This is the multiplicative algorithm for A-optimal designs, applied to the
    part of each share that is above the floor.
    """
    n_targets, shares = len(agreement.ratios), start.copy()
    floor = _FLOOR * start[:n_targets].sum() / n_targets
    for _ in range(_ITERATIONS):
        above = shares[:n_targets] - floor
        moved = above * np.sqrt(agreement.savings(shares)[:n_targets])
        if not moved.any():  # the policies never disagree on this pilot
            break
        shares[:n_targets] = floor + moved * (above.sum() / moved.sum())
    return shares
