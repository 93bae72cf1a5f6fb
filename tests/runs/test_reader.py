"""Journals stay bounded, and the counters lose nothing as they do."""

import json
import os
import tracemalloc

import pytest

from jaxcache_cli.runs import reader as runs
from jaxcache_cli.runs.context import close_journal
from jaxcache_cli.runs.journal import Journal, run_folder, this_process
from jaxcache_cli.runs.run import Counters
from jaxcache_cli.store.backends.folder import FolderStore

from ..journals import request, write_run
from ..support import make_key


def journal_of(folder, run_id, hits, *, end=True):
    journal = Journal(run_id, {"command": "c", "root": this_process(), "is_root": True, "program": "test"})
    journal.keep_in(folder)
    journal.write({"event": "cache", "directory": folder.place, "spelled": "", "origin": "", "read_only": False})
    for _ in range(hits):
        journal.write({"event": "hit", "key": make_key("jit_f", run_id), "seconds": 2})
    if end:
        journal.write({"event": "end", "status": 0})
    return journal


def test_old_runs_are_rolled_up_but_a_live_one_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(runs, "KEPT_RUNS", 3)
    folder = FolderStore(str(tmp_path))
    journal_of(folder, "live", 1, end=False)
    for number in range(10):
        journal_of(folder, f"run{number}", 5)
        runs.Runs(folder).expire()
    assert [run.id for run in runs.Runs(folder).recent()] == ["run9", "run8", "run7", "live"]
    assert runs.Runs(folder).totals() == Counters(hits=51, seconds_saved=22), "a key saves once in a process"


def test_dying_between_adding_and_deleting_counts_nothing_twice(tmp_path, monkeypatch):
    monkeypatch.setattr(runs, "MAX_BYTES", 1)
    folder = FolderStore(str(tmp_path))
    journal_of(folder, "old", 4)
    journal_of(folder, "new", 1)
    with monkeypatch.context() as fault:
        fault.setattr(folder, "delete", lambda name: False)
        runs.Runs(folder).expire()
    assert runs.Runs(folder).totals().hits == 5
    runs.Runs(folder).expire()
    assert runs.Runs(folder).totals().hits == 5 and runs.Runs(folder).get("old") is None


def test_a_torn_journal_gives_its_whole_lines(tmp_path):
    folder = FolderStore(str(tmp_path))
    journal_of(folder, "torn", 2, end=False)
    with next(tmp_path.rglob("*.jsonl")).open("a") as file:
        file.write('\0\0\0\n[1]\n{"event":"hit"}\n' + json.dumps({"event": "hit", "key": "k", "seconds": 1})[:-3])
    assert runs.Runs(folder).get("torn").counters.hits == 2


def test_any_run_id_is_a_safe_and_distinct_folder():
    ids = ["../../x", "a/b", "a_b", "..", "é" * 500, "job 1"]
    folders = [run_folder(run_id) for run_id in ids]
    assert len(set(folders)) == len(ids)
    assert all(
        os.path.dirname(os.path.normpath(folder)) == ".jaxcache/runs" and len(folder) < 200 for folder in folders
    )


def test_the_finished_children_of_a_live_run_are_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(runs, "KEPT_RUNS", 1)
    folder = FolderStore(str(tmp_path))
    for run_id, root in (("here", this_process()), ("elsewhere", this_process() | {"host": "other"})):
        child = Journal(run_id, {"command": "c", "root": root, "is_root": False, "program": "test"})
        child.keep_in(folder)
        child.write({"event": "end", "status": 0})
    journal_of(folder, "old", 1)
    journal_of(folder, "new", 1)
    runs.Runs(folder).expire()
    assert [run.id for run in runs.Runs(folder).recent()] == ["new", "elsewhere", "here"]


@pytest.mark.parametrize("size", [200_000_000, 50_000_000_000], ids=["zeros", "over-the-limit"])
def test_a_huge_journal_counts_as_damaged_unread_and_takes_no_other_with_it(project, size):
    for run in ("first", "huge", "last"):
        write_run(project, [request("step", 1)], run=run)  # Their order is that of their names.
    [huge] = project.root.glob("xdg/**/huge/*.jsonl")
    os.truncate(huge, size)
    kept = runs.Runs(FolderStore(str(huge.parents[3])))
    tracemalloc.start()
    damaged = {run.id: run.is_damaged for run in kept.every()}
    kept.totals(), kept.expire()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert damaged == {"first": False, "huge": True, "last": False} and peak < 10_000_000
    assert {run.id for run in kept.every()} == {"first", "last"}


@pytest.mark.parametrize(("status", "state", "left_out"), [(0, "done", "some were deselected"), (1, "failed", None)])
def test_a_part_of_a_suite_ends_with_its_own_status(tmp_path, status, state, left_out):
    folder = FolderStore(str(tmp_path))
    command = {"run": "part", "command": "c", "root": this_process(), "reports": str(tmp_path)}
    close_journal(command, journal_of(folder, "part", 1, end=False), status, "some were deselected")
    run = runs.Runs(folder).get("part")
    assert (run.processes[0].end["status"], run.state, run.left_out) == (status, state, left_out)
