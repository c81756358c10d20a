"""Native vector environments. Each gives the same results as a `SyncVectorEnv` of the single environments."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.error import InvalidAction, ResetNeeded
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import batch_space

from sim.envs.autoreset import NEXT_STEP
from sim.envs.views import Info, MaskedInfos, RouterView, ToolsView, View
from sim.errors import WorldError
from sim.loading.specs import WorldLike


class _WorldVectorEnv(VectorEnv[Any, Any, Any]):
    """The Gymnasium vector interface to a view with one slot for each sub-environment."""

    metadata = {"render_modes": ["ansi"], "render_fps": 1, "autoreset_mode": NEXT_STEP}  # noqa: RUF012

    def __init__(self, view: View) -> None:
        self._view, self.world, self.render_mode = view, view.world, view.render_mode
        self.num_envs = len(view.records)
        self.single_observation_space, self.single_action_space = view.observation_space, view.action_space
        self.observation_space = batch_space(view.observation_space, self.num_envs)
        self.action_space = batch_space(view.action_space, self.num_envs)

    def reset(self, *, seed: int | Sequence[int | None] | None = None, options: Info | None = None) -> tuple[Any, Info]:
        """Start an episode in every slot, or in some of them.

        Args:
            seed: A seed for each slot. A single integer gives the slots `seed`, `seed + 1` and so on.
            options: "task" chooses the task. "reset_mask" resets only the slots in which it is true.

        Returns:
            The batched observations and infos.
        """
        count, view = self.num_envs, self._view
        seeds = range(seed, seed + count) if isinstance(seed, (int, np.integer)) else seed or [None] * count
        chosen = np.asarray((options or {}).get("reset_mask", np.ones(count)), dtype=bool)
        if len(seeds) != count or chosen.shape != (count,) or not (chosen | view.begun).all():
            raise WorldError(f"Give one seed or {count}. A reset_mask needs {count} entries, and a full reset first.")
        super().reset(seed=None if seeds[0] is None else int(seeds[0]))
        for slot in np.flatnonzero(chosen).tolist():
            view.seed(slot, seeds[slot], self.np_random)
        view.begin(np.flatnonzero(chosen), options)
        observations, infos = view.observe()
        return observations, _merge_infos([(mask & chosen, info) for mask, info in infos])

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Info]:
        """Take one action in each slot.

        A slot whose episode ended on the previous step is reset instead. Its action is ignored, and its reward is 0.

        Args:
            actions: Integers, shape [num_envs].

        Returns:
            The batched observations, rewards, terminations, truncations and infos.
        """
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
        return observations, rewards, view.records["done"].copy(), np.zeros_like(over), _merge_infos(infos + endings)

    def render(self) -> Any:
        """Describe each slot's episode so far.

        Returns:
            A tuple with each slot's transcript, or with None for each unless `render_mode` is "ansi".
        """
        return tuple(map(self._view.transcripts.get, range(self.num_envs)))


def _merge_infos(infos: MaskedInfos) -> Info:
    """Return infos in Gymnasium's layout. `_name` marks the slots that have `name`, and the others hold 0 or None."""
    merged: Info = {}
    for mask, info in infos:
        lacking = np.flatnonzero(~mask)
        if len(lacking) == len(mask):
            continue
        for name, values in info.items():
            if isinstance(values, dict):
                values = _merge_infos([(mask, values)])
            else:
                values[lacking] = None if values.dtype == object else 0
            merged |= {name: values, f"_{name}": mask.copy()}
    return merged


class RouterVectorEnv(_WorldVectorEnv):
    """Many `RouterEnv`s, which one call of the kernel steps together.

    Args:
        num_envs: The number of sub-environments.
        world: A world, in any form that `load_world` takes.
        review_cost: Each treatment subtracts this amount, times the treatment's own `cost`, from the reward.
        render_mode: "ansi" to keep transcripts for `render`.

    Attributes:
        world: The `World`.
        observation_names: The name of each element of an observation.
        metadata: Gymnasium's metadata, which lists the render modes and the autoreset mode (next step).
    """

    def __init__(
        self, num_envs: int, world: WorldLike = "retail", review_cost: float = 0.0, render_mode: str | None = None
    ) -> None:
        super().__init__(view := RouterView(world, num_envs, render_mode, review_cost))
        self.observation_names = view.names


class ToolsVectorEnv(_WorldVectorEnv):
    """Many `ToolsEnv`s, which one call of the kernel steps together.

    Args:
        num_envs: The number of sub-environments.
        world: A world, in any form that `load_world` takes.
        render_mode: "ansi" to keep transcripts for `render`.

    Attributes:
        world: The `World`.
        metadata: Gymnasium's metadata, which lists the render modes and the autoreset mode (next step).
    """

    def __init__(self, num_envs: int, world: WorldLike = "retail", render_mode: str | None = None) -> None:
        super().__init__(ToolsView(world, num_envs, render_mode))
