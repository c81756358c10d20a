"""A planted gain on tau2's retail domain, measured by a trial and by branches. It needs tau2.

The agent makes each task's reference calls, but may get the last write wrong. The reviewer knows the reference. The
planted gains come from tau2 alone, which plays and grades every task with the error and without it.
"""

import random
import tempfile
from functools import partial

import numpy as np
import pandas as pd

import ope
import policies
import stepin
from stepin.adapters import tau2
from stepin.adapters.tau2_domains import import_tau2, load_tasks

ERROR_RATE = 0.5
REFUSAL = "That is not the payment method that the customer chose."
RULES = {"always": "always", "writes": "write == 1", "cancellations": "tool == 'cancel_pending_order'"}
REPEATS = {"trial": 4, "branches": 2}


def last_write(task) -> int | None:
    """Return the position of the task's last write among its reference calls."""
    verbs = [action.name.partition("_")[0] for action in task.evaluation_criteria.actions or ()]
    return max((k for k, verb in enumerate(verbs) if verb in ("cancel", "exchange", "modify", "return")), default=None)


def mistaken(arguments: dict) -> dict:
    """Return a write's arguments with one error. The environment accepts a wrong reason or address."""
    if "reason" in arguments:
        return arguments | {"reason": min({"no longer needed", "ordered by mistake"} - {arguments["reason"]})}
    return arguments | ({"zip": "99999"} if "zip" in arguments else {"payment_method_id": "paypal_1"})


class Scripted:
    """A tau2 agent or user whose next message depends only on those that it has seen."""

    def __init__(self, script) -> None:
        self.script = script

    def get_init_state(self, message_history=None):
        return list(message_history or ())

    def generate_next_message(self, message, state):
        seen = [*state, *getattr(message, "tool_messages", [message])]
        reply = self.script(seen)
        return reply, [*seen, reply]

    def is_stop(self, message) -> bool:
        return False

    def stop(self, message, state) -> None:
        pass


def reference_agent(task, errs: bool) -> Scripted:
    from tau2.data_model.message import AssistantMessage, ToolCall

    def script(seen):
        criteria = task.evaluation_criteria
        done = sum(message.role == "tool" and message.content != REFUSAL for message in seen)
        if done == len(criteria.actions or ()):
            return AssistantMessage(role="assistant", content=" ".join(["Done.", *(criteria.communicate_info or ())]))
        action = criteria.actions[done]
        is_wrong = errs and done == last_write(task) and seen[-1].content != REFUSAL
        arguments = mistaken(action.arguments) if is_wrong else action.arguments
        call = ToolCall(id=f"call_{len(seen)}", name=action.name, arguments=arguments)
        return AssistantMessage(role="assistant", tool_calls=[call])

    return Scripted(script)


def agent(environment, task, episode) -> Scripted:
    # A branch's id is its root's and then its own, and the paths of one root must draw alike.
    luck = random.Random(episode.id.partition("/")[0] if episode.replays else episode.id)
    return reference_agent(task, luck.random() < ERROR_RATE)


def user(*_) -> Scripted:
    from tau2.data_model.message import UserMessage

    return Scripted(lambda seen: UserMessage(role="user", content="Hello." if len(seen) == 1 else "###STOP###"))


def review(tasks: dict, request: stepin.Request) -> stepin.Verdict | str:
    """Correct a wrong reason or address, and block a wrong payment, which the agent then corrects."""
    task = tasks[request.task]
    if request.features["step"] != (at := last_write(task)):
        return "approve"
    if request.call.arguments == (right := task.evaluation_criteria.actions[at].arguments):
        return "approve"
    is_payment = "payment_method_id" in right
    return stepin.Verdict("block", REFUSAL) if is_payment else stepin.Verdict("replace", arguments=right)


def plain_reward(task, errs: bool) -> float:
    """Play and grade a task with tau2 alone. There is no judge, so the grader gets no assertions to judge."""
    from tau2.evaluator.evaluator import EvaluationType, evaluate_simulation
    from tau2.orchestrator.orchestrator import Orchestrator

    task = task.model_copy(deep=True)
    task.evaluation_criteria.nl_assertions = None
    environment = import_tau2().get_env_constructor("retail")()
    simulation = Orchestrator("retail", reference_agent(task, errs), user(), environment, task).run()
    return evaluate_simulation(simulation, task, EvaluationType.ALL, False, "retail").reward


def planted_gains(tasks: dict) -> dict[str, float]:
    writes = [
        (task, task.evaluation_criteria.actions[at]) for task in tasks.values() if (at := last_write(task)) is not None
    ]
    losses = np.array([plain_reward(task, False) - plain_reward(task, True) for task, _ in writes])
    gains = ERROR_RATE * losses / len(tasks)
    cancels = np.array([action.name == "cancel_pending_order" for _, action in writes])
    return {"always": gains.sum(), "writes": gains.sum(), "cancellations": gains[cancels].sum()}


def planted() -> pd.DataFrame:
    tasks = load_tasks("retail", "base")
    truth, rows = planted_gains(tasks), []
    rules = {name: policies.rule(text) for name, text in RULES.items()}
    roles = {"agent": agent, "user": user, "reviewer": partial(review, tasks)}
    for method, repeats in REPEATS.items():
        with tempfile.TemporaryDirectory() as out:
            result = tau2.run("retail", out=out, method=method, policy=rules, repeats=repeats, jobs=1, seed=0, **roles)
            log = ope.read_log(f"{out}/{method}.db")
        missing = int(np.isnan(log.outcomes("outcome")).sum())
        for row in result.to_frame().itertuples():
            counts = {"runs of each task": repeats, "missing outcomes": missing}
            gains = {"planted": truth[row.policy], "gain": row.gain, "low": row.low, "high": row.high}
            rows.append({"method": method, "policy": row.policy, **gains, **counts})
    return pd.DataFrame(rows)
