"""Both views as native vector environments. Each gives what a SyncVectorEnv of the single ones would."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.error import InvalidAction, ResetNeeded
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from ope.arrays import Bools
from sim.definition.ranges import check_value
from sim.envs.views import Info, RouterView, ToolsView, View
from sim.errors import WorldError
from sim.loading.specs import WorldLike

MAX_ENVS = 2**20


class _WorldVectorEnv(VectorEnv[Any, Any, Any]):
    """The step after an episode's last is its slot's reset: the action is ignored, and the reward is 0."""

    metadata = {"render_modes": ["ansi"], "render_fps": 1, "autoreset_mode": AutoresetMode.NEXT_STEP}  # noqa: RUF012

    def __init__(self, view: View, render_mode: str | None) -> None:
        self._view, self.world, self.render_mode, self.num_envs = view, view.world, render_mode, len(view.records)
        self.single_observation_space, self.single_action_space = view.observation_space, view.action_space
        self.observation_space = batch_space(view.observation_space, self.num_envs)
        self.action_space = batch_space(view.action_space, self.num_envs)

    def reset(self, *, seed: int | Sequence[int | None] | None = None, options: Info | None = None) -> tuple[Any, Info]:
        """One seed gives the slots seed, seed + 1 and so on. `options["reset_mask"]` resets only some."""
        count, view = self.num_envs, self._view
        seeds = range(seed, seed + count) if isinstance(seed, (int, np.integer)) else seed or [None] * count
        chosen = np.asarray((options or {}).get("reset_mask", np.ones(count)), dtype=bool)
        if len(seeds) != count or chosen.shape != (count,) or not (chosen | view.begun).all():
            raise WorldError(f"Give {count} seeds or one, and a reset_mask of {count} entries only after a full reset.")
        super().reset(seed=None if seeds[0] is None else int(seeds[0]))
        for slot in np.flatnonzero(chosen).tolist():
            view.seed(slot, seeds[slot], self.np_random)
        view.begin(np.flatnonzero(chosen), options)
        observations, infos = view.observe()
        return observations, _merged([(mask & chosen, info) for mask, info in infos])

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Info]:
        view, actions = self._view, np.asarray(actions)
        if not view.begun.all():
            raise ResetNeeded("The episodes have not begun. Call reset().")
        fits = actions.shape == (self.num_envs,) and actions.dtype.kind in "iub"
        if not fits or actions.min() < 0 or actions.max() >= view.action_space.n:
            raise InvalidAction(f"Give {self.num_envs} actions, each in {self.single_action_space}.")
        over = view.records["done"].copy()
        view.begin(np.flatnonzero(over))
        rewards, endings = view.step(np.flatnonzero(~over), actions[~over].astype(np.int64))
        observations, infos = view.observe()
        return observations, rewards, view.records["done"].copy(), np.zeros_like(over), _merged(infos + endings)

    def render(self) -> Any:
        transcripts = self._view.transcripts
        return tuple(str(transcripts[slot]) if transcripts else None for slot in range(self.num_envs))


def _merged(infos: list[tuple[Bools, Info]]) -> Info:
    """Gymnasium's layout: `_name` says which slots have `name`, and the others hold 0 or None."""
    merged: Info = {}
    for mask, info in infos:
        lacking = np.flatnonzero(~mask)
        for name, values in info.items() if len(lacking) < len(mask) else ():
            if isinstance(values, dict):
                values = _merged([(mask, values)])
            else:
                values[lacking] = None if values.dtype == object else 0
            merged |= {name: values, f"_{name}": mask.copy()}
    return merged


def _checked(num_envs: int) -> int:
    check_value("num_envs", num_envs, (1, MAX_ENVS))
    return num_envs


class RouterVectorEnv(_WorldVectorEnv):
    """Many `RouterEnv`s, stepped by one call of the kernel."""

    def __init__(
        self, num_envs: int, world: WorldLike = "retail", review_cost: float = 0.0, render_mode: str | None = None
    ) -> None:
        super().__init__(view := RouterView(world, _checked(num_envs), render_mode, review_cost), render_mode)
        self.observation_names = view.names


class ToolsVectorEnv(_WorldVectorEnv):
    """Many `ToolsEnv`s, stepped by one call of the kernel."""

    def __init__(self, num_envs: int, world: WorldLike = "retail", render_mode: str | None = None) -> None:
        super().__init__(ToolsView(world, _checked(num_envs), render_mode), render_mode)
