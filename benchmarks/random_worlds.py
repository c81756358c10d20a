"""A generator of random worlds, with their true gains. Each family draws everything at random, and strains one thing.

An agent makes calls, some of which are faulty. A fault that stands makes later ones likelier, and so may interruptions.
The reviewer objects to most faults and to a few sound calls. The outcome depends on the faults that stood, on those
that were caught, and on the interruptions, in one of five ways.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

import ope
import policies
from ope.arrays import jitted
from policies.planning.design import draw_blocks

LINKS = ("additive", "any fault is fatal", "two faults are fatal", "one catch is enough", "interruptions tire")
ADDITIVE, FATAL, THRESHOLD, ONE_CATCH, TIRING = range(5)
# Each rule, as the least write, risk, errors and step at which it reviews, and its probability of doing so.
RULES = {
    "always": (0, 0, 0, 0, 1),
    "write == 1": (1, 0, 0, 0, 1),
    "risk >= 0.6": (0, 0.6, 0, 0, 1),
    "errors >= 1": (0, 0, 1, 0, 1),
    "write == 1 and step >= 2": (1, 0, 0, 2, 1),
}
FAMILIES = ("one step", "short", "long", "skewed lengths", "interacting", "poor overlap", "heavy tails", "regimes")
_TRUTH_CALLS = 1_500_000


class Mechanics(NamedTuple):
    """What the kernel needs of a world."""

    length: float  # the median number of calls
    length_spread: float  # the standard deviation of its logarithm
    long_share: float  # the share of tasks that are far longer
    long_length: float
    long_harm: float  # in those, the probability that an interruption derails the episode
    fault_rate: float
    task_spread: float  # the standard deviation of the logarithm of a task's fault rate
    propagation: float  # the factor on the fault rate after a fault that stood
    wear: float  # the rise in the fault rate for each interruption
    catch: float
    false_alarm: float
    harm: float  # the probability that an interruption derails an ordinary episode
    link: int


@dataclass(frozen=True)
class RandomWorld:
    """A world, and the trial that is run in it."""

    mechanics: Mechanics
    episodes: int
    runs_per_task: int
    verdicts: bool
    propensity: float
    noise: str  # "binary", "rare", "normal" or "lognormal"
    tail: float  # for "rare", the share of failures that are kept; for "lognormal", the sigma of a loss
    explore: float | None  # None unless episodes follow regimes

    @classmethod
    def draw(cls, family: str, seed: int) -> "RandomWorld":
        rng = np.random.default_rng([FAMILIES.index(family), seed])

        def between(low: float, high: float) -> float:
            return float(np.exp(rng.uniform(np.log(low), np.log(high))))

        lengths = {"one step": (1, 1), "long": (12, 45), "interacting": (4, 16), "poor overlap": (1, 4)}
        length = between(*(lengths | {"skewed lengths": (1, 4), "regimes": (5, 40)}).get(family, (2, 7)))
        faults = between(1.5, 4) if family == "interacting" else between(0.4, 1.5) * max(length / 6, 1) ** 0.4
        is_skewed = family == "skewed lengths"
        mechanics = Mechanics(
            length=length,
            length_spread=0.0 if family == "one step" else rng.uniform(0, 0.7),
            long_share=between(0.01, 0.15) * is_skewed,
            long_length=between(10, 80),
            long_harm=rng.uniform(0, 0.6),
            fault_rate=min(faults / length, 0.45),
            task_spread=rng.uniform(0, 0.7),
            propagation=between(1, 4),
            wear=rng.choice([0, rng.uniform(0, 0.3)]),
            catch=rng.uniform(0.5, 0.95),
            false_alarm=between(0.02, 0.12),
            harm=between(0.05, 0.4) if family == "interacting" else between(0.01, 0.1),
            link=int(rng.integers(family == "interacting", len(LINKS))),
        )
        rare_arm = between(0.02, 0.2)
        propensity = rng.choice([rare_arm, 1 - rare_arm], p=[0.8, 0.2]) if family == "poor overlap" else 0.5
        noise = rng.choice(["lognormal", "rare"] if family == "heavy tails" else ["binary", "normal"], p=[0.75, 0.25])
        runs = int(rng.choice([1, 10]))
        return cls(
            mechanics,
            episodes=10 * round(between(40, 150 if length > 12 else 300)),
            runs_per_task=runs,
            verdicts=bool(rng.random() < 0.6) and family != "one step",
            propensity=float(propensity),
            noise=str(noise),
            tail=between(0.02, 0.2) if noise == "rare" else rng.uniform(0.8, 2.2),
            explore=float(rng.choice([0, 0.3])) if family == "regimes" else None,
        )

    @property
    def candidates(self) -> dict[str, ope.Policy]:
        """The policies to evaluate. With one step, those that wait for an error or a later step never review."""
        texts = list(RULES)[: 3 if self.mechanics.length == 1 else None]
        return {text: policies.rule(text) for text in texts}

    @property
    def design(self) -> policies.Design:
        """Regimes for all the policies but the last, which stands for a router that is learned afterwards."""
        return policies.design(dict(list(self.candidates.items())[:-1]), explore=self.explore)

    def true_gains(self) -> pd.Series:
        """Return each policy's gain over never reviewing, from paired runs on new tasks."""
        rules, mechanics = (
            np.array([(0, 0, 0, 0, 0), *(RULES[text] for text in self.candidates)], float),
            self.mechanics,
        )
        count = round(_TRUTH_CALLS / (mechanics.length + mechanics.long_share * mechanics.long_length + 5))
        tasks = _tasks(mechanics, count, rng := np.random.default_rng(0))
        base, *others = _mean_quality(mechanics, *tasks, rules, rng)
        scale = {"rare": self.tail, "lognormal": np.exp(self.tail**2 / 2)}.get(self.noise, 1)
        return pd.Series((np.array(others) - base) * scale, list(self.candidates))

    def log(self, seed: int) -> ope.Log:
        rng, mechanics = np.random.default_rng([seed, 1]), self.mechanics
        task = np.arange(self.episodes) // self.runs_per_task
        lengths, *traits = (each[task] for each in _tasks(mechanics, task[-1] + 1, rng))
        rules, regimes = np.tile([0, 0, 0, 0, self.propensity], (self.episodes, 1)), None
        if self.explore is not None:
            regimes, drawn = self.design.regimes, self._draw_regimes(rng)
            rules = np.array([_as_numbers(policy) for policy in regimes.values()], float)[drawn]
        cells, quality = _log(mechanics, lengths, *traits, rules, rng)

        episode = np.repeat(np.arange(self.episodes), lengths)
        rows = pd.DataFrame(cells, columns=["step", "write", "risk", "errors", "assigned", "objects"])
        rows = rows.assign(episode=episode, outcome=self._outcomes(quality, rng)[episode])
        objects = rows.pop("objects").astype(int)
        if self.verdicts:
            rows["shadow_verdict"] = pd.Categorical.from_codes(objects, ["approve", "block"])
        if self.runs_per_task > 1:
            rows["task"] = task[episode]
        if regimes is None:
            return ope.read_log(rows.assign(propensity=self.propensity))
        return ope.read_log(rows.assign(regime=np.array(list(regimes))[drawn][episode]), regimes=regimes)

    def _draw_regimes(self, rng: np.random.Generator) -> np.ndarray:
        """Draw in blocks within each task. The log does not record the blocks, as a user's own might not."""
        design, runs = self.design, self.runs_per_task
        size = len(design.regimes)
        blocks = draw_blocks(design, rng.random((self.episodes // runs * -(-runs // size), 1 + size)))
        return blocks.reshape(self.episodes // runs, -1)[:, :runs].ravel()

    def _outcomes(self, quality: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        if self.noise == "normal":
            return quality + rng.normal(0, 0.3, len(quality))
        failed = rng.random(len(quality)) > quality
        if self.noise == "lognormal":
            return -(failed * rng.lognormal(0, self.tail, len(quality))) - rng.lognormal(-1, 0.5, len(quality))
        return 1.0 - failed * (self.noise != "rare" or rng.random(len(quality)) < self.tail)


def _as_numbers(policy: ope.Policy) -> tuple[float, ...]:
    return RULES.get(str(policy)) or (0, 0, 0, 0, sum(getattr(policy, "rates", ())))


def _tasks(world: Mechanics, count: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    """Return each task's number of calls, its fault rate, and the harm of an interruption."""
    is_long = rng.random(count) < world.long_share
    lengths = np.where(is_long, world.long_length, world.length) * rng.lognormal(0, world.length_spread, count)
    fault_rates = world.fault_rate * rng.lognormal(-(world.task_spread**2) / 2, world.task_spread, count)
    return np.maximum(lengths.round(), 1).astype(np.int64), fault_rates, np.where(is_long, world.long_harm, world.harm)


@jitted
def _play(world, fault_rate, harm, rule, uniforms, cells):
    """Play one episode, write its rows to `cells`, and return its probability of success."""
    faults = caught = interruptions = errors = 0
    last_was_faulty = False
    for step in range(len(uniforms)):
        write, risk = uniforms[step, 0] < 0.35, np.floor(uniforms[step, 1] * 20) / 20
        rate = fault_rate * (1.7 if write else 0.6) * (0.3 + 1.5 * risk) * (1 + world.wear * interruptions)
        faulty = uniforms[step, 2] < rate * (world.propagation if last_was_faulty else 1)
        objects = uniforms[step, 3] < (world.catch if faulty else world.false_alarm)
        applies = write >= rule[0] and risk >= rule[1] and errors >= rule[2] and step >= rule[3]
        reviewed = applies and uniforms[step, 4] < rule[4]
        if len(cells):
            cells[step, 0], cells[step, 1], cells[step, 2] = step, write, risk
            cells[step, 3], cells[step, 4], cells[step, 5] = errors, reviewed, objects
        interrupted = reviewed and objects
        last_was_faulty = faulty and not interrupted
        faults += last_was_faulty
        caught += faulty and interrupted
        interruptions += interrupted
        errors += last_was_faulty and uniforms[step, 5] < 0.5
    survival = (1 - harm) ** interruptions
    if world.link == ADDITIVE:
        return max(0.9 - 0.1 * faults - 0.5 * harm * interruptions, 0.0)
    if world.link == FATAL:
        return 0.95 * 0.2**faults * survival
    if world.link == THRESHOLD:
        return (0.9 if faults < 2 else 0.15) * survival
    if world.link == ONE_CATCH:
        return (0.8 if caught or not faults else 0.25) * survival
    return 0.9 * 0.6**faults * (1 - harm) ** (interruptions * (interruptions - 1))


@jitted
def _log(world, lengths, fault_rates, harms, rules, rng):
    cells, quality, start = np.empty((lengths.sum(), 6)), np.empty(len(lengths)), 0
    for k in range(len(lengths)):
        uniforms, stop = rng.random((lengths[k], 6)), start + lengths[k]
        quality[k], start = _play(world, fault_rates[k], harms[k], rules[k], uniforms, cells[start:stop]), stop
    return cells, quality


@jitted
def _mean_quality(world, lengths, fault_rates, harms, rules, rng):
    totals, no_cells = np.zeros(len(rules)), np.empty((0, 6))
    for k in range(len(lengths)):
        uniforms = rng.random((lengths[k], 6))
        for each in range(len(rules)):
            totals[each] += _play(world, fault_rates[k], harms[k], rules[each], uniforms, no_cells)
    return totals / len(lengths)
