"""Live trials' files as the rows of one log."""

import glob
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from ope.diagnostics import Code, Diagnostic
from ope.errors import LogError, listed
from ope.log.live.schema import is_database
from ope.log.live.snapshot import Record, Snapshot, lacking_shadows, snapshot

STARTED = "post_started"


@dataclass(frozen=True)
class Live:
    source: str
    rows: pd.DataFrame
    config: dict[str, Any]  # what all its phases share
    changed_by_approval: set[str]
    unsettled: frozenset[str]
    status: dict[str, Any]
    concerns: list[Diagnostic]


def databases_at(path: Path) -> list[Path]:
    """The file itself, those in a folder that is not a trial folder, or those that a pattern matches."""
    if path.is_dir():
        found = [] if (path / "manifest.json").exists() else list(path.iterdir())
    else:
        found = [path] if path.exists() else list(map(Path, glob.glob(str(path))))  # noqa: PTH207
    return sorted(each for each in found if not each.name.endswith(("-wal", "-shm")) and is_database(each))


def read_databases(paths: Sequence[Path], source: str) -> Live:
    files = [snapshot(path) for path in paths]
    concerns = _check_distinct(files)
    found = [(file, episode) for file in files for episode in file.episodes if episode["enrolled"]]
    if not found:
        raise LogError(f"{source}: has no episodes yet. Start one with trial.episode().")
    found.sort(key=lambda pair: pair[1]["started"])
    phases = {episode["phase"]: file.phases[episode["phase"]] for file, episode in found}
    arms = max(config["arms"] for config in phases.values())
    names, has_tasks = _names(found), any(episode["task"] for _, episode in found)
    has_shadows = any(decision["shadows"] for _, episode in found for decision in episode["decisions"])
    rows, keeping_up = [], True
    for name, (_, episode) in zip(names, found, strict=True):
        config, decisions = phases[episode["phase"]], episode["decisions"]
        about = {"episode": name, "phase": episode["phase"], STARTED: episode["started"], "outcome": None}
        about |= episode["outcomes"] or (config["crash_outcome"] if episode["state"] == "crashed" else {})
        about |= {"task": episode["task"] or episode["id"]} if has_tasks else {}
        # Shadow reviews run behind the trial. Only the episodes before the first that they lack are a blind pick.
        keeping_up &= not (config["shadow"] and any(map(lacking_shadows, decisions)))
        about |= {"shadow_pick": bool(episode["replayed"] or (config["shadow"] and keeping_up))} if has_shadows else {}
        rows += [about | row for row in _rows(episode, arms, has_shadows)]
    states = [episode["state"] for _, episode in found]
    first = states.index("running") if "running" in states else len(states)
    configs = list(phases.values())
    shared = {key: value for key, value in configs[0].items() if all(each.get(key) == value for each in configs)}
    declared = {name for file in files for config in file.phases.values() for name in config.get("lower_is_better", ())}
    if declared:
        shared["lower_is_better"] = sorted(declared)
    changed = {"reviews", *(name for config in configs for name in config["changed_by_approval"])}
    frame = pd.DataFrame(rows)
    status = _status(files, frame, Counter(states))
    if status["unlogged"]:
        concerns.append(
            Diagnostic(
                Code.UNLOGGED_DECISIONS,
                f"{source}: {status['unlogged']:,} decisions were made while it could not be written. They had no coin.",
            )
        )
    return Live(source, frame, shared, changed & set(frame), frozenset(names[first:]), status, concerns)


def _check_distinct(files: list[Snapshot]) -> list[Diagnostic]:
    def sharing(field: str) -> list[Path]:
        counts = Counter(file.trial[field] for file in files)
        return [file.path for file in files if counts[file.trial[field]] > 1]

    if copies := sharing("id"):
        raise LogError(f"{listed(copies)} are copies of one trial, whose episodes would count twice. Keep the newest.")
    twins = sharing("place")
    return [
        Diagnostic(
            Code.SHARED_RANDOM_STREAM,
            f"{listed(twins)} were made at one path on one host, so they share coins if they shared a seed.",
        )
    ] * bool(twins)


def _names(found: list[tuple[Snapshot, Record]]) -> list[str]:
    """Ids, with the attempt unless it is the first, and then the file where that is not enough to tell them apart."""
    names = [each["id"] if each["attempt"] == 1 else f"{each['id']}#{each['attempt']}" for _, each in found]
    counts = Counter(names)
    return [
        name if counts[name] == 1 else f"{name}@{file.trial['id'][:8]}-{each['number']}"
        for name, (file, each) in zip(names, found, strict=True)
    ]


def _rows(episode: Record, arms: int, has_shadows: bool) -> Iterator[Record]:
    if not episode["decisions"]:
        yield {"step": 0, "eligible": False, "assigned": 0, **_chances([1.0], arms)}
    for decision in episode["decisions"]:
        arm, review = decision["arm"], decision["review"]
        row = {"step": decision["step"], **decision["features"], "eligible": bool(decision["eligible"])}
        row |= {"assigned": arm, **_chances(decision["chances"], arms), "executed": 0}
        row |= {"post_reason": decision["reason"], "post_error": decision["error"]}
        row |= {} if decision["proximal"] is None else {"proximal": decision["proximal"]}
        if arm:
            # With no verdict, its process is still waiting for one, or has died.
            review = review or {"status": "cancelled", "kind": "block", "costs": {}}
            waiting = decision["review"] is None and episode["state"] == "running"
            row |= {
                "verdict": _verdict(review),
                "executed": None if waiting else arm * (review["status"] == "reviewed"),
            }
            row |= {"post_review": "pending" if waiting else review["status"]}
            row |= {f"cost_{name}": amount for name, amount in review["costs"].items()}
        if has_shadows:
            heard = decision["shadows"] | ({arm: review} if arm else {})
            for k in range(1, arms):
                row["shadow_verdict" if arms == 2 else f"shadow_verdict_{k}"] = heard.get(k) and _verdict(heard[k])
        yield row


def _chances(chances: list[float], arms: int) -> Record:
    padded = chances + [0.0] * (arms - len(chances))
    return {"propensity": padded[1]} if arms == 2 else {f"propensity_{k}": chance for k, chance in enumerate(padded)}


def _verdict(review: Record) -> str:
    """A review that failed is an approval only if the call then ran unchanged."""
    ran = review["status"] == "reviewed" or (review["kind"] == "approve" and review["status"] != "cancelled")
    return review["kind"] if ran else review["status"]


def _status(files: list[Snapshot], rows: pd.DataFrame, states: Counter[str]) -> dict[str, Any]:
    reviews, episodes = Counter(rows.get("post_review", ())), [each for file in files for each in file.episodes]
    reasons = Counter(rows.loc[~rows["eligible"], "post_reason"].dropna()) if "post_reason" in rows else Counter()
    return {
        "running": states["running"],
        "crashed": states["crashed"],
        "eligible_per_episode": float(rows["eligible"].sum() / states.total()),
        "ineligible": ", ".join(f"{reason} ({count:,})" for reason, count in reasons.most_common(5)),
        **{f"reviews_{status}": reviews[status] for status in ("pending", "timeout", "error", "cancelled")},
        "review_seconds": float(rows["cost_seconds"].mean()) if "cost_seconds" in rows else None,
        "unlogged": sum(each["unlogged"] for each in episodes),
        "calls_outside": sum(file.trial["strays"] for file in files),
        "episodes_after_stop": sum(not each["enrolled"] for each in episodes),
        "stopped": "; ".join(dict.fromkeys(why for file in files for why in file.stopped)),
    }
