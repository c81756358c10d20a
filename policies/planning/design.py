"""`design`: the regimes of a trial in which each episode follows one policy, and their shares."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

import ope
from ope.arrays import Floats, Ints
from ope.errors import InputError, listed, shown
from ope.log.regime_reading import check_regimes
from ope.policy import Policy, check_named
from policies.rules.rule import RandomRule, rule

DEFAULT_EXPLORE = 0.3
EXPLORATION_RATES = (0.25, 0.5, 0.75)  # `dose_response` estimates the value of these same rates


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
    """Design a trial in which each episode follows one policy.

    Args:
        candidates: The policies to compare, by name.
        baseline: The policy that they are compared with. By default it never reviews.
        pilot: An earlier log.
        explore: The share of the episodes that review at random.

    Returns:
        The design.
    """
    check_named(candidates)
    if not 0 <= explore < 1:
        raise InputError(f"explore is {explore}, but must be a share from 0 to below 1.")
    baseline = rule("never") if baseline is None else baseline
    regimes = dict(candidates)
    if str(baseline) not in map(str, regimes.values()):
        regimes = {"never" if str(baseline) == "never" else "baseline": baseline, **regimes}
    shares = dict.fromkeys(regimes, (1 - explore) / len(regimes))
    for rate in EXPLORATION_RATES if explore else ():
        regimes[f"random {rate}"] = RandomRule((rate,))
        shares[f"random {rate}"] = explore / len(EXPLORATION_RATES)
    return Design(regimes, shares)
