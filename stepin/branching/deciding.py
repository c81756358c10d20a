"""One new decision, for all the policies that share a path. These functions change nothing."""

import json
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from typing import Any

from ope.log.calls import with_call_text
from ope.log.live.paths import Path, Record
from ope.log.live.requests import MAX_HISTORY, load_calls, load_turn
from ope.log.live.snapshot import possible_treatments
from stepin.live.calls import Features, Request, Verdict
from stepin.live.deciding import MAX_CHARACTERS, Draw, Proposal, Situation, decide
from stepin.live.design import Design
from stepin.live.plain import beginning
from stepin.live.reviewing import Review


@dataclass(frozen=True)
class Settings:
    """The checked arguments of `branch`. The design's regimes are the baseline, then the policies, then any placebo."""

    design: Design
    shares_approvals: bool
    placebo: int | None  # its index among the regimes
    check_results: bool


def counts_at(path: Path, signature: str) -> dict[str, int]:
    """Return the features `errors` and `repeats`, which are the same for all the policies on a path."""
    errors = sum(result["error"] for result in path.results.values())
    return {"errors": errors, "repeats": sum(call["signature"] == signature for call in path.calls)}


def request_at(path: Path, proposal: Proposal, task: str) -> Request:
    """Return what a reviewer of the path's next call sees, which is what it would see in a live trial."""
    history = []
    for step in range(max(len(path.calls) - MAX_HISTORY, 0), len(path.calls)):
        result = path.results.get(step, {})
        review = followed_review(path, step)
        history.append(load_turn(path.calls[step]["calls"], review, result.get("result"), result.get("error")))
    features = counts_at(path, proposal.signature) | proposal.features | {"step": len(path.calls)}
    return Request(load_calls(proposal.text), features, json.loads(proposal.context), tuple(history), task)


def followed_review(path: Path, step: int) -> Record | None:
    """Return the review that the path followed at this step, or one that stands for the barrier's refusal, or None."""
    call = path.calls[step]
    if call["block"] is not None:
        return {"kind": "block", "message": call["block"], "status": "reviewed"}
    return call["reviews"].get(path.followed[step])


def verdict_event(design: Design, proposal: Proposal, step: int, arm: int, review: Review) -> Record:
    """Return the event of a review. If redaction changes it, the agent must still get it as the reviewer gave it."""
    stored = json.loads(review.to_json(partial(design.redactor.clean, known=proposal.placeholders)))
    given = json.loads(review.to_json(lambda value: beginning(value, MAX_CHARACTERS)[0]))
    if changed := {name: value for name, value in given.items() if value != stored[name]}:
        stored["unredacted"] = changed
    return {"step": step, "signature": proposal.signature, "arm": arm, "review": stored}


def verdict_of(review: Record) -> Verdict:
    fields = {name: value for name, value in review.items() if name not in ("status", "unredacted")}
    return Verdict(**fields | review.get("unredacted", {}))


def draw_for_each(design: Design, path: Path, proposal: Proposal, uniform: float) -> dict[int, Draw]:
    """Return each policy's draw. They share one `uniform`, so that stochastic policies part as seldom as they can."""
    assert design.regimes is not None
    step, counts, reads = len(path.calls), counts_at(path, proposal.signature), design.regimes.reads
    same_calls = (at for at, call in enumerate(path.calls) if call["signature"] == proposal.signature)
    their_reviews = filter(None, (followed_review(path, at) for at in same_calls))
    earlier_block = next((review["message"] for review in their_reviews if review.get("rest_of_episode")), None)

    def draw(policy: int, reviews: list[int]) -> Draw:
        """`reviews` has the policy's count before each step, and then its count now."""

        def earlier() -> list[Features]:
            return [
                with_call_text(call["features"] | {"step": at, "reviews": reviews[at]}, load_calls(call["calls"]))
                for at, call in enumerate(path.calls)
                if call["eligible"]
            ]

        situation = Situation(step, counts | {"reviews": reviews[-1]}, earlier_block, None, policy, earlier)
        return decide(design, proposal, situation, uniform)

    # The count of reviews is the one feature that differs among policies, so unless it is read, one table serves all.
    if reads is not None and "reviews" not in map(str.casefold, reads):
        first = draw(path.policies[0], [0] * (step + 1))
        return {policy: first.under(policy, uniform) for policy in path.policies}
    return {policy: draw(policy, _review_counts(path, policy)) for policy in path.policies}


def arms_to_ask(settings: Settings, draws: dict[int, Draw]) -> list[int]:
    """Return the arms whose reviewers are asked.

    If approvals are shared, that is all that any policy could have drawn. Were a verdict known only where it was drawn,
    the analysis of any other policy would be biased.
    """
    if not settings.design.panel.reviewers:
        return []
    if settings.shares_approvals:
        return possible_treatments([draw.propensities for draw in draws.values()])
    return sorted({draw.arm for draw in draws.values()} - {0})


def call_event(
    settings: Settings, path: Path, proposal: Proposal, draws: dict[int, Draw], reviews: dict[int, Record]
) -> Record:
    """Return the event that records the decision. Its `sides` has an (arm, policies) pair for each way to go on."""
    sides: dict[int, list[int]] = defaultdict(list)
    for policy, draw in draws.items():
        is_like_control = settings.shares_approvals and reviews.get(draw.arm, {}).get("kind") == "approve"
        sides[0 if is_like_control else draw.arm].append(policy)
    parted = list(sides.items())
    # The placebo leaves the baseline at the first fork, for a path of its own with the same arm.
    if len(parted) > 1 and settings.placebo in draws:
        arm, with_baseline = next(side for side in parted if settings.placebo in side[1])
        with_baseline.remove(settings.placebo)
        parted.append((arm, [settings.placebo]))

    tables: list[Any] = []
    for draw in draws.values():
        if draw.by_regime and draw.by_regime not in tables:
            tables.append(draw.by_regime)
    first, prices = next(iter(draws.values())), settings.design.prices
    return {
        "signature": proposal.signature,
        "calls": proposal.text,
        "features": counts_at(path, proposal.signature) | proposal.features,
        "eligible": any(draw.eligible for draw in draws.values()),
        "reason": first.reason,
        "block": first.block and settings.design.redactor.clean(first.block, proposal.placeholders),
        "tables": tables,  # each has every regime's probabilities
        "draws": {policy: (draw.arm, tables.index(draw.by_regime)) for policy, draw in draws.items() if draw.by_regime},
        "sides": parted,
        "costs": {"price": sum(prices[arm] for arm, _ in parted)} if prices and first.eligible else {},
    }


def _review_counts(path: Path, policy: int) -> list[int]:
    counts = [0]
    for call in path.calls:
        counts.append(counts[-1] + (call["draws"].get(str(policy), (0,))[0] > 0))
    return counts
