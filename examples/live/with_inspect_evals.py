"""A trial and branches on Inspect Evals' tau2_retail: python with_inspect_evals.py URL MODEL [SAMPLES]

It needs `pip install inspect-evals`. The model at URL plays the agent, the customer and the reviewer.
"""

import sys

from inspect_ai import eval
from inspect_ai.model import get_model
from inspect_evals.tau2 import tau2_retail

import policies
import stepin
from stepin.adapters.inspect_ai import attach, branch
from stepin.llm import ChatModel, ModelReviewer

url, name = sys.argv[1:3]
task = tau2_retail(shuffle=False)
task.dataset = task.dataset[: int(sys.argv[3]) if len(sys.argv) > 3 else 20]
model = get_model(f"openai-api/local/{name}", base_url=url, api_key="none")
models = {"model": model, "model_roles": {"user": model}}
reviewer = ModelReviewer(ChatModel(url, name), "Correct any call that goes against what the customer has asked for.")


def features(call):
    return {"write": call.tool.startswith(("cancel", "exchange", "modify", "return"))}


with stepin.Trial("trial.db", reviewer, features=features) as trial:
    eval(attach(trial, task), display="none", **models)

candidates = {"writes": policies.rule("write == 1"), "always": policies.rule("always")}
print(branch(task, candidates, reviewer=reviewer, features=features, out="branches.db", eval_options=models))
