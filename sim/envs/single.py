"""The two Gymnasium views of a world: the router's and the agent's."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.error import InvalidAction, ResetNeeded

from ope.arrays import Bools
from sim.envs.views import Info, RouterView, ToolsView, View
from sim.grounding.task import GroundTask
from sim.loading.specs import WorldLike

_SLOT = np.zeros(1, dtype=np.int64)


class _WorldEnv(gym.Env[Any, Any]):
    """Reset draws a task, or takes `options={"task": number}`. The last step's reward is the primary outcome.

    Running out of turns is a rule of the task, and is scored; so episodes terminate and never truncate.
    """

    metadata = {"render_modes": ["ansi"], "render_fps": 1}  # noqa: RUF012  (Gymnasium declares it so)

    def __init__(self, view: View, render_mode: str | None) -> None:
        self._view, self.world, self.render_mode = view, view.world, render_mode
        self.observation_space, self.action_space = view.observation_space, view.action_space

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        super().reset(seed=seed)
        self._view.seed(0, seed, self.np_random)
        self._view.begin(_SLOT, options)
        observations, infos = self._view.observe()
        return _first(observations), _merged(infos)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Info]:
        if not self._view.begun[0] or self._view.records["done"][0]:
            raise ResetNeeded("The episode has not begun, or is over. Call reset().")
        if not self.action_space.contains(int(action) if isinstance(action, (bool, np.bool_)) else action):
            raise InvalidAction(f"{action!r} is not in {self.action_space}.")
        rewards, endings = self._view.step(_SLOT, np.array([action], dtype=np.int64))
        observations, infos = self._view.observe()
        done = bool(self._view.records["done"][0])
        return _first(observations), float(rewards[0]), done, False, _merged(infos + endings)

    def render(self) -> Any:
        return str(self._view.transcripts[0]) if self._view.transcripts else None


def _first(values: Any) -> Any:
    if isinstance(values, dict):
        return {name: _first(inner) for name, inner in values.items()}
    return values[0] if values.ndim > 1 else values.tolist()[0]


def _merged(infos: list[tuple[Bools, Info]]) -> Info:
    return {name: value for mask, info in infos if mask[0] for name, value in _first(info).items()}


class RouterEnv(_WorldEnv):
    """Observe a decision point of the simulated agent, and choose its arm: 0 lets it be, and 1 and up treat it.

    One step is one row of a log. Where `eligible` is 0 the action has no effect. `info["features"]` has the
    observation by name, as rules read it. Each review takes `review_cost`, times its own cost, off the reward.
    """

    def __init__(self, world: WorldLike = "retail", review_cost: float = 0.0, render_mode: str | None = None) -> None:
        super().__init__(view := RouterView(world, 1, render_mode, review_cost), render_mode)
        self.observation_names = view.names


class ToolsEnv(_WorldEnv):
    """Be the agent: each action is one tool with one choice of arguments.

    `info["text"]` is the user's request and then each result. `info["action_mask"]` marks the actions that
    exist in this task; the others are tool errors. A model plays through `tool_schemas` and `action_for`.
    """

    def __init__(self, world: WorldLike = "retail", render_mode: str | None = None) -> None:
        super().__init__(view := ToolsView(world, 1, render_mode), render_mode)
        self._malformed = int(view.action_space.n) - 1

    @property
    def _task(self) -> GroundTask:
        if not self._view.begun[0]:
            raise ResetNeeded("Tools and their arguments belong to a task. Call reset() first.")
        return self._view.grounded.tasks[self._view.records["task"][0]]

    def tool_schemas(self) -> list[Info]:
        """This task's tools, each with a name, a description and JSON Schema parameters."""
        schemas: dict[str, Info] = {}
        things = self._task.things.values()
        for tool in (call.tool for call in self._task.calls if call.tool.name not in schemas):
            properties = {
                name: {"type": "string", "enum": sorted(thing.value for thing in things if thing.type == kind)}
                for name, kind in tool.args.items()
            }
            parameters = {
                "type": "object",
                "properties": properties,
                "required": list(tool.args),
                "additionalProperties": False,
            }
            schemas[tool.name] = {"name": tool.name, "description": tool.description, "parameters": parameters}
        return list(schemas.values())

    def action_for(self, name: str, arguments: Mapping[str, Any] | None = None) -> int:
        """The action for a tool call. One that fits no schema gets the action that is always a tool error."""
        things = self._task.things
        for action, call in enumerate(self._task.calls):
            if call.tool.name == name and {p: things[key].value for p, key in call.binding} == (arguments or {}):
                return action
        return self._malformed
