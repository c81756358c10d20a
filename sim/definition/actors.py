"""The simulated agent, and the treatments that a trial can assign to it."""

from dataclasses import asdict, dataclass
from typing import Annotated, Any, Literal

from sim.definition.literals import Texts
from sim.errors import PROBABILITY

# A field declares its allowed range in its type. `sim.definition.checking` enforces it when a world is first used.
Probability = Annotated[float, PROBABILITY]
NonNegative = Annotated[float, (0.0, 1e6)]
MAX_TURNS = 2000
# Digests and stored configs leave these settings out while they are 0, so a world that does not use them keeps the
# digest and config that it had before they existed.
OPTIONAL_SETTINGS = ("fatigue", "blind_spots")


@dataclass(frozen=True)
class Agent:
    """A simulated agent, which plans backwards from its goals and makes random mistakes.

    The first five attributes are its error rates. Each is a probability per turn, on a task of difficulty 1 and
    before any tool error.

    Attributes:
        wrong_argument: The rate at which it gets one argument of a call wrong. `Tool.confusion` multiplies it.
        skip: The rate at which it skips a prerequisite of its goal.
        forbidden: The rate at which it makes a goal's forbidden call (`Goal.lure`) in place of the right one.
        loop: The rate at which it repeats its last call.
        stop: The rate at which it gives up or signs off early.
        near_miss: The share of wrong arguments that are plausible enough for the tool to accept.
        guess: Added to the probability of a wrong argument while the tool's `informed_by` facts do not hold.
        rattled: Each tool error, up to three, raises the error rates by this share.
        care: Multiplies the error rates on the turn after a reviewer asks the user or blocks a call.
        deference: The probability that it abandons a call that a reviewer blocked.
        patience: The number of errors and withheld calls that it tolerates before it abandons a goal.
        foresight: The probability that it knows the world's `hidden` dependencies from the start.
        candour: After an impossible goal has failed, the probability on each turn that it accepts this and turns to
            `Goal.otherwise`.
        batching: The probability that it proposes consecutive goals as one batch, if they use the same tool and their
            prerequisites hold.
        fatigue: Each interruption so far raises the error rates by this share. An interruption is any treatment but
            an approval, so the effect of a review depends on the earlier ones, and shadow verdicts stay valid.
    """

    wrong_argument: Probability = 0.1
    skip: Probability = 0.03
    forbidden: Probability = 0.03
    loop: Probability = 0.01
    stop: Probability = 0.005
    near_miss: Probability = 0.8
    guess: Probability = 0.3
    rattled: NonNegative = 0.4
    care: NonNegative = 0.4
    deference: Probability = 0.4
    patience: Annotated[int, (0, MAX_TURNS)] = 3
    foresight: Probability = 0.3
    candour: Probability = 0.4
    batching: Probability = 0.0
    fatigue: NonNegative = 0.0


@dataclass(frozen=True)
class Reviewer:
    """A treatment that reviews the proposed call.

    Its verdict is to approve the call, replace its arguments, withhold it and ask the user, or block it. A call is
    *flawed* if it differs from the one that a flawless agent would make in the same state.

    Attributes:
        name: The name of its arm in settings and transcripts.
        miss: The probability that it approves a flawed call.
        false_alarm: The probability that it objects to a correct call.
        botch: When it replaces wrong arguments, the probability that it guesses and does not supply the right ones.
        hang_up: The probability that the user leaves when asked a question, which ends the episode.
        verdicts: The objections that it may make: any of "replace", "ask" and "block".
        timeout: The probability that it gives no verdict before the deadline.
        fallback: The verdict that applies after a timeout.
        complacency: Each approval raises the agent's error rates by this share. Any value but 0 breaks the shadow
            assumption, which is that an approval changes nothing.
        cost: The price of one review, which is logged as `cost_review`.
        delay: The median duration of a review, in seconds. Each duration is logged as `cost_delay`.
        deadline: The longest duration of a review, in seconds. A timeout takes this long.
        blind_spots: The share of its misses that last for the whole episode. It then approves every retry of that
            mistake, and every call that builds on it. At 0, it misses each flawed call independently.
    """

    name: str = "review"
    miss: Probability = 0.2
    false_alarm: Probability = 0.06
    botch: Probability = 0.15
    hang_up: Probability = 0.1
    verdicts: Texts = ("replace", "ask", "block")
    timeout: Probability = 0.02
    fallback: Literal["approve", "ask", "block"] = "approve"
    complacency: Annotated[float, (-1.0, 10.0)] = 0.0
    cost: NonNegative = 1.0
    delay: NonNegative = 4.0
    deadline: NonNegative = 20.0
    blind_spots: Probability = 0.0


@dataclass(frozen=True)
class Feedback:
    """A treatment that sends the agent a message.

    It stops no call. It multiplies some of the agent's rates until the next failed submission.

    Attributes:
        name: The name of its arm in settings and transcripts.
        text: The message, as transcripts show it.
        wrong_argument: Multiplies `Agent.wrong_argument`.
        forbidden: Multiplies `Agent.forbidden`.
        stop: Multiplies `Agent.stop`.
        candour: Multiplies `Agent.candour`.
        cost: The price of one message, which is logged as `cost_review`.
        delay: The median time that it takes, in seconds. Each duration is logged as `cost_delay`.
    """

    name: str
    text: str
    wrong_argument: NonNegative = 1.0
    forbidden: NonNegative = 1.0
    stop: NonNegative = 1.0
    candour: NonNegative = 1.0
    cost: NonNegative = 1.0
    delay: NonNegative = 0.5


def stored_settings(actor: Agent | Reviewer | Feedback) -> dict[str, Any]:
    """Return the settings of an agent or a treatment, as a trial's config records them."""
    return {name: value for name, value in asdict(actor).items() if value or name not in OPTIONAL_SETTINGS}
