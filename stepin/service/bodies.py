"""The requests and answers of the decision service. FastAPI makes its OpenAPI description from these."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StrictBool, StrictFloat, model_validator

from stepin.live.remote import Name
from stepin.serving import Body, Label

Count = Annotated[int, Field(ge=0, lt=2**31, strict=True)]
Number = StrictFloat | StrictBool  # Text such as "1" is refused, as it is in Python.
Task = Annotated[str | None, Field(max_length=10_000, description="Episodes of one task are a cluster.")]


class _OfEpisode(Body):
    episode: Label = Field(description="The episode's id, which the client chooses.")
    attempt: Count | None = Field(None, description="Which run of this id. Default: the latest.")

    @property
    def name(self) -> Name:
        return Name(self.episode, self.attempt, getattr(self, "task", None))


class ToolCall(Body):
    """A call that an agent proposes."""

    tool: Label
    arguments: dict[str, Any] = Field({})


class Decide(_OfEpisode, ToolCall):
    """A call to decide. The first for an episode starts it."""

    task: Task = None
    key: Annotated[str | None, Field(max_length=1000)] = Field(
        None, description="Identifies the call within its episode, so that a retry gets the same answer."
    )
    features: dict[str, Any] | None = None
    context: Any = Field(None, description="Anything else that the reviewer should see.")
    more_calls: list[ToolCall] = Field([], description="Further calls of the same batch, which share the decision.")
    refusal: str | None = Field(
        None, min_length=1, description="The message of your own approver, if it has refused the call."
    )


class Decided(BaseModel):
    """Run the call with `arguments` if `run` is true. Otherwise give the agent `message` as the tool's result."""

    step: int | None = Field(description="For /v1/record. It is null only if the file could not be written.")
    arm: int = Field(description="0 for control, and k for the k-th reviewer.")
    propensity: float = Field(description="The probability that the call would be reviewed.")
    run: bool
    arguments: dict[str, Any] | None = Field(description="Null if the call is withheld.")
    message: str | None
    more_arguments: list[dict[str, Any]] = Field(description="Those of `more_calls`.")
    verdict: Literal["approve", "replace", "ask", "block"] | None
    arm_name: str | None
    eligible: bool
    reason: str = Field(description="Why the call was or was not randomized.")


class Record(_OfEpisode):
    """What a call gave. The first is kept, unless it was an error and a retry succeeded."""

    step: Count
    result: Any = None
    error: Any = Field(False, description="True, or the error's text, if the call failed.")
    proximal: Number | None = None


class Recorded(BaseModel):
    recorded: bool = Field(description="False if the step has a result already, which is kept.")


class _Outcomes(_OfEpisode):
    outcome: Number | None = None
    outcomes: dict[Label, Number | None] | None = Field(None, description='{"safe": 1} becomes outcome_safe.')
    task: Task = None

    @model_validator(mode="after")
    def _has_one_main_outcome(self) -> Self:
        if self.outcome is not None and (self.outcomes or {}).get("outcome", self.outcome) != self.outcome:
            raise ValueError("outcome is given twice, with different values")
        return self


class Finish(_Outcomes):
    """The end of an episode. Outcomes may be left out, and sent later. An unknown id is an episode with no calls."""

    crashed: bool = Field(False, description="Whether the trial's crash_outcome applies.")
    unlogged: Count = Field(0, description="How many of its calls ran, or were withheld, without a decision.")


class Ended(BaseModel):
    recorded: bool = Field(description="Whether any outcome was new.")
    added: bool = Field(description="Whether the episode was unknown, and so was added with no calls.")


class LateOutcome(_Outcomes):
    place: Annotated[str | None, Field(max_length=1000)] = Field(None, description="Names the row in an error.")


class LateOutcomes(Body):
    """Outcomes that are stored all together, or not at all."""

    rows: list[LateOutcome]
    add_unknown: bool = Field(False, description="Whether an unknown id is an episode with no calls, or an error.")


class Counts(BaseModel):
    recorded: int
    unchanged: int
    empty: int
    added: int


class Health(BaseModel):
    status: Literal["ok"] = "ok"
    phase: str
    fallback: Literal["approve", "block"]
    timeout: float | None = Field(description="The seconds that a review may take.")


class Refusal(BaseModel):
    detail: str = Field(description="The cause, and what to change.")


class HookEvent(BaseModel):
    """A coding agent's own hook event. Its other fields are ignored."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    session_id: Label
    hook_event_name: str | None = Field(None, description="Default: the event before a tool call.")
    tool_name: Label | None = None
    tool_input: Any = None
    tool_use_id: str | None = None
    tool_response: Any = None
    error: Any = None
    agent_id: str | None = None
    prompt: Any = None
    cwd: Any = None
    stepin_key: str | None = Field(None, description="Added by stepin's client, for an agent that has no call ids.")
    stepin_outcomes: dict[Label, Number] = Field({}, description="Added by stepin's client at SessionEnd.")
    stepin_calls_run: list[str] = Field([], description="Added likewise: the ids of calls that are known to have run.")
