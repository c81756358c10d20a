"""The settings of a study, and their TOML file."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ope.errors import InputError, shown
from ope.files.settings import explained, read_toml


class StudyConfig(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    world: str = "retail"
    seed: int = Field(0, ge=0)
    runs_per_task: int = Field(10, ge=1)
    propensity: float | None = Field(None, gt=0, lt=1)
    cost: float = Field(0.01, ge=0)
    by: str | None = None
    estimator: str = "auto"
    cluster: Literal["task", "episode"] = "task"
    shadow: Literal["auto", "off"] = "auto"
    direct_runs_per_task: int = Field(2, ge=1)
    confirm_runs_per_task: int = Field(10, ge=1)
    truth_runs_per_task: int = Field(100, ge=2)
    learner: str = "tree"
    plan: str | None = None  # a plan's file, which then names the policies and makes the choice
    policies: dict[str, str] | None = None  # name -> rule or router file; the world's own list if absent


def read_config(path: Path | None, **overrides: Any) -> StudyConfig:
    settings = {} if path is None else read_toml(path, InputError)
    given = {name: value for name, value in overrides.items() if value is not None}
    try:
        return StudyConfig(**settings | given)
    except ValidationError as invalid:
        fault = invalid.errors()[0]
        key = ".".join(map(str, fault["loc"]))
        message = explained(fault, key, StudyConfig.model_fields)
        raise InputError(message.replace(shown(key), f"--{key}", 1) if key in given else f"{path}: {message}") from None
