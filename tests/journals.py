"""Journals written by hand, for runs that would be slow to make or need exact figures."""

import json
import time

from jaxcache_cli.runs.journal import run_folder

from .support import make_key


def request(name, seconds, *, phase="compile", variant=0, file="/gone/model.py", line=1, kind="own", **more):
    """The lines of one request. It is a hit if it loads."""
    key, outcome = make_key("jit_f", ascii((name, variant))), "hit" if phase == "load" else "miss"
    asked = {"event": outcome, "key": key, "time": 0, "seconds": seconds, "stored": True, "not_stored": None}
    work = {
        "event": "work",
        "function": {"name": name, "kind": kind, "file": str(file), "line": line},
        "thread": 7,
        "spans": [[phase, 0, seconds]],
        "key": key,
        "outcome": outcome,
        "inputs": [["static", "size", str(variant)]],
    }
    return [asked, work | more]


def write_run(project, *processes, run="run", program="train.py"):
    """Each process is a list of requests, which follow each other from the run's start."""
    folder, began = project.root / "xdg" / "jaxcache-cli" / run_folder(run), time.time()
    folder.mkdir(parents=True)
    cache = {"event": "cache", "directory": str(project.cache), "spelled": "cache", "origin": "", "read_only": False}
    for pid, requests in enumerate(processes, 1):
        process, now = {"host": "elsewhere", "pid": pid, "birth": None}, began
        start = {"event": "start", "version": 1, "run": run, "time": began, "user": 0, "process": process}
        lines = [start | {"command": "c", "root": process, "is_root": True, "program": program}, cache]
        for own in requests:
            lines += [line | {"time": now} for line in own]
            now += own[0]["seconds"]
        lines.append({"event": "end", "status": 0})
        (folder / f"{pid:03}-{pid}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return project
