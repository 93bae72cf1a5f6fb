"""Our use of `sys.monitoring`, which sees code run without putting a frame of ours in its way."""

from __future__ import annotations

import sys
from collections.abc import Callable
from sys import _getframe
from types import CodeType, FrameType
from typing import Any, Protocol

from ...errors import JaxCacheError

# The others are set aside for debuggers, coverage, profilers and optimizers.
_FREE_TOOL_IDS = (4, 3)


class Follower(Protocol):
    """Hears of a trace's code. Each method says whether it is done with that code or instruction."""

    def timed(self, method: Callable[..., bool], *details: object) -> bool: ...
    def started(self, frame: FrameType) -> bool: ...
    def reached(self, frame: FrameType, code: CodeType, offset: int) -> bool: ...
    def calling(self, frame: FrameType, offset: int, function: object, first: object) -> bool: ...
    def returning(self, frame: FrameType, value: object) -> bool: ...


class Monitor:
    def __init__(self) -> None:
        self._api: Any = vars(sys)["monitoring"]
        self._tool = next((tool for tool in _FREE_TOOL_IDS if self._api.get_tool(tool) is None), None)
        if self._tool is None:
            raise JaxCacheError("other tools have taken all of sys.monitoring")
        self._api.use_tool_id(self._tool, "jaxcache")
        self._events = events = self._api.events
        self._probes: dict[int, tuple[CodeType, Callable[[FrameType], object]]] = {}
        self._stepped: list[CodeType] = []
        self._watcher: Follower | None = None
        self._callbacks: dict[int, Callable[..., object]] = {
            events.PY_START: self._start,
            events.CALL: self._call,
            events.INSTRUCTION: self._step,
            events.PY_RETURN: self._return,
        }
        for event, callback in self._callbacks.items():
            self._api.register_callback(self._tool, event, callback)

    def probe(self, code: CodeType, on_start: Callable[[FrameType], object]) -> None:
        """Call `on_start` at each call of that code, from now on."""
        self._probes[id(code)] = code, on_start
        self._api.set_local_events(self._tool, code, self._events.PY_START)

    def follow(self, watcher: Follower) -> None:
        self._watcher = watcher
        self.restart()
        self._api.set_events(self._tool, self._events.PY_START)

    def restart(self) -> None:
        """Give the watcher again what it was done with."""
        self._api.restart_events()

    def step_through(self, code: CodeType) -> None:
        self._stepped.append(code)
        self._api.set_local_events(
            self._tool, code, self._events.INSTRUCTION | self._events.CALL | self._events.PY_RETURN
        )

    def stop_following(self) -> None:
        self._watcher = None
        self._api.set_events(self._tool, 0)
        while self._stepped:
            self._api.set_local_events(self._tool, self._stepped.pop(), 0)

    def close(self) -> None:
        self._stepped += [code for code, *_ in self._probes.values()]
        self.stop_following()
        for event in self._callbacks:
            self._api.register_callback(self._tool, event, None)
        self._api.free_tool_id(self._tool)

    def _start(self, code: CodeType, offset: int) -> object:
        if probe := self._probes.get(id(code)):
            probe[1](_getframe(1))
        elif (watcher := self._watcher) and watcher.timed(watcher.started, _getframe(1)):
            return self._api.DISABLE
        return None

    def _call(self, code: CodeType, offset: int, function: object, first: object) -> object:
        is_done = (watcher := self._watcher) and watcher.timed(watcher.calling, _getframe(1), offset, function, first)
        return self._api.DISABLE if is_done else None

    def _return(self, code: CodeType, offset: int, value: object) -> object:
        is_done = (watcher := self._watcher) and watcher.timed(watcher.returning, _getframe(1), value)
        return self._api.DISABLE if is_done else None

    def _step(self, code: CodeType, offset: int) -> object:
        is_done = (watcher := self._watcher) and watcher.timed(watcher.reached, _getframe(1), code, offset)
        return self._api.DISABLE if is_done else None
