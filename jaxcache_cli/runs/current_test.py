"""Which of pytest's tests a process is in. It needs no plugin."""

from __future__ import annotations

import os
import sys
from types import FrameType

from ..settings import TEST_VARIABLE

COLLECTION = "(collection)"
"""Stands for a test while pytest imports the `conftest.py` files and the test modules."""

_COLLECTING = ("perform_collect", "_importconftest")


def current_test(started_in: str | None) -> str:
    """A node id, or nothing. `started_in` is the test that started the whole command, which is none of its own."""
    if (test := os.environ.get(TEST_VARIABLE)) and test != started_in:
        return test.rpartition(" ")[0]  # The phase follows it.
    frame: FrameType | None = sys._getframe() if "_pytest" in sys.modules else None
    while frame:
        if frame.f_code.co_name in _COLLECTING and "/_pytest/" in frame.f_code.co_filename:
            return COLLECTION
        frame = frame.f_back
    return ""
