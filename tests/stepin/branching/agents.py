"""A small agent whose every policy has a known value."""

import random
from collections import Counter

import policies
import stepin

LARGE, ALWAYS = policies.rule("amount > 100"), policies.rule("always")
POLICIES = {"large": LARGE, "always": ALWAYS, "first": policies.rule("step == 0")}


class Clerk:
    """Proposes three refunds. Each is too large with probability 0.2, and the run succeeds if none of those is paid.

    The reviewer blocks those, so the true values are 0.8 ** 3 with no review, 0.8 ** 2 for "first", and otherwise 1.
    """

    def __init__(self, seed=0):
        self.luck, self.paid_for = random.Random(seed), Counter()

    def model(self):
        self.paid_for["model"] += 1
        return {"amount": 500 if self.luck.random() < 0.2 else 5}

    def reviewer(self, request):
        self.paid_for["reviewer"] += 1
        kind = "block" if request.call.arguments["amount"] > 100 else "approve"
        return stepin.Verdict(kind, "Too much.", costs={"money": 0.01})

    def play(self, episode):
        paid = []
        for _ in range(3):
            reply = episode.remember(self.model, costs={"money": 0.1})
            if (decision := episode.decide(stepin.Call("refund", reply), reply)).call:
                paid.append(reply["amount"])
                decision.record({"total": sum(paid)})
        episode.finish(outcome=max(paid, default=0) < 100, paid=sum(paid))

    def branch(self, candidates=POLICIES, roots=60, **options):
        options = {"reviewer": self.reviewer, "out": "branches.db", "jobs": 1, "seed": 0} | options
        return stepin.branch(
            options.pop("play", self.play), candidates, tasks=options.pop("tasks", range(roots)), **options
        )


def by_policy(result):
    return result.to_frame().set_index("policy")
