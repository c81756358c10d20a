"""What one run of the agent remembers. A value that the path has is replayed, and any other is made and stored."""

import asyncio
import inspect
import json
import sys
import threading
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Container, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from ope.errors import InputError
from ope.log.live.paths import Path, Record
from stepin.branching.divergence import Diverged
from stepin.branching.tape import Tape
from stepin.live.meter import METER, Meter
from stepin.live.remembering import Costs, as_json, costs_of

# A value is named by its key and its number under that key. With no key of the user's, the key is None in the agent's
# own thread or task, and `ASIDE` in any other, so that the two cannot take each other's values.
Name = tuple[str | None, int]
ASIDE = ""

_CANCEL_MARGIN = 5.0  # seconds
_MAKING: ContextVar[tuple["Values", Name] | None] = ContextVar("the value that is being made", default=None)


class Values:
    """A failure to make a value is remembered too, because the agent may have caught it and gone on without.

    `stop` is called with an error that must end the path even if the agent catches it.

    Attributes:
        to_replay: The path's values that this run has not yet asked for.
    """

    def __init__(self, tape: Tape, path: Path, stop: Callable[[Exception], None]) -> None:
        self._tape, self._path, self._stop = tape, path, stop
        self.to_replay = set(path.values)
        self._asked: Counter[str | None] = Counter()  # by key
        self._failures: list[Record] = []  # not yet stored
        self._inner_costs: dict[Name, Counter[str]] = {}  # of the values that were made within each
        self._lock = threading.RLock()

    @property
    def has_own_to_replay(self) -> bool:
        """Whether any of `to_replay` belongs to the agent's own thread or task, and has no key."""
        with self._lock:
            return any(key is None for key, _ in self.to_replay)

    def remember(self, make: Callable[[], Any], costs: Costs, key: str | None, check_new: Callable[[], None]) -> Any:
        """Return the next value under this key. `check_new` is called before a new one is paid for."""
        if (outer := _MAKING.get()) and outer[0] is self:  # It is a part of another, whose replay will not ask for it.
            return _inner(make(), costs, self._inner_costs.setdefault(outer[1], Counter()))
        with self._lock:
            name = key, self._asked[key]
            self._asked[key] += 1
            self.to_replay.discard(name)
        if stored := self._path.values.get(name):
            return self._replay_later(name, stored) if stored["awaited"] else self._replay(name, stored)
        check_new()
        meter = Meter()
        with self._making(name, meter, awaited=False):
            made = make()
        return (
            self._await(name, made, costs, meter) if inspect.isawaitable(made) else self._keep(name, made, costs, meter)
        )

    def store_failures(self, keys: Container[str | None] | None = None) -> None:
        """Store the failures that the run has gone on from: all of them, or those under these keys.

        A failure that ends the run is not stored, so that resuming tries it again.
        """
        with self._lock:
            for failure in [each for each in self._failures if keys is None or each["key"] in keys]:
                self._failures.remove(failure)
                self._tape.add(self._path.number, "value", failure)

    def _replay(self, name: Name, stored: Record) -> Any:
        if "raised" in stored:
            raise self._tape.errors.get((stored["path"], *name)) or _error_like(**stored["raised"])
        return json.loads(stored["value"])  # The agent gets a copy of its own, which it may change.

    async def _replay_later(self, name: Name, stored: Record) -> Any:
        if "cancelled_after" not in stored:
            return self._replay(name, stored)
        await asyncio.sleep(stored["cancelled_after"] + _CANCEL_MARGIN)  # The agent's own timeout should end this.
        self._stop(error := Diverged.at(stored["step"], "gave up waiting for a value", "did not"))
        raise error

    @contextmanager
    def _making(self, name: Name, meter: Meter, awaited: bool) -> Iterator[None]:
        start, metering, making = time.monotonic(), METER.set(meter), _MAKING.set((self, name))
        try:
            yield
        except (Exception, asyncio.CancelledError) as cause:
            event = self._event(name, awaited, meter.costs) | {"path": self._path.number}
            if isinstance(cause, Exception):
                self._tape.errors[self._path.number, *name] = cause
                kind = type(cause)
                event["raised"] = {"module": kind.__module__, "name": kind.__name__, "message": str(cause)}
            else:
                event["cancelled_after"] = time.monotonic() - start
            self._failures.append(event)
            raise
        finally:
            METER.reset(metering)
            _MAKING.reset(making)

    async def _await(self, name: Name, making: Awaitable[Any], costs: Costs, meter: Meter) -> Any:
        with self._making(name, meter, awaited=True):
            made = await making
        return self._keep(name, made, costs, meter, awaited=True)

    def _keep(self, name: Name, made: Any, costs: Costs, meter: Meter, awaited: bool = False) -> Any:
        """It has been paid for, so it is stored even if the path has failed meanwhile."""
        try:
            event = self._event(name, awaited, meter.costs | costs_of(made, costs)) | {"value": as_json(made)}
            self.store_failures([name[0]])
            self._tape.add(self._path.number, "value", event, save=True)
        except InputError as cause:
            self._stop(cause)
            raise
        return json.loads(event["value"])

    def _event(self, name: Name, awaited: bool, costs: dict[str, float]) -> Record:
        (total := Counter(costs)).update(self._inner_costs.pop(name, {}))
        return {"key": name[0], "number": name[1], "awaited": awaited, "step": len(self._path.calls), "costs": total}


def _inner(made: Any, costs: Costs, total: Counter[str]) -> Any:
    """Return a value that is made within another, and add its costs to that one's."""

    def counted(value: Any) -> Any:
        total.update(costs_of(value, costs))
        return value

    async def awaited() -> Any:
        return counted(await made)

    return awaited() if inspect.isawaitable(made) else counted(made)


def _error_like(module: str, name: str, message: str) -> Exception:
    """Stand in for an error that an earlier process raised. Nothing is imported, and no constructor is run."""
    kind = vars(sys.modules[module]).get(name) if module in sys.modules else None
    error: Exception = RuntimeError()
    if isinstance(kind, type) and issubclass(kind, Exception):
        with suppress(TypeError):  # A few, such as ExceptionGroup, cannot be made without their arguments.
            error = kind.__new__(kind)
    error.args = (message,)
    return error
