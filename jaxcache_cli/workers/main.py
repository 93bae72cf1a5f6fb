"""A child process of the user's interpreter that loads or compiles for a command. It speaks lines of JSON.

Whatever crashes or hangs here takes only this process with it.
"""

from __future__ import annotations

import importlib
import json
import os
import sys

from ..encoding import to_json
from ..errors import JaxCacheError

_TASKS = {
    "probe": "tasks.probe",
    "default_options": "tasks.probe",
    "sample": "tasks.probe",
    "load": "tasks.probe",
    "validate": "tasks.warm",
    "warm": "tasks.warm",
    "replay": "tasks.replay",
}


def describe_error(error: BaseException) -> str:
    text = " ".join(str(error).strip().split("\n")[:2])[:400]
    return text if isinstance(error, JaxCacheError) else f"{type(error).__name__}: {text}"


def main() -> None:
    # The user's code may read and print, so the conversation moves to descriptors of its own.
    with os.fdopen(os.dup(0), "rb") as requests, os.fdopen(os.dup(1), "wb", buffering=0) as replies:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        del sys.argv[1:]
        for request in map(json.loads, requests):
            task = request.pop("task")
            try:
                for result in getattr(importlib.import_module(f".{_TASKS[task]}", __package__), task)(**request):
                    replies.write(to_json({"result": result}) + b"\n")
                replies.write(b'{"done":true}\n')
            except (Exception, SystemExit) as error:
                replies.write(to_json({"error": describe_error(error)}) + b"\n")
