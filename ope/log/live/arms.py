"""Live trials with named arms. Each phase numbers its arms in its own order, and a log needs one order for all."""

from collections.abc import Sequence

from ope.arms import Arms
from ope.log.live.snapshot import Record


def log_arms(phases: dict[str, Record]) -> Arms | None:
    """Return the arms of all the phases in a log's order, or None if none names any. The first names the control."""
    if not (named := [config["arm_names"] for config in phases.values() if "arm_names" in config]):
        return None
    control = named[0][0]
    return Arms(
        [control, *sorted({name for config in phases.values() for name in _names(config, control)} - {control})]
    )


def _names(config: Record, control: str) -> list[str]:
    return config.get("arm_names") or [control, *(f"arm {k}" for k in range(1, config["arms"]))]


def renumbered(episode: Record, config: Record, arms: Arms) -> Record:
    """Return the episode with its decisions' arms numbered as in `arms`, and with the `price` of each arm drawn."""
    position = [arms.position(name) for name in _names(config, str(arms[0]))]

    def reordered(probabilities: Sequence[float]) -> list[float]:
        ordered = [0.0] * len(arms)
        for arm, probability in zip(position, probabilities, strict=False):
            ordered[arm] = probability
        return ordered

    def decision(stored: Record) -> Record:
        if "prices" in config:
            stored = stored | {"price": config["prices"][stored["arm"]] * stored["eligible"]}
        if not stored["eligible"]:
            return stored
        return stored | {
            "arm": position[stored["arm"]],
            "was_control": stored["arm"] == 0,  # in its own phase, which may have had another control than the log has
            "chances": reordered(stored["chances"]),
            "shadows": {position[arm]: review for arm, review in stored["shadows"].items()},
            "by_regime": tuple(tuple(reordered(each)) for each in stored["by_regime"]),
        }

    return episode | {"decisions": list(map(decision, episode["decisions"]))}
