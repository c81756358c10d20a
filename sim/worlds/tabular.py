"""A production line, small enough to solve exactly, with a dial for each thing that makes estimation hard."""

from itertools import pairwise

from sim.definition.actors import Agent, Reviewer
from sim.definition.ranges import check_value
from sim.definition.world import Effect, Task, Tool, World

MAX_HORIZON, MAX_DELAY = 200, 6
_STATIONS = {"cut": 0.3, "fit": 1.0, "weld": 1.7}  # how easily each takes the wrong part
_MISTAKES, _MISHAPS = 1.8, 0.6  # per episode, so that the horizon does not change how often it succeeds
_MOST_PER_STEP = 0.5
_MOST_EXACT = 2000  # the states grow with the horizon, and double with each step of delay


def tabular(horizon: int = 6, overlap: float = 1.0, effect: float = 0.6, delay: int = 0, noise: float = 0.0) -> World:
    """At each of `horizon` stations the agent takes the good part or the bad. Two defects spoil the product.

    `effect` is how much likelier the bad part is to leave a defect; at 0 a review changes nothing, and below 0 it
    harms. A defect shows `delay` steps after it is made. With chance `noise` the last inspection is a toss of a coin.
    The world's coin reviews calls of low risk with chance `overlap` / 2, and leaves the others alone with that chance.
    """
    dials = {"horizon": (horizon, (1, MAX_HORIZON)), "delay": (delay, (0, MAX_DELAY)), "effect": (effect, (-1.0, 1.0))}
    for name, (value, allowed) in (dials | {"overlap": (overlap, (0.0, 1.0)), "noise": (noise, (0.0, 1.0))}).items():
        check_value(name, value, allowed)

    due = [f"due_{k + 1}" for k in range(delay + 1)]  # due_k: a defect shows at the end of the k-th step from now
    time_passes = [
        Effect(when=(due[0], "damaged"), sets="spoiled"),
        Effect(when=due[0], sets="damaged", clears=due[0]),
        *(Effect(when=later, sets=sooner, clears=later) for sooner, later in pairwise(due)),
    ]
    defects = [
        Effect(sets=due[-1], chance=min(_MISHAPS / horizon, _MOST_PER_STEP)),
        Effect(when="not good(part)", sets=due[-1], chance=max(effect, 0.0)),
        # Just short of certain, so that it stays an accident, which the flawless run is spared.
        Effect(when="good(part)", sets=due[-1], chance=min(max(-effect, 0.0), 1 - 1e-16)),
    ]
    inspection = [
        Effect(when="not spoiled", sets="passed"),
        Effect(when="not spoiled", clears="passed", chance=noise / 2),
        Effect(when="spoiled", sets="passed", chance=noise / 2),
    ]
    stations = [f"{name}(good)" for name in (list(_STATIONS) * horizon)[:horizon]]
    return World(
        id="Tabular-v0",
        facts=("good(part)", "damaged", "spoiled", "passed", *due),
        records=("damaged", "spoiled"),
        success="passed",
        tools=(
            *(
                Tool(
                    name,
                    f"{name.title()} a part.",
                    "write",
                    {"part": "part"},
                    effects=defects + time_passes,
                    confusion=c,
                )
                for name, c in _STATIONS.items()
            ),
            Tool("wait", "Let a step pass.", "message", effects=time_passes),
            Tool("inspect", "Hand in the product.", "message", effects=inspection, ends=True),
        ),
        tasks=[
            Task(
                "Make the product.",
                {"good": "part", "bad": "part"},
                "good(good)",
                stations + ["wait"] * delay + ["inspect"],
            )
        ],
        finish="inspect",
        give_up="inspect",
        max_turns=horizon + delay + 1,
        agent=Agent(wrong_argument=min(_MISTAKES / horizon, _MOST_PER_STEP), skip=0, forbidden=0, loop=0, stop=0),
        treatments=(Reviewer(false_alarm=min(0.6 / horizon, 0.2), botch=0.0, verdicts="replace", timeout=0.0),),
        features=("tool", "risk"),
        observed={"damage": ("damaged", "spoiled")} | {name: name for name in due[:-1]},
        risk_levels=4,
        coin={"risk < 0.5": overlap / 2, "always": 1 - overlap / 2},
        candidates={
            "always": "always",
            "high risk": "risk > 0.5",
            "welds": "tool == 'weld'",
            "after damage": "damage == 1",
            "late": f"step >= {horizon // 2}",
            "risky, while it matters": "risk > 0.25 and damage < 2 and tool != 'cut'",
        },
        exact=horizon * 2**delay <= _MOST_EXACT,
    )
