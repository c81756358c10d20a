"""tau2's grader, with the user's own model as the judge of assertions in natural language.

Left alone, the grader would send the conversation to a model of its own choice, with a key from the environment.
"""

import json
from collections import Counter
from types import FunctionType, SimpleNamespace
from typing import Any

from tau2.data_model.tasks import RewardType
from tau2.evaluator.evaluator import EvaluationType, evaluate_simulation
from tau2.evaluator.evaluator_nl_assertions import NLAssertionsEvaluator

from ope.errors import InputError, shown
from stepin.live.episode import Episode
from stepin.llm.answers import parse_json
from stepin.llm.chat import ChatModel


def needs_judge(task: Any) -> bool:
    criteria = task.evaluation_criteria
    return bool(criteria and criteria.nl_assertions and RewardType.NL_ASSERTION in criteria.reward_basis)


def grade(
    simulation: Any, task: Any, domain: str, judge: ChatModel | None, episode: Episode, spent: Counter[str]
) -> float:
    """Return tau2's reward, which is a product of checks. The judge is asked only if all the others pass."""
    unjudged = task.model_copy(deep=True)
    if criteria := unjudged.evaluation_criteria:
        criteria.reward_basis = [each for each in criteria.reward_basis if each != RewardType.NL_ASSERTION]
    reward = float(evaluate_simulation(simulation, unjudged, EvaluationType.ALL, False, domain).reward)
    if not (reward and judge and needs_judge(task)):
        return reward
    assertions = task.evaluation_criteria.nl_assertions
    judged = episode.remember(lambda: _judge(judge, simulation.messages, assertions), costs=lambda made: made["costs"])
    spent.update(judged["costs"])
    return reward * all(judged["met"])


def _judge(judge: ChatModel, conversation: list[Any], assertions: list[str]) -> dict[str, Any]:
    def generate(messages: list[Any], **_: Any) -> SimpleNamespace:
        reply = judge._reply([{"role": message.role, "content": message.content} for message in messages])
        replies.append(reply)
        answer = parse_json(reply.text[reply.text.find("{") : reply.text.rfind("}") + 1])
        return SimpleNamespace(content=json.dumps(answer))

    # tau2's function holds the prompt, and takes no model. A copy of it that sees another `generate` leaves other
    # threads alone, as patching its module would not.
    replies: list[Any] = []
    own = NLAssertionsEvaluator.evaluate_nl_assertions.__func__
    evaluate = FunctionType(own.__code__, own.__globals__ | {"generate": generate})
    try:
        checks = evaluate(NLAssertionsEvaluator, conversation, assertions)
    except (AttributeError, KeyError, TypeError, ValueError):
        if not replies:
            raise
        checks = []
    if len(checks) < len(assertions):  # tau2 would pass an assertion that the judge left out.
        raise InputError(f"The judge did not grade every assertion. It said: {shown(replies[0].text, 200)}")
    return {"met": [check.met for check in checks], "costs": replies[0].costs}
