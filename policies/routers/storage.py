"""A router's file: JSON, with any LightGBM text or network weights inside it.

Version 2 added `lower_is_better`, `tuning`, and the `trusted` and `diagnostics` of `held_out`. The checksum and the
printed name of a router hash the keys of `model` and `schema`, so those keys must never be respelled.
"""

import hashlib
import json
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from ope.errors import PolicyError, too_new
from ope.files.text import read_text
from ope.files.writing import staged
from ope.models.encoding import Field
from policies.routers.encoding import RouterEncoder
from policies.routers.freshness import EpisodeHashes
from policies.routers.metadata import Metadata
from policies.routers.models import ActionMask, Model, RegressionModel, TreeModel
from policies.routers.regressors import Boosters, Network
from policies.rules.parsing import parse_condition
from policies.rules.rule import parse_rule

FORMAT, FORMAT_VERSION = "stepin-router", 2
_MAX_BYTES = 2**24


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
    stored |= {"tuning": record._tuning, "schema": record._encoder.fields, "model": _model_to_json(record._model)}
    stored |= {"checksum": checksum(record._model, record._encoder), "seen": record._seen}
    with staged(path, overwrite) as draft:
        draft.write_text(json.dumps(stored, indent=1, allow_nan=False, default=asdict) + "\n", encoding="utf-8")


def read(path: Path) -> Record:
    """Read a router's file of any version. Raises `PolicyError` if it is damaged or too new."""
    text = read_text(path, PolicyError, _MAX_BYTES)
    try:
        return _record_from_json(json.loads(text))
    except PolicyError as cause:
        raise PolicyError(f"{path}: {cause}") from None
    except ValidationError as cause:
        detail = f"the field {'.'.join(map(str, cause.errors()[0]['loc'])) or cause.title!r} is missing or wrong"
    except KeyError as cause:
        detail = f"the field {cause} is missing or wrong"
    except (ValueError, TypeError, OverflowError, RecursionError) as cause:
        detail = str(cause)
    raise PolicyError(f"{path}: is not a whole stepin router ({detail[:100]}). Save it again with stepin train.")


def checksum(model: Model, encoder: RouterEncoder) -> str:
    """Return a hash of everything that determines a router's decisions."""
    return _hash(_model_to_json(model), encoder.fields)


def _hash(model: Any, schema: Any) -> str:
    return hashlib.sha256(json.dumps([model, schema], sort_keys=True, default=asdict).encode()).hexdigest()


def _record_from_json(stored: dict[str, Any]) -> Record:
    if stored["format"] != FORMAT:
        raise KeyError("format")
    if stored["format_version"] > FORMAT_VERSION:
        raise PolicyError(too_new(stored["format_version"], FORMAT_VERSION))
    # LightGBM may crash on damaged text, and an edited model would report a gain that is no longer its own.
    if stored["checksum"] != _hash(stored["model"], stored["schema"]):
        raise ValueError("its model was changed after it was saved")
    if stored["format_version"] == 1:
        stored |= {"lower_is_better": False, "tuning": {}}
        if held_out := stored["held_out"]:  # It has a note but no codes, so any note makes it untrusted.
            held_out |= {"trusted": not held_out["note"], "diagnostics": []}
    encoder = RouterEncoder(TypeAdapter(tuple[Field, ...]).validate_python(stored["schema"]))
    return Record(
        **vars(TypeAdapter(Metadata).validate_python(stored)),
        _model=_model_from_json(stored["model"], encoder),
        _encoder=encoder,
        _seen=TypeAdapter(EpisodeHashes).validate_python(stored["seen"]),
        _tuning=dict(stored["tuning"]),
    )


def _model_to_json(model: Model) -> dict[str, Any]:
    if isinstance(model, TreeModel):
        return {"kind": "trees", "rule": str(model.rule), "generous": str(model.generous), "share": model.share}
    return {
        "kind": "lightgbm" if isinstance(model.regressor, Boosters) else "network",
        "barred": list(map(str, model.mask.forbidden)),
        "charges": model.thresholds,
        "lower_charges": model.lower_thresholds,
        "share": model.share,
        "watched": model.watched,
        **asdict(model.regressor),
    }


def _model_from_json(stored: dict[str, Any], encoder: RouterEncoder) -> Model:
    share = float(stored["share"])
    if stored["kind"] == "trees":
        return TreeModel(parse_rule(stored["rule"]), parse_rule(stored["generous"]), share)
    regressor = TypeAdapter(Boosters if stored["kind"] == "lightgbm" else Network).validate_python(stored)
    mask = ActionMask(tuple(map(parse_condition, stored["barred"])))
    thresholds, lower_thresholds = (tuple(map(float, stored[key])) for key in ("charges", "lower_charges"))
    return RegressionModel(regressor, encoder, mask, thresholds, lower_thresholds, share, tuple(stored["watched"]))
