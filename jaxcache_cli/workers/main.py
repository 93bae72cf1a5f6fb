"""A worker's side of the conversation. Whatever crashes or hangs here takes only this process with it."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from ..debug import log_swallowed
from ..encoding import to_json
from ..errors import JaxCacheError
from ..schema import fits, from_json
from . import protocol
from .protocol import Order, Reply, Task
from .tasks import load, probe, replay, setting_up, warm
from .tasks.setting_up import SettingError, describe_error

_PERFORMERS: dict[Task[Any, Any], Callable[[Any], Iterator[Any]]] = {
    protocol.PROBE: probe.probe,
    protocol.DEFAULT_OPTIONS: probe.default_options,
    protocol.SAMPLE: load.sample,
    protocol.LOAD: load.load,
    protocol.VALIDATE: warm.validate,
    protocol.WARM: warm.warm,
    protocol.REPLAY: replay.replay,
}


def _perform(order: Order | None) -> Iterator[Any]:
    for task, perform in _PERFORMERS.items():
        if order and task.name == order["task"] and fits(order["arguments"], task.arguments):
            return perform(order["arguments"])
    raise JaxCacheError("a worker got a message that it does not know. Was jaxcache-cli upgraded just now?")


def _replies(line: bytes) -> Iterator[Reply]:
    try:
        for result in _perform(from_json(line, Order)):
            yield {"kind": "result", "result": result}
    except (Exception, SystemExit) as error:
        log_swallowed(error)
        yield {"kind": "bad-setting" if isinstance(error, SettingError) else "error", "message": describe_error(error)}
    else:
        yield {"kind": "done"}


def main() -> None:
    # The user's code may read and print, so the conversation moves to descriptors of its own.
    with os.fdopen(os.dup(0), "rb") as orders, os.fdopen(os.dup(1), "wb", buffering=0) as replies:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        del sys.argv[1:]

        def send(reply: Reply) -> None:
            replies.write(to_json(reply) + b"\n")

        setting_up.listeners.append(send)
        for line in orders:
            for reply in _replies(line):
                send(reply)
