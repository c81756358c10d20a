"""Keeping a review apart from the LangGraph task in which it runs, while letting the reviewer call `interrupt`."""

import hashlib
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from langchain_core.runnables.config import ensure_config, var_child_runnable_config
from langgraph._internal._constants import CONFIG_KEY_SCRATCHPAD, CONFIG_KEY_SEND, CONFIG_KEY_STREAM, RESUME

# A task names its subgraphs' checkpoints by their order. A reviewer's are numbered apart, because it may not run again.
_FIRST_SUBGRAPH = 1_000_000


@contextmanager
def reviewing(key: str, is_repeated: bool) -> Iterator[None]:
    """Run the decision with this key outside the agent's callbacks and streams.

    LangGraph matches answers to a task's interrupts by their order. When a task resumes, a stored verdict is used
    and the reviewer's interrupts are not made again, so the tool's would get the reviewer's answers. Those are
    therefore marked in the checkpoint, and skipped. `is_repeated` says that this run of the task has done so already.
    """
    config = ensure_config()
    settings: dict[str, Any] = {
        name: value for name, value in config["configurable"].items() if name != CONFIG_KEY_STREAM
    }
    scratchpad = settings.get(CONFIG_KEY_SCRATCHPAD)
    asked: list[int] = []  # the positions of the reviewer's interrupts

    def count_interrupt() -> int:
        asked.append(scratchpad.interrupt_counter())  # type: ignore[union-attr]
        return asked[-1]

    if scratchpad:
        subgraphs = itertools.count(_FIRST_SUBGRAPH).__next__
        own = replace(scratchpad, interrupt_counter=count_interrupt, subgraph_counter=subgraphs)
        settings[CONFIG_KEY_SCRATCHPAD] = own
    token = var_child_runnable_config.set({**config, "callbacks": None, "configurable": settings})
    try:
        yield
    finally:
        var_child_runnable_config.reset(token)
    if not (scratchpad and scratchpad.resume):
        return
    mark = f"stepin:reviewed:{hashlib.sha256(key.encode()).hexdigest()}"
    if asked:
        scratchpad.resume[:] = [mark if k in asked else answer for k, answer in enumerate(scratchpad.resume)]
        settings[CONFIG_KEY_SEND]([(RESUME, scratchpad.resume)])
    elif not is_repeated:
        for answer in scratchpad.resume:
            if isinstance(answer, str) and answer == mark:
                scratchpad.interrupt_counter()
