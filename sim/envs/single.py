"""The two Gymnasium environments of a world: one for the router, and one for the agent."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.error import InvalidAction, ResetNeeded

from sim.envs.views import Info, MaskedInfos, RouterView, ToolsView, View
from sim.grounding.task import GroundTask
from sim.loading.specs import WorldLike

_SLOT = np.zeros(1, dtype=np.int64)


class _WorldEnv(gym.Env[Any, Any]):
    """The Gymnasium interface to a view with one slot."""

    metadata = {"render_modes": ["ansi"], "render_fps": 1}  # noqa: RUF012  (Gymnasium declares it so)

    def __init__(self, view: View) -> None:
        self._view, self.world, self.render_mode = view, view.world, view.render_mode
        self.observation_space, self.action_space = view.observation_space, view.action_space

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        """Start an episode.

        Args:
            seed: Seeds this episode and the later ones.
            options: `{"task": number}` chooses the task, which is otherwise drawn at random.

        Returns:
            The first observation and its info.
        """
        super().reset(seed=seed)
        self._view.seed(0, seed, self.np_random)
        self._view.begin(_SLOT, options)
        observations, infos = self._view.observe()
        return _unbatch(observations), _unbatch_infos(infos)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Info]:
        """Take one action.

        Running out of turns is a rule of the task, and such an episode is scored like any other. Episodes therefore
        terminate, and are never truncated.

        Args:
            action: An element of `action_space`.

        Returns:
            The observation, reward, terminated, truncated and info. The last step's reward includes the primary
            outcome, and its info has every outcome, `minefield_hits` and `turns`.
        """
        if not self._view.begun[0] or self._view.records["done"][0]:
            raise ResetNeeded("The episode has not begun, or is over. Call reset().")
        if not self.action_space.contains(int(action) if isinstance(action, (bool, np.bool_)) else action):
            raise InvalidAction(f"{action!r} is not in {self.action_space}.")
        rewards, endings = self._view.step(_SLOT, np.array([action], dtype=np.int64))
        observations, infos = self._view.observe()
        done = bool(self._view.records["done"][0])
        return _unbatch(observations), float(rewards[0]), done, False, _unbatch_infos(infos + endings)

    def render(self) -> Any:
        """Describe the episode so far.

        Returns:
            Its transcript, or None unless `render_mode` is "ansi".
        """
        return self._view.transcripts.get(0)


def _unbatch(values: Any) -> Any:
    """Return the first slot's entry of an array, or of each array in nested dicts."""
    if isinstance(values, dict):
        return {name: _unbatch(inner) for name, inner in values.items()}
    return values[0] if values.ndim > 1 else values.tolist()[0]


def _unbatch_infos(infos: MaskedInfos) -> Info:
    """Return the infos that apply to the first slot, as one dict."""
    return {name: value for mask, info in infos if mask[0] for name, value in _unbatch(info).items()}


class RouterEnv(_WorldEnv):
    """An environment in which you are the router: you see each decision point, and choose its arm.

    Action 0 is control, and actions from 1 are the treatments. One step corresponds to one row of a log. Where
    `info["eligible"]` is false, the action has no effect. `info["features"]` has the observation by name, as rules read
    it, and `info["call"]` is the text of the proposed call.

    Args:
        world: A world, in any form that `load_world` takes.
        review_cost: Each treatment subtracts this amount, times the treatment's own `cost`, from the reward.
        render_mode: "ansi" to keep a transcript for `render`.

    Attributes:
        world: The `World`.
        observation_names: The name of each element of an observation.
        metadata: Gymnasium's metadata, which lists the render modes.

    Examples:
        >>> import sim
        >>> env = sim.RouterEnv("tabular", review_cost=0.02)
        >>> observation, info = env.reset(seed=0)
        >>> info["features"]["tool"]
        'cut'
        >>> env.step(1)[1]
        -0.02
    """

    def __init__(self, world: WorldLike = "retail", review_cost: float = 0.0, render_mode: str | None = None) -> None:
        super().__init__(view := RouterView(world, 1, render_mode, review_cost))
        self.observation_names = view.names


class ToolsEnv(_WorldEnv):
    """An environment in which you are the agent: each action is one tool with one choice of arguments.

    An observation has the `task` number, its changeable `facts` as bits, and whether the last call was an `error`.
    `info["text"]` is the user's request at first, and then the result of each call. `info["action_mask"]` marks the
    actions that exist in this task, and any other action is a tool error. A language model can play through
    `tool_schemas` and `action_for`.

    Args:
        world: A world, in any form that `load_world` takes.
        render_mode: "ansi" to keep a transcript for `render`.

    Attributes:
        world: The `World`.
        metadata: Gymnasium's metadata, which lists the render modes.

    Examples:
        >>> import sim
        >>> env = sim.ToolsEnv("tabular")
        >>> env.reset(seed=0)[1]["text"]
        'Make the product.'
        >>> env.step(env.action_for("cut", {"part": "good"}))[4]["text"]
        'Done.'
    """

    def __init__(self, world: WorldLike = "retail", render_mode: str | None = None) -> None:
        super().__init__(ToolsView(world, 1, render_mode))

    @property
    def _task(self) -> GroundTask:
        if not self._view.begun[0]:
            raise ResetNeeded("Tools and their arguments belong to a task. Call reset() first.")
        return self._view.grounded.tasks[self._view.records["task"][0]]

    def tool_schemas(self) -> list[Info]:
        """Describe the current task's tools for a language model.

        Returns:
            For each tool, its `name`, its `description`, and its `parameters` as a JSON Schema.
        """
        schemas, things = [], self._task.things.values()
        for tool in {call.tool.name: call.tool for call in self._task.calls}.values():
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
            schemas.append({"name": tool.name, "description": tool.description, "parameters": parameters})
        return schemas

    def action_for(self, name: str, arguments: Mapping[str, Any] | None = None) -> int:
        """Convert a tool call to an action of the current task.

        Args:
            name: The tool's name.
            arguments: The value of each of its parameters.

        Returns:
            The action. A call that fits none of the schemas gets the last action, which is always a tool error.
        """
        things = self._task.things
        for action, call in enumerate(self._task.calls):
            if call.tool.name == name and {p: things[key].value for p, key in call.binding} == (arguments or {}):
                return action
        return int(self._view.action_space.n) - 1
