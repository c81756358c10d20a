"""A simulated world's agent, as a plain Python agent that `stepin.branch` knows nothing about."""

import random

import numpy as np

import sim
import stepin
from sim.grounding.grounded import ground
from sim.kernel.layout import APPROVE
from sim.running.batch import Batch

ONLY = np.zeros(1, dtype=np.int64)


def reviewer(request):
    return "block" if request.context["objects"] else "approve"


def player(world, seed=0):
    """Return a `play` for tasks that are numbers. Its one "model reply" at each step is the key of that step's luck."""
    grounded, luck = ground(sim.load_world(world)), random.Random(seed)
    names = [name for name in grounded.features.logged if name not in ("step", "reviews")]
    labels, position = grounded.features.labels, grounded.features.position

    def features(codes):
        values = {name: int(codes[position[name]]) for name in names}
        decoded = {name: labels[name][values[name]] for name in names if name in labels}
        return values | decoded | ({"risk": values["risk"] / sim.kernel.layout.RISK_SCALE} if "risk" in values else {})

    def play(episode):
        batch = Batch(grounded, grounded.start(0, np.array([episode.task])))
        record = batch.records[0]
        record["first_key"] = episode.remember(lambda: luck.getrandbits(63) + 1)  # It fixes the reviewer's blind spots.
        while not record["done"]:
            record["key"] = episode.remember(lambda: luck.getrandbits(63))
            batch.advance(ONLY)
            if record["done"]:
                break
            arm = 0
            if record["eligible"]:
                (reviewed := batch.copy(ONLY)).assign(ONLY, ONLY + 1, turns=1)
                call = stepin.Call("act", {"calls": record["calls"][: record["n_calls"]].tolist()})
                context = {"objects": bool(reviewed.records["verdict"][0] != APPROVE)}
                decision = episode.decide(call, features(record["features"]), context=context)
                arm = int(decision.call is None)
            batch.assign(ONLY, ONLY + arm, turns=1)
            if record["eligible"]:
                decision.record(str(record["state"]))
        episode.finish(float(grounded.outcomes(batch.records)["outcome"][0]))

    return play
