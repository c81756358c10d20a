"""Run a language model in a world under a live trial, and write a report: python real_model.py URL MODEL [EPISODES]"""

import subprocess
import sys

import stepin
from stepin.llm import ChatModel, play


def reviewer(request):
    """Act as a supervisor who knows which part is the good one."""
    if request.call.arguments.get("part", "good") != "good":
        return stepin.Verdict("replace", arguments={"part": "good"})
    return stepin.Verdict("approve")


model = ChatModel(sys.argv[1], sys.argv[2], temperature=1.5)
episodes = int(sys.argv[3]) if len(sys.argv) > 3 else 100
with stepin.Trial("trial.db", reviewer, shadow=True, config=model.config) as trial:
    play("tabular:horizon=3,effect=0.9", model, trial, episodes)
subprocess.run([sys.executable, "-m", "stepin", "report", "trial.db", "--cluster", "episode"], check=True)
