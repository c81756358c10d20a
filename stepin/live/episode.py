"""`Episode`: all that an agent or an adapter uses of a trial, or of `branch`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, Self

from ope.errors import InputError
from stepin.live.calls import Call, Features
from stepin.live.decision import Decision
from stepin.live.design import Design
from stepin.live.outcomes import outcome_columns
from stepin.live.remembering import Costs
from stepin.live.reviewing import Pauses

Calls = Call | Sequence[Call]
MAX_RESULT_CHARACTERS = 20_000
RUNNING_PATH: ContextVar["Episode | None"] = ContextVar("path", default=None)  # the one that `branch` is playing here


class Episode(ABC):
    """One run of an agent on a task. Make one with `Trial.episode`.

    Inside its `with` block, adapters and decorated tools send their calls to this episode. If the block raises, the
    episode is recorded as crashed. `stepin.branch` gives its agent an episode with the same methods.

    Attributes:
        replays: Whether it belongs to `stepin.branch`, so that an adapter must `remember` the model's replies.
    """

    replays: bool = False

    def __init__(self, design: Design, task: Any) -> None:
        self._design, self._task = design, task

    @property
    @abstractmethod
    def id(self) -> str:
        """The id that the episode was given, or a random one. `Trial.finish` takes it."""

    @property
    @abstractmethod
    def attempt(self) -> int | None:
        """Which run of its id this is, counting from 1. It may be None if the file could not be written."""

    @property
    def task(self) -> Any:
        """What the agent is to work on, as it was given to `Trial.episode` or among the `tasks` of `stepin.branch`."""
        return self._task

    @property
    def verdicts(self) -> tuple[str, ...]:
        """The verdicts that a reviewer may give."""
        return self._design.panel.verdicts

    def remember(self, make: Callable[[], Any], costs: Costs = None, *, key: str | None = None) -> Any:
        """Make a value once, and give it back whenever `stepin.branch` replays the run. A live trial only makes it.

        Use it for a model's reply, a simulated user's, and anything else that would differ from one run to the next.

        Args:
            make: A function of no arguments that returns JSON data. If it returns an awaitable, so does this method.
            costs: What the value cost, such as `{"money": 0.002}`, or a function from the value to that. Under `branch`
                it counts towards `max_spend`, and becomes the log's `cost_agent_money`.
            key: Names the asker, if several run side by side. Each key's values are replayed in their own order.

        Returns:
            The value.
        """
        return make()

    @abstractmethod
    def decide(
        self,
        call: Calls,
        features: Features | None = None,
        *,
        key: object = None,
        context: Any = None,
        refusal: str | None = None,
        pauses: Pauses = (),
    ) -> Decision:
        """Decide whether a proposed call is reviewed, and return what the agent should do.

        The barrier is applied first. Then an arm is drawn and written to disk, and only then is a reviewer asked.

        Args:
            call: The proposed call. A list of calls is a batch, which gets one draw and one verdict.
            features: Numbers or text that describe the call, for policies and analyses to use.
            key: Identifies a call that may be retried. A key that this episode has seen returns the stored arm and
                verdict, in any process.
            context: Anything else that the reviewer should see, such as the conversation.
            refusal: The message of your own approver, if it has refused the call. It is logged as the barrier's is.
            pauses: The types of exception with which a reviewer may suspend the run. They are raised, and are not
                failed reviews. Give a `key` too, so that the call keeps its arm when the run resumes.

        Returns:
            The decision. Run its `call`, or give the agent its `message` if `call` is None.

        Raises:
            LogWriteError: If the file cannot be written, and the trial's `on_log_failure` is "raise".

        Examples:
            >>> import stepin
            >>> def reviewer(request):
            ...     return stepin.Verdict("replace", arguments={"amount": 100})
            >>> with stepin.Trial("decide.db", reviewer, propensity=1.0) as trial, trial.episode() as episode:
            ...     episode.decide(stepin.Call("refund", {"amount": 140}), features={"write": 1}).call
            Call(tool='refund', arguments={'amount': 100})
        """

    @abstractmethod
    async def adecide(
        self,
        call: Calls,
        features: Features | None = None,
        *,
        key: object = None,
        context: Any = None,
        refusal: str | None = None,
        pauses: Pauses = (),
    ) -> Decision:
        """Do the same as `decide`, without blocking the event loop.

        Args:
            call: The proposed call, or a list of calls that form a batch.
            features: Numbers or text that describe the call.
            key: Identifies a call that may be retried.
            context: Anything else that the reviewer should see.
            refusal: The message of your own approver, if it has refused the call.
            pauses: The types of exception with which a reviewer may suspend the run.

        Returns:
            The decision. If the task is cancelled, the row stays in its arm and its review is logged as cancelled.
        """

    @abstractmethod
    def finish(self, outcome: float | None = None, **outcomes: float | None) -> bool:
        """Record the episode's outcomes. If they are unknown, do not call this.

        Args:
            outcome: The main outcome. Higher is taken to be better, unless the trial's `lower_is_better` names it.
            **outcomes: Other outcomes. For example, `safe=1` becomes the column `outcome_safe`.

        Returns:
            True once the outcomes are on disk. False if the file could not be written, and the trial's
            `on_log_failure` is not "raise".
        """

    @abstractmethod
    async def afinish(self, outcome: float | None = None, **outcomes: float | None) -> bool:
        """Do the same as `finish`, without blocking the event loop.

        Args:
            outcome: The main outcome.
            **outcomes: Other outcomes.

        Returns:
            Whether the outcomes are on disk.
        """

    @abstractmethod
    def close(self, crashed: bool = False) -> None:
        """Record that this process no longer runs the episode. The end of its `with` block does this.

        The episode can still be given an outcome, or be reopened.

        Args:
            crashed: Whether the agent failed. If so, the episode has the trial's `crash_outcome` until it has its own.
        """

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self.close(crashed=error_type is not None)

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *error: object) -> None:
        self.__exit__(*error)


def checked_outcomes(outcome: float | None, others: dict[str, float | None]) -> dict[str, float]:
    if not (columns := outcome_columns(outcome, **others)):
        raise InputError("finish needs an outcome, as in finish(outcome=1.0). If it is unknown, do not call it.")
    return columns
