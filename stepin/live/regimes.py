"""Trials in which each episode follows one regime: drawing it in blocks, and applying every regime to each call."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ope.arms import Arms
from ope.errors import InputError, LogError, PolicyError, shown
from ope.log.calls import CALL
from ope.policy import Never, Policy, checked_probabilities, remembers
from policies.planning.design import Design, draw_blocks
from policies.routers.router import as_rule
from policies.rules.rule import RandomRule, Rule
from stepin.live import store
from stepin.live.assignment import check_fits, uniform
from stepin.live.calls import Features

_MAX_ANSWERS = 20_000  # of rules, that are kept because pandas takes 0.2 ms to apply one to a row


@dataclass(frozen=True)
class Regimes:
    """A design's regimes, checked against the trial's `arms`. The database refers to each by its index."""

    names: tuple[str, ...]
    policies: tuple[Policy, ...]
    shares: tuple[float, ...]
    arms: Arms
    _answers: dict[tuple[Any, ...], list[float]] = field(default_factory=dict, compare=False, repr=False)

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
        frames: dict[bool, pd.DataFrame] = {}  # by whether they have the earlier rows

        def ask(name: str, policy: Policy) -> list[float]:
            if (has_memory := remembers(policy)) not in frames:
                rows = pd.DataFrame([*earlier(), features] if has_memory else [features])
                frames[has_memory] = rows.assign(episode=0) if has_memory else rows
            try:  # A policy is free to change its copy of the rows.
                answer = checked_probabilities(policy, frames[has_memory].copy(deep=False), self.arms)[-1]
            except LogError as cause:
                raise PolicyError(f"The regime {shown(name)}: {cause}") from None
            return (answer / answer.sum()).tolist()

        table = []
        for name, policy, reads in zip(self.names, self.policies, self._reads_of_rules, strict=True):
            if reads is None or not all(each in features for each in reads):
                table.append(ask(name, policy))
                continue
            key = name, *(features[each] for each in reads)
            if (answer := self._answers.get(key)) is None:
                if len(self._answers) >= _MAX_ANSWERS:
                    self._answers.clear()
                answer = self._answers[key] = ask(name, policy)
            table.append(answer)
        return table

    @cached_property
    def _reads_of_rules(self) -> list[tuple[str, ...] | None]:
        """The features of each regime that is a rule, or None. A rule's answer depends on nothing else."""
        is_rule = (isinstance(each, (Never, Rule, RandomRule)) for each in self.policies)
        reads = (tuple(getattr(each, "features", ())) for each in self.policies)
        return [names if ok and CALL not in names else None for ok, names in zip(is_rule, reads, strict=True)]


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
