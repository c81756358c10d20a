"""Support for `stepin plan` and `stepin confirm`: simulated episodes, and drafting and writing plans."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import ope
import policies
from ope.errors import InputError
from ope.files.writing import staged
from ope.policy import Policy
from ope.prices import cost_by_treatment
from policies.confirming.confirmation import Rollout
from policies.naming import policy_from
from policies.planning.plan import as_toml, plan_from
from policies.planning.sizing import Simulator
from policies.routers.router import as_rule
from stepin.specs import named_texts

_MIN_BATCH, _MAX_LOOKS = 100, 50
_REVIEW_MARGIN = 1.1  # a plan's limit on reviews, as a multiple of the number expected


def source_of(name: str) -> tuple[Simulator, Mapping[str, str]]:
    """Return a function that simulates trials in the named world, and the world's own candidate rules."""
    import sim

    world = sim.load_world(name)

    def simulate(episodes: int, seed: int, logging_policy: Policy | None) -> ope.Log:
        # Episodes cycle through the tasks. The last cycle is thinned at random, so that no task is favoured.
        log = sim.simulate(world, world.n_tasks * math.ceil(episodes / world.n_tasks), seed=seed, policy=logging_policy)
        kept, surplus = np.ones(log.n_episodes, dtype=bool), log.n_episodes - episodes
        kept[-1 - np.random.default_rng(seed).permutation(world.n_tasks)[:surplus]] = False
        return log.select(kept)

    return simulate, world.candidates


def draft_plan(file: Path | None, specs: list[str] | None, defaults: Mapping[str, str], **flags: Any) -> policies.Plan:
    """Return the plan in `file`, or else a plan of the `defaults` candidates. `specs` and `flags` override either."""
    settings: dict[str, Any] = {"candidates": dict(defaults) or {"always": "always"}}
    if file:
        terms = policies.read_plan(file).terms
        settings = terms.model_dump(exclude_defaults=True) | {"baseline": _portable(terms.baseline, file.parent)}
        settings["candidates"] = {name: _portable(text, file.parent) for name, text in terms.candidates.items()}
        for regime in settings.get("regimes", {}).values():
            regime["policy"] = _portable(regime["policy"], file.parent)
    if specs:
        settings["candidates"] = {name: _portable(text, Path()) for name, text in named_texts(specs).items()}
    return plan_from(settings | {name: value for name, value in flags.items() if value is not None})


def _portable(text: str, folder: Path) -> str:
    """Return text that names the same policy from any folder: its rule, or else its absolute path."""
    policy = policy_from(text, folder)
    is_model = isinstance(policy, policies.Router) and as_rule(policy) is None
    return str((folder / text.strip()).resolve()) if is_model else str(policy)


def write_plan(
    draft: policies.Plan, sizing: policies.Sizing, effect: float, path: Path, overwrite: bool, outcome: str = "outcome"
) -> str:
    """Complete a draft plan, write it to `path`, and return its hash.

    Unless the draft has its own, the plan gets limits on episodes and reviews, a utility in the outcome's direction,
    and a rule to stop if the outcome is worse than the baseline's by `effect`. It also gets any logging policy that
    `sizing` designed.
    """
    table = sizing.to_frame().dropna(subset="episodes")
    if table.empty:
        raise InputError("No candidate could be sized, so no plan is written. Use a larger pilot.")
    episodes = int(table["episodes_to_select"].max())
    reviews = math.ceil(_REVIEW_MARGIN * episodes * (table["reviews"] / table["episodes"]).min())
    sign, side = (-1.0, "above") if table["better"].iloc[0] == "lower" else (1.0, "below")
    threshold = float(f"{sizing.baseline_value - sign * effect:.3g}")
    settings: dict[str, Any] = {
        "limits": {"episodes": episodes, "reviews": reviews},
        "utility": {outcome: sign},
        "stop": {outcome: {side: threshold}},
    }
    settings |= draft.terms.model_dump(exclude_defaults=True)
    if sizing.coin:
        settings["coin"] = dict(zip(map(str, sizing.coin.conditions), map(list, sizing.coin.chances), strict=True))
    plan = plan_from(settings)
    with staged(path, overwrite) as file:
        file.write_text(as_toml(plan.terms), encoding="utf-8")
    return plan.digest


def fresh_batches(name: str, episodes: int, seed: int, cost: float | Sequence[float]) -> tuple[Rollout, float]:
    """Return a rollout function for `policies.confirm`, and the cost of one unit of its `cost_review` column.

    The function yields batches in which every task runs equally often. All policies get the same random numbers, so
    their episodes are paired.
    """
    import sim

    world = sim.load_world(name)
    size = min(episodes, world.n_tasks * math.ceil(max(_MIN_BATCH, episodes / _MAX_LOOKS) / world.n_tasks))
    prices = np.array([treatment.cost for treatment in world.treatments])
    if not isinstance(cost, (int, float)):
        costs = cost_by_treatment(cost, world.n_arms)
        cost = float(costs.sum() / prices.sum()) if prices.any() else 0.0
        if not np.allclose(costs, cost * prices):
            raise InputError(
                f"The router's costs are not in the ratio of {world.id}'s, {prices.tolist()}. Give --cost."
            )

    def rollout(policy: Policy) -> Iterator[pd.DataFrame]:
        for batch in range(episodes // size):
            yield sim.rollout(world, policy, size, seed=seed, stream=f"confirm/{batch}")

    return rollout, cost
