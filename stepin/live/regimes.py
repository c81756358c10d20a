"""Trials in which each episode follows one regime: drawing it in blocks, and applying every regime to each call."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ope.arms import Arms
from ope.errors import InputError, LogError, PolicyError, shown
from ope.policy import Never, Policy, checked_probabilities, remembers
from policies.planning.design import Design, draw_blocks
from policies.routers.router import as_rule
from stepin.live import store
from stepin.live.assignment import check_fits, uniform
from stepin.live.calls import Features


@dataclass(frozen=True)
class Regimes:
    """A design's regimes, checked against the trial's `arms`. The database refers to each by its index."""

    names: tuple[str, ...]
    policies: tuple[Policy, ...]
    shares: tuple[float, ...]
    arms: Arms

    @classmethod
    def of(cls, design: Design, arms: Arms, redact: Callable[[str], str]) -> "Regimes":
        """Check that the design fits the trial. `redact` removes secrets from a text, as it will from the names."""
        if not isinstance(design, Design):
            raise InputError(f"design is {shown(design)}, but must come from policies.design(...).")
        names = tuple(design.regimes)
        if len(set(map(redact, names))) < len(names):
            raise InputError("Two regimes have the same name once secrets are removed from it. Rename them.")
        for name, policy in design.regimes.items():
            if not isinstance(policy, Policy):
                raise PolicyError(f"The regime {shown(name)} is not a policy. Make one with policies.rule(...).")
            if (rule := as_rule(policy)) and not rule.arms and rule.n_arms > len(arms):
                raise PolicyError(
                    f"The regime {shown(name)} chooses arm {rule.n_arms - 1}, which has no reviewer. Give the trial a "
                    "list of reviewers, with one for each treatment arm."
                )
            check_fits(policy, arms)
        return cls(names, tuple(design.regimes.values()), tuple(float(design.shares[name]) for name in names), arms)

    @property
    def reads(self) -> set[str] | None:
        """The features that any regime reads, or None if one does not say, and so may read them all."""
        declared: list[Any] = [getattr(policy, "features", None) for policy in self.policies]
        return None if any(each is None for each in declared) else set().union(*declared)

    def probabilities(self, features: Features, earlier: Callable[[], list[Features]]) -> list[list[float]]:
        """Return every regime's probability of each arm at one decision, shape [regimes, arms].

        `earlier` loads the features of the episode's eligible decisions so far, for the regimes that have memory.
        """
        row = history = pd.DataFrame([features])
        if any(map(remembers, self.policies)):
            history = pd.DataFrame([*earlier(), features]).assign(episode=0)
        table = []
        for name, policy in zip(self.names, self.policies, strict=True):
            rows = (history if remembers(policy) else row).copy(deep=False)  # a policy is free to change its copy
            try:
                answer = checked_probabilities(policy, rows, self.arms)[-1]
            except LogError as cause:
                raise PolicyError(f"The regime {shown(name)}: {cause}") from None
            table.append((answer / answer.sum()).tolist())
        return table


def assign_regime(connection: store.Connection, episode: store.Row, seed: int | None, alone: bool = False) -> None:
    """Give a new episode the next regime in its task's block, if its phase has a design.

    A block is drawn whole and stored, so that writers with different seeds still fill it together.

    Args:
        connection: The transaction that inserted the episode.
        episode: Its row.
        seed: Fixes the draw of a new block, together with the hash of where the file was created, the task and the
            block's number.
        alone: Whether to draw it independently, in a block of its own. A later attempt always is. It is made because
            of how the earlier one went, so in a shared block its regime would depend on that outcome.
    """
    task, phase = episode["task"] or "", episode["phase"]
    if (design := store.phase_config(connection, phase).get("design")) is None:
        return
    store.upgrade_for_regimes(connection)
    alone = alone or store.count_attempts(connection, episode["id"]) > 1
    if not alone and (unfilled := store.unfilled_block(connection, task, phase)):
        number, (regime, *pending) = unfilled
    else:
        number = store.next_block(connection, task)
        regime, *pending = _draw_block(design["shares"], ("regimes", store.place(connection), seed, task, number))
    store.save_block(connection, task, number, phase, [] if alone else pending)
    store.save_regime(connection, episode["number"], regime, number)


def _draw_block(shares: Sequence[float], key: tuple[object, ...]) -> list[int]:
    """Return the index of each episode's regime in one block. That depends only on the shares, not on the policies."""
    by_name = {str(k): share for k, share in enumerate(shares)}
    uniforms = np.array([[uniform(*key, k) for k in range(1 + len(shares))]])
    return draw_blocks(Design(dict.fromkeys(by_name, Never()), by_name), uniforms)[0].tolist()


def has_same_regimes(connection: store.Connection, episode: store.Row, config: str) -> bool:
    """Return whether the episode began under the regimes and the named arms, if any, of this phase's `config`."""
    began, now = store.phase_config(connection, episode["phase"]), json.loads(config)
    same_design = all(began.get(key) == now.get(key) for key in ("design", "arm_names"))
    return same_design and ("design" not in now or began["arms"] == now["arms"])
