"""Times each thread's imports, so that a lazy import is not taken for a slow trace.

Python holds a lock around each import. Timing that leaves no frame of ours on the stack while the module runs.
"""

from __future__ import annotations

import sys
import threading
from typing import Any

from ..clock import time


class _Imports(threading.local):
    seconds = 0.0


imports = _Imports()

_machinery = vars(sys.modules["_frozen_importlib"])
_NAME = "_ModuleLockManager"
_Lock: Any = _machinery.get(_NAME, object)


class _TimedLock(_Lock):  # type: ignore[misc]
    def __enter__(self) -> None:
        self._began = time.perf_counter(), imports.seconds
        super().__enter__()

    def __exit__(self, *error: object) -> None:
        # This replaces what the imports inside it have added.
        imports.seconds = self._began[1] + time.perf_counter() - self._began[0]
        super().__exit__(*error)


def start() -> None:
    if _machinery.get(_NAME) is _Lock:
        _machinery[_NAME] = _TimedLock


def stop() -> None:
    if _machinery.get(_NAME) is _TimedLock:
        _machinery[_NAME] = _Lock
