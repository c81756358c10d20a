"""A router's file: JSON, with any LightGBM text or network weights inside it."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ope.errors import PolicyError, too_new
from ope.files.text import read_text
from ope.files.writing import staged
from policies.routers.freshness import Marks
from policies.routers.models import Model, Priced, Support, Trees
from policies.routers.regressors import Boosters, Network
from policies.routers.schema import Field, Schema
from policies.rules.parsing import parse_condition
from policies.rules.rule import parse_rule

if TYPE_CHECKING:
    from policies.routers.router import Router

FORMAT, FORMAT_VERSION = "stepin-router", 1
_MAX_BYTES = 2**24


def digest(model: Model) -> str:
    return _digest(
        _stored(model), [asdict(field) for field in model.schema.fields] if isinstance(model, Priced) else []
    )


def _digest(model: Any, schema: Any) -> str:
    return hashlib.sha256(json.dumps([model, schema], sort_keys=True).encode()).hexdigest()


def _stored(model: Model) -> dict[str, Any]:
    if isinstance(model, Trees):
        return {"kind": "trees", "rule": str(model.rule), "generous": str(model.generous), "share": model.share}
    return {
        "kind": "lightgbm" if isinstance(model.regressor, Boosters) else "network",
        "barred": list(map(str, model.support.barred)),
        **{name: getattr(model, name) for name in ("charges", "lower_charges", "share", "watched")},
        **asdict(model.regressor),
    }


def write(router: "Router", path: Path, overwrite: bool) -> None:
    about = ("learner", "cost", "budget", "outcome", "trained_on", "training_episodes", "importance")
    stored = {"format": FORMAT, "format_version": FORMAT_VERSION, **{name: getattr(router, name) for name in about}}
    stored |= {"held_out": router.held_out and asdict(router.held_out)}
    stored |= {"schema": [asdict(field) for field in router._schema.fields], "model": _stored(router._model)}
    stored |= {"checksum": _digest(stored["model"], stored["schema"]), "seen": asdict(router._seen)}
    with staged(path, overwrite) as draft:
        draft.write_text(json.dumps(stored, indent=1, allow_nan=False) + "\n", encoding="utf-8")


def read(path: Path, build: Callable[..., "Router"]) -> "Router":
    text = read_text(path, PolicyError, _MAX_BYTES)
    try:
        stored = json.loads(text)
        if stored["format"] != FORMAT:
            raise KeyError("format")
        if stored["format_version"] > FORMAT_VERSION:
            raise PolicyError(too_new(stored["format_version"], FORMAT_VERSION))
        # LightGBM may crash on damaged text, and an edited model would keep a gain that is no longer its own.
        if stored["checksum"] != _digest(stored["model"], stored["schema"]):
            raise ValueError("its model was changed after it was saved")
        levels = (field["levels"] and tuple(field["levels"]) for field in stored["schema"])
        schema = Schema(tuple(Field(**f | {"levels": own}) for f, own in zip(stored["schema"], levels, strict=True)))
        return build(
            _model=_restored(stored["model"], schema),
            _schema=schema,
            learner=str(stored["learner"]),
            cost=tuple(map(float, stored["cost"])) if isinstance(stored["cost"], list) else float(stored["cost"]),
            budget=None if stored["budget"] is None else float(stored["budget"]),
            outcome=str(stored["outcome"]),
            trained_on=str(stored["trained_on"]),
            training_episodes=int(stored["training_episodes"]),
            importance={name: float(share) for name, share in dict(stored["importance"]).items()},
            held_out=stored["held_out"],
            _seen=Marks.restored(**stored["seen"]),
        )
    except PolicyError as cause:
        raise PolicyError(f"{path}: {cause}") from None
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as cause:
        detail = f"the field {cause} is missing or wrong" if isinstance(cause, KeyError) else str(cause)[:100]
        raise PolicyError(
            f"{path}: is not a whole stepin router ({detail}). Save it again with stepin train."
        ) from None


def _restored(stored: dict[str, Any], schema: Schema) -> Model:
    if stored["kind"] == "trees":
        return Trees(parse_rule(stored["rule"]), parse_rule(stored["generous"]), float(stored["share"]))
    unit, boosted = float(stored["unit"]), stored["kind"] == "lightgbm"
    regressor = Boosters(tuple(stored["texts"]), unit) if boosted else Network(stored["weights"], unit)
    support = Support(tuple(map(parse_condition, stored["barred"])))
    charges, lower = (tuple(np.array(stored[name], dtype=float).tolist()) for name in ("charges", "lower_charges"))
    return Priced(regressor, schema, support, charges, lower, float(stored["share"]), tuple(stored["watched"]))
