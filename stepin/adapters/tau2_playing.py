"""One episode on tau2's orchestrator."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tau2.orchestrator.orchestrator import Orchestrator
from tau2.registry import registry

from stepin.adapters.tau2_domains import find_task
from stepin.adapters.tau2_grading import grade
from stepin.adapters.tau2_models import ModelRole
from stepin.adapters.tau2_reviewing import ReviewedEnvironment
from stepin.adapters.tau2_roles import RememberedRole, UnusableReply
from stepin.live.episode import Episode
from stepin.llm.chat import ChatModel


@dataclass(frozen=True)
class Player:
    """The checked arguments of `player`. Each call makes all that it changes, so threads can share one."""

    domain: str
    tasks: dict[str, Any]
    agent: ChatModel | Callable[..., Any]
    user: ChatModel | Callable[..., Any]
    judge: ChatModel | None
    max_steps: int
    max_errors: int

    def __call__(self, episode: Episode) -> None:
        task = find_task(self.tasks, episode.task, self.domain).model_copy(deep=True)
        environment = registry.get_env_constructor(self.domain)()
        spent: Counter[str] = Counter()

        def cast(given: ChatModel | Callable[..., Any], role: str) -> RememberedRole:
            if isinstance(given, ChatModel):
                return RememberedRole(ModelRole(given, role, environment, task), role, episode, spent)
            return RememberedRole(given(environment, task, episode), role, episode, spent)

        agent, user = cast(self.agent, "assistant"), cast(self.user, "user")
        reviewed = ReviewedEnvironment(environment, episode, agent)
        orchestrator = Orchestrator(self.domain, agent, user, reviewed, task, self.max_steps, self.max_errors)
        try:
            simulation = orchestrator.run()
        except UnusableReply:  # tau2 gives 0 to every conversation that ends early.
            reward, completed = 0.0, False
        else:
            # The simulation's own messages are sorted by the clock, and a replay must not depend on that.
            simulation.messages = reviewed.as_it_ran(orchestrator.trajectory)
            reward = grade(simulation, task, self.domain, self.judge, episode, spent)
            completed = simulation.termination_reason.value in ("agent_stop", "user_stop")
        # A live trial has no column for the costs of remembered values, so there they are outcomes.
        costs = {} if episode.replays else {f"agent_{name}": amount for name, amount in spent.items()}
        episode.finish(reward, completed=completed, **costs)
