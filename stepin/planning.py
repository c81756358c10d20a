"""What the planning commands need of worlds and files."""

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

_LEAST_BATCH, _MOST_LOOKS = 100, 50
_SLACK_IN_REVIEWS = 1.1


def source_of(name: str) -> tuple[Simulator, Mapping[str, str]]:
    """A world's trials, and its own candidates."""
    import sim

    world = sim.load_world(name)

    def simulate(episodes: int, seed: int, coin: Policy | None) -> ope.Log:
        """Episodes take the tasks in turn, so a last, partial round is drawn at random to favour none."""
        log = sim.simulate(world, world.n_tasks * math.ceil(episodes / world.n_tasks), seed=seed, policy=coin)
        kept, surplus = np.ones(log.n_episodes, dtype=bool), log.n_episodes - episodes
        kept[-1 - np.random.default_rng(seed).permutation(world.n_tasks)[:surplus]] = False
        return log.select(kept)

    return simulate, world.candidates


def drafted(file: Path | None, specs: list[str] | None, usual: Mapping[str, str], **flags: Any) -> policies.Plan:
    """The file's plan or a plain one, with the flags laid over it."""
    settings: dict[str, Any] = {"candidates": dict(usual) or {"always": "always"}}
    if file:
        terms = policies.read_plan(file).terms
        settings = terms.model_dump(exclude_defaults=True) | {"baseline": _portable(terms.baseline, file.parent)}
        settings["candidates"] = {name: _portable(text, file.parent) for name, text in terms.candidates.items()}
    if specs:
        settings["candidates"] = {name: _portable(text, Path()) for name, text in named_texts(specs).items()}
    return plan_from(settings | {name: value for name, value in flags.items() if value is not None})


def _portable(text: str, folder: Path) -> str:
    """Text that means the same policy in any folder: its rule, or else its full path."""
    policy = policy_from(text, folder)
    is_model = isinstance(policy, policies.Router) and as_rule(policy) is None
    return str((folder / text.strip()).resolve()) if is_model else str(policy)


def write_plan(draft: policies.Plan, sizing: policies.Sizing, effect: float, path: Path, overwrite: bool) -> str:
    """With an exposure budget, a stop condition and any designed coin, where the draft has none. Returns its hash."""
    table = sizing.to_frame().dropna(subset="episodes")
    if table.empty:
        raise InputError("No candidate could be sized, so no plan is written. Use a larger pilot.")
    episodes = int(table["episodes_to_select"].max())
    reviews = math.ceil(_SLACK_IN_REVIEWS * episodes * (table["reviews"] / table["episodes"]).min())
    settings: dict[str, Any] = {"limits": {"episodes": episodes, "reviews": reviews}}
    settings["stop"] = {"outcome": {"below": float(f"{sizing.baseline_value - effect:.3g}")}}
    settings |= draft.terms.model_dump(exclude_defaults=True)
    if sizing.coin:
        settings["coin"] = dict(zip(map(str, sizing.coin.conditions), map(list, sizing.coin.chances), strict=True))
    plan = plan_from(settings)
    with staged(path, overwrite) as file:
        file.write_text(as_toml(plan.terms), encoding="utf-8")
    return plan.digest


def fresh_batches(name: str, episodes: int, seed: int, cost: float | Sequence[float]) -> tuple[Rollout, float]:
    """Twins in batches that run every task alike, and the cost of one unit of their `cost_review`."""
    import sim

    world = sim.load_world(name)
    size = min(episodes, world.n_tasks * math.ceil(max(_LEAST_BATCH, episodes / _MOST_LOOKS) / world.n_tasks))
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
