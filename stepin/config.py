"""The settings of a study, and their TOML file."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ope.errors import InputError, shown
from ope.files.settings import read_toml, validation_message


class StudyConfig(BaseModel):
    """The keys of a study's TOML file. docs/study.md explains each."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    world: str = "retail"
    seed: int = Field(0, ge=0)
    design: Literal["auto", "per-call", "regimes"] = "auto"
    runs_per_task: int = Field(10, ge=1)  # a study with regimes runs more, unless this is given
    propensity: float | None = Field(None, gt=0, lt=1)
    cost: float = Field(0.01, ge=0)
    lower_is_better: list[str] = []
    by: str | None = None
    estimator: str = "auto"
    cluster: Literal["task", "episode"] = "task"
    shadow: Literal["auto", "off"] = "auto"
    direct_runs_per_task: int = Field(2, ge=1)
    confirm_runs_per_task: int = Field(10, ge=1)
    truth_runs_per_task: int = Field(100, ge=2)
    learner: str = "tree"
    plan: str | None = None  # the path of a plan, which then names the candidates and selects among them
    policies: dict[str, str] | None = None  # a rule or a router's path, by name; by default, the world's candidates


def read_config(path: Path | None, **overrides: Any) -> StudyConfig:
    """Return the file's settings, or the defaults without a file. Each override that is not None replaces its key."""
    settings = {} if path is None else read_toml(path, InputError)
    given = {name: value for name, value in overrides.items() if value is not None}
    try:
        config = StudyConfig(**settings | given)
    except ValidationError as invalid:
        fault = invalid.errors()[0]
        key = ".".join(map(str, fault["loc"]))
        message = validation_message(fault, key, StudyConfig.model_fields)
        raise InputError(message.replace(shown(key), f"--{key}", 1) if key in given else f"{path}: {message}") from None
    if config.design == "regimes" and config.propensity is not None:
        raise InputError(f"{path}: sets a propensity, which a design of regimes has no use for. Leave out one of them.")
    return config
