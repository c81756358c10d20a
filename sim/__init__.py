"""Simulated worlds, where the truth is known. Importing this registers their Gymnasium environments."""

from sim.envs import RouterEnv, ToolsEnv, register_envs
from sim.rollouts import Truth, rollout, simulate, truth
from sim.world import Agent, Goal, Milestone, Minefield, Reviewer, Task, Thing, Tool, World, WorldError
from sim.worlds import load_world

__all__ = [
    "Agent",
    "Goal",
    "Milestone",
    "Minefield",
    "Reviewer",
    "RouterEnv",
    "Task",
    "Thing",
    "Tool",
    "ToolsEnv",
    "Truth",
    "World",
    "WorldError",
    "load_world",
    "rollout",
    "simulate",
    "truth",
]

register_envs()
