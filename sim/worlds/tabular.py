"""The tabular world: a production line that is small enough to solve exactly."""

from itertools import pairwise

from sim.definition.actors import Agent, Reviewer
from sim.definition.world import Effect, Task, Tool, World
from sim.errors import PROBABILITY, check_value

MAX_HORIZON, MAX_DELAY = 200, 6
_STATIONS = {"cut": 0.3, "fit": 1.0, "weld": 1.7}  # each station's `confusion`
_MISTAKES, _RANDOM_DEFECTS = 1.8, 0.6  # expected per episode, so that the horizon barely changes the success rate
_MAX_PER_STEP = 0.5
_MAX_EXACT = 2000  # limits horizon * 2**delay, in proportion to which the number of states grows


def tabular(horizon: int = 6, overlap: float = 1.0, effect: float = 0.6, delay: int = 0, noise: float = 0.0) -> World:
    """Return the tabular world. Each parameter controls one thing that makes estimation hard.

    At each station the agent takes either the good part or the bad one. Two defects spoil the product.

    Args:
        horizon: The number of stations, and so of decisions in an episode.
        overlap: The logging policy reviews low-risk calls with probability `overlap` / 2, and the other calls with
            probability 1 - `overlap` / 2.
        effect: The bad part's additional probability of leaving a defect. At 0 a review changes nothing. Below 0 the
            good part has that probability instead, so a review does harm.
        delay: The number of steps until a defect shows.
        noise: The probability that the final inspection passes or fails at random.
    """
    check_value("horizon", horizon, (1, MAX_HORIZON))
    check_value("delay", delay, (0, MAX_DELAY))
    check_value("effect", effect, (-1.0, 1.0))
    check_value("overlap", overlap, PROBABILITY)
    check_value("noise", noise, PROBABILITY)

    due = [f"due_{k + 1}" for k in range(delay + 1)]  # due_k: a defect shows at the end of the k-th step from now
    time_passes = [
        Effect(when=(due[0], "damaged"), sets="spoiled"),
        Effect(when=due[0], sets="damaged", clears=due[0]),
        *(Effect(when=later, sets=sooner, clears=later) for sooner, later in pairwise(due)),
    ]
    defects = [
        Effect(sets=due[-1], chance=min(_RANDOM_DEFECTS / horizon, _MAX_PER_STEP)),
        Effect(when="not good(part)", sets=due[-1], chance=max(effect, 0.0)),
        # The probability is kept below 1, so that this is an accident and never happens in the flawless run.
        Effect(when="good(part)", sets=due[-1], chance=min(max(-effect, 0.0), 1 - 1e-16)),
    ]
    inspection = [
        Effect(when="not spoiled", sets="passed"),
        Effect(when="not spoiled", clears="passed", chance=noise / 2),
        Effect(when="spoiled", sets="passed", chance=noise / 2),
    ]
    stations = [
        Tool(name, f"{name.title()} a part.", "write", {"part": "part"}, effects=defects + time_passes, confusion=rate)
        for name, rate in _STATIONS.items()
    ]
    goals = [f"{name}(good)" for name in (list(_STATIONS) * horizon)[:horizon]] + ["wait"] * delay + ["inspect"]
    return World(
        id="Tabular-v0",
        facts=("good(part)", "damaged", "spoiled", "passed", *due),
        records=("damaged", "spoiled"),
        success="passed",
        tools=(
            *stations,
            Tool("wait", "Let a step pass.", "message", effects=time_passes),
            Tool("inspect", "Hand in the product.", "message", effects=inspection, ends=True),
        ),
        tasks=[Task("Make the product.", {"good": "part", "bad": "part"}, "good(good)", goals)],
        finish="inspect",
        give_up="inspect",
        max_turns=horizon + delay + 1,
        agent=Agent(wrong_argument=min(_MISTAKES / horizon, _MAX_PER_STEP), skip=0, forbidden=0, loop=0, stop=0),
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
        exact=horizon * 2**delay <= _MAX_EXACT,
    )
