"""Support for `stepin plan` and `stepin confirm`: simulated episodes, and drafting and writing plans."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

import ope
import policies
from ope.arms import Arms
from ope.errors import InputError, gathered_warnings
from ope.files.writing import staged
from ope.models.shadow import wants_shadow
from ope.policy import Policy
from ope.prices import Cost, price_by_arm
from policies.confirming.confirmation import Rollout
from policies.naming import policy_from
from policies.planning.forecasts import PER_CALL, REGIMES, PilotForecasts, why_not_compared
from policies.planning.per_call import Simulator, measure
from policies.planning.plan import Terms, as_toml, plan_from
from policies.planning.recommending import choose_at_size
from policies.routers.router import as_rule
from stepin.records import records
from stepin.specs import named_texts

if TYPE_CHECKING:
    from sim.loading.specs import WorldLike

_STUDY_PILOT = 1000  # episodes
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

    Unless the draft has its own, the plan gets the recommended design, limits on episodes and reviews, a utility in the
    outcome's direction, and a rule to stop if the outcome is worse than the baseline's by `effect`. A logging policy
    that `sizing` was asked to design comes before the draft's, and before the recommendation.
    """
    design = None if sizing.coin or draft.coin or draft.design else sizing.design
    table = sizing.to_frame()
    if not sizing.designs.empty:
        designs = sizing.designs
        own = designs["design"] == (REGIMES if draft.design else PER_CALL)
        # The first of a design's rows is with shadow verdicts, if those are possible.
        is_recommended = designs["recommended"] & (own | (design is not None))
        table = designs[is_recommended if is_recommended.any() else own].head(1).assign(better=table["better"].iloc[0])
    if (table := table.dropna(subset="episodes")).empty:
        raise InputError("No candidate could be sized, so no plan is written. Use a larger pilot.")
    episodes = int(table["episodes_to_select"].max())
    reviews = max(1, math.ceil(_REVIEW_MARGIN * episodes * (table["reviews"] / table["episodes"]).min()))
    sign, side = (-1.0, "above") if table["better"].iloc[0] == "lower" else (1.0, "below")
    threshold = float(f"{sizing.baseline_value - sign * effect:.3g}")
    settings: dict[str, Any] = {
        "limits": {"episodes": episodes, "reviews": reviews},
        "utility": {outcome: sign},
        "stop": {outcome: {side: threshold}},
    }
    settings |= draft.terms.model_dump(exclude_defaults=True)
    if sizing.coin:
        settings["coin"] = sizing.coin.as_table()
    if design is not None:
        settings["regimes"] = _regimes_table(design, draft)
    plan = plan_from(settings)
    with staged(path, overwrite) as file:
        file.write_text(as_toml(plan.terms), encoding="utf-8")
    return plan.digest


def _regimes_table(design: policies.Design, draft: policies.Plan) -> dict[str, dict[str, Any]]:
    """Return a plan's [regimes] table. A policy of the draft keeps its text, which may be a router's path."""
    # Rounding the running total keeps the sum at 1.
    shares = np.diff(np.cumsum([0, *(design.shares[name] for name in design.regimes)]).round(4)).round(4)
    return {
        name: {
            "policy": draft.terms.baseline
            if policy is draft.baseline
            else draft.terms.candidates.get(name, str(policy)),
            "share": share,
        }
        for (name, policy), share in zip(design.regimes.items(), shares.tolist(), strict=True)
    }


def sizing_rows(sizing: policies.Sizing) -> pd.DataFrame:
    """Return what `plan --json` prints: a row for each candidate, which lists its own rows of `Sizing.designs`."""
    table, designs = sizing.to_frame(), sizing.designs
    own_rows = [records(designs[designs["policy"] == name].drop(columns="policy")) for name in table["policy"]]
    return table.assign(designs=own_rows)


def recommended_design(
    world: "WorldLike", candidates: Mapping[str, Policy], episodes: int, seed: int, shadow: str | bool = "auto"
) -> policies.Design | None:
    """Return the regimes to run for a study of this size, or None if per-call randomization would do as well.

    This is `stepin plan`'s advice from one small pilot, whose episodes are independent of any that `seed` gives the
    study. The baseline never reviews. A split test is not considered, since a study also learns a router.
    """
    import sim
    from sim.running.batch import stream_key

    texts, use = {name: str(policy) for name, policy in candidates.items()}, "auto" if wants_shadow(shadow) else "off"
    terms = Terms.model_validate({"candidates": texts, "cluster": "episode", "shadow": use})
    plan = policies.Plan(terms, policies.rule("never"), candidates, None, None)
    if why_not_compared(plan):
        return None
    with gathered_warnings(pass_on=False):
        pilot = sim.simulate(world, _STUDY_PILOT, seed=stream_key(seed, "pilot"))
        predicted = PilotForecasts(pilot, plan)
        forecasts = predicted.of(predicted.has_verdicts, measure(pilot, plan, "episode"))
        if REGIMES not in (each.name for each in forecasts):  # regimes could not use the verdicts
            forecasts += predicted.of(False, measure(pilot, plan.with_terms(shadow="off"), "episode"))
    return choose_at_size([each for each in forecasts if each.name in (PER_CALL, REGIMES)], episodes).design


def fresh_batches(name: str, episodes: int, seed: int, cost: Cost) -> tuple[Rollout, float]:
    """Return a rollout function for `policies.confirm`, and the cost of one unit of its `cost_review` column.

    The function yields batches in which every task runs equally often. All policies get the same random numbers, so
    their episodes are paired.
    """
    import sim

    world = sim.load_world(name)
    size = min(episodes, world.n_tasks * math.ceil(max(_MIN_BATCH, episodes / _MAX_LOOKS) / world.n_tasks))
    prices = np.array([treatment.cost for treatment in world.treatments])
    if not isinstance(cost, (int, float)):
        control, *others = price_by_arm(cost, Arms.numbered(world.n_arms))
        costs = np.array(others)
        cost = float(costs.sum() / prices.sum()) if prices.any() else 0.0
        if control or not np.allclose(costs, cost * prices):
            raise InputError(
                f"The router's costs are not in the ratio of {world.id}'s, {prices.tolist()}. Give --cost."
            )

    def rollout(policy: Policy) -> Iterator[pd.DataFrame]:
        for batch in range(episodes // size):
            yield sim.rollout(world, policy, size, seed=seed, stream=f"confirm/{batch}")

    return rollout, cost
