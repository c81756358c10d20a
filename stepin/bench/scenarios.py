"""The grid. Each scenario turns one dial of the tabular world, or of how its log is kept, from easy to hard."""

from collections.abc import Iterable
from dataclasses import dataclass

from ope.errors import InputError, choices, shown
from ope.files.names import find_name

EPISODES = 1140


@dataclass(frozen=True)
class Setting:
    world: str = "tabular"
    episodes: int = EPISODES
    # These change what happens, and so the truth.
    failures_kept: float = 1.0  # the other failures count as successes
    fatigue: float = 0.0  # each correction after the first loses the episode with this chance
    approval_harm: float = 0.0  # and so does each approved review
    tasks: int = 0  # if any: each has its own chance that the work decides, and its own luck otherwise
    # These change only the log.
    scrambled: float = 0.0  # the share of rows whose features are another row's
    true_coin: float | None = None  # while the log says 1/2


@dataclass(frozen=True)
class Scenario:
    name: str
    about: str
    levels: dict[str, Setting]  # the hardest comes last


def _worlds(option: str, values: Iterable[float], label: str, more: str = "") -> dict[str, Setting]:
    return {label.format(value): Setting(f"tabular:{option}={value}{more}") for value in values}


SCENARIOS = (
    Scenario("plain", "Six decisions, an even coin, and nothing amiss.", {"6 steps": Setting()}),
    Scenario(
        "horizon", "Each decision halves the episodes that follow a policy.", _worlds("horizon", (2, 20), "{} steps")
    ),
    Scenario(
        "overlap",
        "The coin seldom reviews a safe call, or skips a risky one.",
        {f"least chance {value / 2:g}": Setting(f"tabular:overlap={value}") for value in (0.4, 0.1)},
    ),
    Scenario(
        "sample size", "The log is long, or short.", {f"{n:,} episodes": Setting(episodes=n) for n in (4560, 228)}
    ),
    Scenario(
        "rare outcomes",
        "Only some failures are kept, so nearly every episode succeeds.",
        {f"{share:.0%} kept": Setting(failures_kept=share) for share in (0.1, 0.02)},
    ),
    Scenario(
        "delayed effects", "A defect shows some steps after it is made.", _worlds("delay", (2, 5), "{} steps later")
    ),
    Scenario(
        "wrong outcome model",
        "Estimators see features from the wrong row, while policies act on the right ones.",
        {f"{share:.0%} of rows": Setting(scrambled=share) for share in (0.5, 1.0)},
    ),
    Scenario(
        "non-linear blips",
        "One correction is welcome, and each later one may lose the episode.",
        {f"{chance:.0%} lost": Setting(fatigue=chance) for chance in (0.3, 0.8)},
    ),
    Scenario(
        "clustered tasks",
        "Tasks differ in their success and in what review can do, and the truth is about new ones.",
        {f"{n} tasks": Setting(tasks=n) for n in (114, 15)},
    ),
    Scenario(
        "false shadow assumption",
        "An approved review may lose the episode.",
        {f"{chance:.0%} lost": Setting(approval_harm=chance) for chance in (0.01, 0.05)},
    ),
    Scenario(
        "misrecorded propensities",
        "The log says that the coin was even.",
        {f"truly {chance}": Setting(true_coin=chance) for chance in (0.52, 0.6)},
    ),
    Scenario(
        "missing outcomes",
        "Outcomes are lost at random, or only if they are failures.",
        _worlds("missing", [0.3], "{:.0%} at random") | _worlds("missing_on_failure", [0.4], "{:.0%} of failures"),
    ),
    Scenario(
        "drift",
        "The agent errs more as the trial goes on, and the truth is about the agent at its end.",
        _worlds("drift", (0.3, 1.0), "errors up {:.0%}", f",drift_episodes={EPISODES}"),
    ),
    Scenario(
        "no effect", "Review changes nothing, so any improvement is false.", {"none": Setting("tabular:effect=0")}
    ),
    Scenario(
        "other worlds", "The other built-in worlds.", {name: Setting(name) for name in ("phone", "coding", "retail")}
    ),
)


def scenarios_named(names: Iterable[str]) -> list[Scenario]:
    known = [scenario.name for scenario in SCENARIOS]
    found = {find_name(name, known) or name for name in names}
    for name in sorted(found - {*known}):
        raise InputError(f"There is no scenario {shown(name)}. {choices(name, known)}")
    return [scenario for scenario in SCENARIOS if scenario.name in found or not found]
