"""A router's file: JSON, with any LightGBM text or network weights inside it.

Version 2 added `lower_is_better`, `tuning`, and the `trusted` and `diagnostics` of `held_out`. Version 3 added text,
arms, `utility`, and the value and costs of `held_out`.

The checksum and the printed name of a router hash the keys of `model` and `schema`. So those keys must never be
respelled, and a new one is written only where a router needs it. The attributes of `Metadata` and `HeldOut` are stored
by name too.
"""

import hashlib
import json
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from ope.arms import Arm, Arms
from ope.errors import InputError, PolicyError, too_new
from ope.files.text import read_text
from ope.files.writing import staged
from ope.models.encoding import Field
from policies.routers.encoding import RouterEncoder
from policies.routers.freshness import EpisodeHashes
from policies.routers.models import ActionMask, Boosters, Model, Network, RegressionModel, TreeModel
from policies.routers.text_storage import text_from_json, text_to_json, transformers_to_json
from policies.rules.parsing import parse_condition
from policies.rules.rule import parse_rule

FORMAT, FORMAT_VERSION = "stepin-router", 3
_MAX_BYTES = 2**29


@dataclass(frozen=True)
class HeldOut:
    """A router's estimated gain on episodes that it was not trained on. An estimate is None if the log cannot give it.

    Attributes:
        baseline: The policy that gains are measured against. It makes only the mandatory reviews.
        method: "cross-fitted", or "held out" if `train` was given a `holdout`.
        episodes: The number of episodes behind the estimates.
        trusted: Whether the interval rests on the randomization, with enough data behind it.
        diagnostics: The codes of anything that limits the estimates, including those of outcomes with a limit.
        note: The same diagnostics, in words.
        gain: The change in the outcome, in its own sign. `se` is its standard error, and `low` and `high` are its
            95% interval.
        reviews: The router's mean reviews per episode.
        net_gain: The gain after paying for the extra reviews. `net_low` and `net_high` are its 95% interval.
            With a `utility`, it is the gain in that, so higher is always better.
        value: The outcome's mean under the router. `value_low` and `value_high` are its 95% interval.
        costs: The router's mean per episode of each cost column in its `utility` or its `budget`.
    """

    baseline: str
    method: str
    episodes: int
    trusted: bool
    diagnostics: list[str]
    note: str
    gain: float | None
    se: float | None
    low: float | None
    high: float | None
    reviews: float | None
    net_gain: float | None
    net_low: float | None
    net_high: float | None
    value: float | None = None
    value_low: float | None = None
    value_high: float | None = None
    costs: dict[str, float | None] = field(default_factory=dict)


@dataclass(frozen=True)
class Metadata:
    """The public attributes of a `Router`, which documents them."""

    learner: str
    cost: float | tuple[float, ...] | dict[str, float]
    budget: float | dict[str, float] | None
    utility: dict[str, float] | None
    outcome: str
    lower_is_better: bool
    trained_on: str
    training_episodes: int
    importance: dict[str, float]
    held_out: HeldOut | None


@dataclass(frozen=True)
class Record(Metadata):
    """Everything that a router's file holds. `Router` adds the behaviour."""

    _model: Model
    _encoder: RouterEncoder
    _seen: EpisodeHashes  # the episodes of the training log, which cannot be used to confirm the router
    _tuning: dict[str, Any] = field(compare=False)  # the constants that it was trained with; empty in version 1


def write(record: Record, path: Path, overwrite: bool) -> None:
    """Save the record atomically."""
    stored = {"format": FORMAT, "format_version": FORMAT_VERSION}
    stored |= {each.name: getattr(record, each.name) for each in fields(Metadata)}
    stored |= {"tuning": record._tuning, "schema": record._encoder.fields, "model": model_to_json(record._model)}
    stored |= {"checksum": checksum(stored["model"], stored["schema"]), "seen": record._seen}
    scores = record._model.encoder.text if isinstance(record._model, RegressionModel) else None
    stored["transformers"] = transformers_to_json(scores)
    # A vocabulary would take a line for each term.
    text = json.dumps(stored, indent=None if scores else 1, allow_nan=False, default=asdict) + "\n"
    if len(text) > _MAX_BYTES:
        raise PolicyError(f"{path}: would be over the limit of {_MAX_BYTES:,} bytes. Train on fewer text features.")
    with staged(path, overwrite) as draft:
        draft.write_text(text, encoding="utf-8")


def read(path: Path) -> Record:
    """Read a router's file of any version. Raises `PolicyError` if it is damaged or too new."""
    text = read_text(path, PolicyError, _MAX_BYTES)
    try:
        return _record_from_json(json.loads(text))
    except InputError as cause:
        raise PolicyError(f"{path}: {cause}") from None
    except ValidationError as cause:
        detail = f"the field {'.'.join(map(str, cause.errors()[0]['loc'])) or cause.title!r} is missing or wrong"
    except KeyError as cause:
        detail = f"the field {cause} is missing or wrong"
    except (ValueError, TypeError, OverflowError, RecursionError) as cause:
        detail = str(cause)
    raise PolicyError(f"{path}: is not a whole stepin router ({detail[:100]}). Save it again with stepin train.")


def checksum(model: Any, schema: Any) -> str:
    """Return a hash of a file's `model` and `schema` fields, which together determine the router's decisions."""
    return hashlib.sha256(json.dumps([model, schema], sort_keys=True, default=asdict).encode()).hexdigest()


def _record_from_json(stored: dict[str, Any]) -> Record:
    if stored["format"] != FORMAT:
        raise KeyError("format")
    if stored["format_version"] > FORMAT_VERSION:
        raise PolicyError(too_new(stored["format_version"], FORMAT_VERSION))
    # LightGBM may crash on damaged text, and an edited model would report a gain that is no longer its own.
    if stored["checksum"] != checksum(stored["model"], stored["schema"]):
        raise ValueError("its model was changed after it was saved")
    if stored["format_version"] == 1:
        stored |= {"lower_is_better": False, "tuning": {}}
        if held_out := stored["held_out"]:  # It has a note but no codes, so any note makes it untrusted.
            held_out |= {"trusted": not held_out["note"], "diagnostics": []}
    encoder = RouterEncoder(TypeAdapter(tuple[Field, ...]).validate_python(stored["schema"]))
    return Record(
        **vars(TypeAdapter(Metadata).validate_python({"utility": None} | stored)),
        _model=_model_from_json(stored, encoder),
        _encoder=encoder,
        _seen=TypeAdapter(EpisodeHashes).validate_python(stored["seen"]),
        _tuning=dict(stored["tuning"]),
    )


def model_to_json(model: Model) -> dict[str, Any]:
    """Return the `model` field of a router's file."""
    if isinstance(model, TreeModel):
        rules = {"rule": str(model.rule), "generous": str(model.generous)}
        return {"kind": "trees", **rules, "share": model.share, "arms": model.arms}
    stored = {
        "kind": "lightgbm" if isinstance(model.regressor, Boosters) else "network",
        "barred": list(map(str, model.mask.forbidden)),
        "charges": model.thresholds,
        "lower_charges": model.lower_thresholds,
        "share": model.share,
        "watched": model.watched,
        **{name: value for name, value in asdict(model.regressor).items() if value != ()},
    }
    if model.ranks_treatments:
        stored["ranks_treatments"] = True
    if model.arms.named:
        stored["arms"] = model.arms
    if model.encoder.text is not None:
        stored["text"] = text_to_json(model.encoder.text)
    return stored


def _model_from_json(record: dict[str, Any], encoder: RouterEncoder) -> Model:
    stored = record["model"]
    share, arms = float(stored["share"]), Arms(TypeAdapter(list[Arm]).validate_python(stored.get("arms", [])))
    if stored["kind"] == "trees":
        rule, generous = parse_rule(stored["rule"]), parse_rule(stored["generous"])
        priced = len(record["cost"]) + 1 if isinstance(record["cost"], list) else 2  # all that an old file tells
        return TreeModel(rule, generous, share, arms or Arms.numbered(max(rule.n_arms, generous.n_arms, priced)))
    regressor = TypeAdapter(Boosters if stored["kind"] == "lightgbm" else Network).validate_python(stored)
    mask = ActionMask(tuple(map(parse_condition, stored["barred"])))
    thresholds, lower_thresholds = (tuple(map(float, stored[key])) for key in ("charges", "lower_charges"))
    if "text" in stored:
        encoder = replace(encoder, text=text_from_json(stored["text"], record["transformers"]))
    arms = arms or Arms.numbered(len(mask.forbidden))
    settings = share, arms, tuple(stored["watched"]), bool(stored.get("ranks_treatments"))
    return RegressionModel(regressor, encoder, mask, thresholds, lower_thresholds, *settings)
