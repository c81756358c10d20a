"""The two Gymnasium views of a world: the router's and the agent's."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.error import InvalidAction, ResetNeeded

from ope.arrays import Ints
from sim.batch import Batch
from sim.kernel import stepping
from sim.kernel.layout import BITS, NO_CALL, Records
from sim.tables import ground
from sim.transcript import Transcript
from sim.world import World, WorldError
from sim.worlds import WORLDS, load_world

Info = dict[str, Any]


class _WorldEnv(gym.Env[Any, Any]):
    """Reset draws a task, or takes `options={"task": number}`. The last step's reward is success, 0 or 1."""

    metadata = {"render_modes": ["ansi"], "render_fps": 1}  # noqa: RUF012  (Gymnasium declares it so)
    _episodes: Records | None = None

    def __init__(self, world: str | World, render_mode: str | None) -> None:
        if render_mode not in (None, "ansi"):
            raise WorldError(f"render_mode is {render_mode!r}, but episodes render only as text. Use 'ansi'.")
        self.world, self.render_mode = load_world(world), render_mode
        self._grounded = ground(self.world)

    def _begin(self, seed: int | None, options: Info | None) -> tuple[int, Ints]:
        super().reset(seed=seed)
        key, task = int(self.np_random.integers(2**63)), int(self.np_random.integers(self.world.n_tasks))
        task = (options or {}).get("task", task)
        if task not in range(self.world.n_tasks):
            raise WorldError(f"task is {task!r}, but must be a number from 0 to {self.world.n_tasks - 1}.")
        self._transcript = Transcript(self.world, int(task))
        return key, np.array([task], dtype=np.int64)

    def _running(self, action: Any) -> Records:
        if self._episodes is None or self._episodes["done"][0]:
            raise ResetNeeded("The episode has not begun, or is over. Call reset().")
        if not self.action_space.contains(int(action) if isinstance(action, (bool, np.bool_)) else action):
            raise InvalidAction(f"{action!r} is not in {self.action_space}.")
        return self._episodes

    def _ending(self, episodes: Records) -> tuple[float, bool, Info]:
        """Running out of turns is a rule of the task, and is scored; so episodes terminate and never truncate."""
        if not episodes["done"][0]:
            return 0.0, False, {}
        self._transcript.add_ending(episodes)
        success = float(self._grounded.success(episodes)[0])
        score = float(self._grounded.milestone_score(episodes)[0])
        return (
            success,
            True,
            {"success": success, "milestones": score, "minefield_hits": int(episodes["minefield_hits"][0])},
        )

    def render(self) -> Any:
        return str(self._transcript) if self.render_mode == "ansi" and self._episodes is not None else None


class RouterEnv(_WorldEnv):
    """Observe the simulated agent's proposed call, and choose 0 (let it run) or 1 (review it).

    One step is one row of a log. Where `eligible` is 0 the action has no effect. `info["features"]` has the
    observation by name, as rules read it. Each review takes `review_cost` off the reward.
    """

    _NUMBERS = ("write", "risk", "errors", "repeats", "objections", "step")

    def __init__(self, world: str | World = "retail", review_cost: float = 0.0, render_mode: str | None = None) -> None:
        super().__init__(world, render_mode)
        self.review_cost = review_cost
        self.observation_names = (
            *(f"tool={tool.name}" for tool in self.world.tools),
            "eligible",
            *self._NUMBERS,
        )
        counts = ("errors", "repeats", "objections", "step")
        high = [self.world.max_turns if name in counts else 1 for name in self.observation_names]
        self.observation_space = spaces.Box(0, np.array(high, dtype=np.float32))
        self.action_space = spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        key, task = self._begin(seed, options)
        self._batch = Batch(self.world, key, np.zeros(1, dtype=np.int64), task, self._record)
        self._episodes = self._batch.episodes
        return self._observe()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Info]:
        episodes = self._running(action)
        reviews = int(self._batch.decide(np.array([float(action)]))[0])
        self._batch.advance()
        success, done, ending = self._ending(episodes)
        observation, info = self._observe()
        return observation, success - self.review_cost * reviews, done, False, info | ending

    def _record(self, episodes: Records, arms: Ints) -> None:
        for episode, arm in zip(episodes, arms, strict=True):
            self._transcript.add_turn(episode, episode["call"], bool(arm))

    def _observe(self) -> tuple[Any, Info]:
        batch = self._batch
        if not len(batch.active):
            return np.zeros(len(self.observation_names), dtype=np.float32), {}
        features = {name: batch.feature(name).tolist()[0] for name in ("tool", *self._NUMBERS)}
        eligible = bool(batch.of_call("eligible")[0])
        values = {f"tool={features['tool']}": 1, "eligible": eligible, **features}
        observation = np.array([values.get(name, 0) for name in self.observation_names], dtype=np.float32)
        call = self._transcript.call_text(int(batch.of_episode("call")[0]))
        return observation, {"features": features, "eligible": eligible, "call": call}


class ToolsEnv(_WorldEnv):
    """Be the agent: each action is one tool with one choice of arguments.

    `info["text"]` is the user's request and then each result. `info["action_mask"]` marks the actions that
    exist in this task; the others are tool errors. A model plays through `tool_schemas` and `action_for`.
    """

    def __init__(self, world: str | World = "retail", render_mode: str | None = None) -> None:
        super().__init__(world, render_mode)
        # One more than any task has, so that there is always an action for a malformed call.
        self._actions = max(len(task.calls) for task in self._grounded.tasks) + 1
        self.action_space = spaces.Discrete(self._actions)
        self.observation_space = spaces.Dict(
            task=spaces.Discrete(self.world.n_tasks), facts=spaces.MultiBinary(BITS), error=spaces.Discrete(2)
        )

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        key, task = self._begin(seed, options)
        self._episodes = self._grounded.start(key, np.zeros(1, dtype=np.int64), task)
        self._task = self._grounded.tasks[task[0]]
        return self._observe(self._episodes, self._task.task.instruction)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Info]:
        episodes, tables = self._running(action), self._grounded.tables
        first = int(tables.tasks["calls"][episodes["task"][0]])
        call = first + int(action) if action < len(self._task.calls) else NO_CALL
        stepping.act(tables, episodes, np.zeros(1, dtype=np.int64), np.array([call], dtype=np.int64))
        self._transcript.add_turn(episodes[0], call)
        success, done, ending = self._ending(episodes)
        observation, info = self._observe(episodes, self._transcript.result_text(episodes[0]))
        return observation, success, done, False, info | ending

    def tool_schemas(self) -> list[Info]:
        """This task's tools, each with a name, a description and JSON Schema parameters."""
        schemas: dict[str, Info] = {}
        things = self._task.task.things.values()
        for tool in (call.tool for call in self._task.calls if call.tool.name not in schemas):
            properties = {
                name: {
                    "type": "string",
                    "enum": sorted(thing.value for thing in things if thing.type == kind),
                }
                for name, kind in tool.args.items()
            }
            parameters = {
                "type": "object",
                "properties": properties,
                "required": list(tool.args),
                "additionalProperties": False,
            }
            schemas[tool.name] = {
                "name": tool.name,
                "description": tool.description,
                "parameters": parameters,
            }
        return list(schemas.values())

    def action_for(self, name: str, arguments: Mapping[str, Any] | None = None) -> int:
        """The action for a tool call. One that fits no schema gets the action that is always a tool error."""
        things = self._task.task.things
        for action, call in enumerate(self._task.calls):
            if call.tool.name == name and {p: things[key].value for p, key in call.binding} == (arguments or {}):
                return action
        return self._actions - 1

    def _observe(self, episodes: Records, text: str) -> tuple[Any, Info]:
        facts = (episodes["state"][0] >> np.arange(BITS, dtype=np.uint64)) & np.uint64(1)
        observation = {
            "task": int(episodes["task"][0]),
            "facts": facts.astype(np.int8),
            "error": int(episodes["failed"][0]),
        }
        return observation, {
            "text": text,
            "action_mask": (np.arange(self._actions) < len(self._task.calls)).astype(np.int8),
        }


def register_envs() -> None:
    for name, world in WORLDS.items():
        title, version = world.id.split("-")
        gym.register(f"stepin/{title}-{version}", "sim.envs:RouterEnv", kwargs={"world": name})
        gym.register(f"stepin/{title}Tools-{version}", "sim.envs:ToolsEnv", kwargs={"world": name})
