"""A cache's copy of a journal is written seldom, and is whole by the time that its run ends."""

import pytest

from jaxcache_cli.runs.journal import Journal, this_process
from jaxcache_cli.runs.reader import Runs
from jaxcache_cli.store.backends.folder import FolderStore

from ..support import COUNT_WRITES, make_key, wait_for, writes_of

ROLE = {"command": "c", "root": this_process(), "is_root": True, "program": "test"}


def use(journal, cache, *, read_only=False):
    journal.turn_to({"event": "cache", "directory": cache.place, "spelled": "", "origin": "", "read_only": read_only})
    journal.copy_to(cache, "run", tidies=True)
    journal.add_request({"event": "hit", "key": make_key("jit_f", cache.place), "seconds": 1})


def test_a_live_process_catches_up_by_itself_and_each_cache_gets_its_own_requests(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxcache_cli.runs.journal.FIRST_DELAY_SECONDS", 0.01)
    journal, caches = Journal("run", ROLE), [FolderStore(str(tmp_path / name)) for name in "ab"]
    for cache in (*caches, caches[0]):
        use(journal, cache)
    use(journal, caches[1], read_only=True)
    wait_for(lambda: [Runs(cache).get("run").counters.hits for cache in caches] == [2, 1])
    assert [Runs(cache).get("run").keys for cache in caches] == [{make_key("jit_f", cache.place)} for cache in caches]


def test_a_process_goes_on_where_its_command_has_completed_its_copy(tmp_path):
    journal, own, cache = Journal("run", ROLE), FolderStore(str(tmp_path / "own")), FolderStore(str(tmp_path / "a"))
    journal.keep_in(own)
    use(journal, cache)
    Runs(own).complete_copies("run", "c", "another")
    assert Runs(cache).get("run").counters.hits == 1
    use(journal, cache)
    journal.close({"event": "end", "status": 0})
    [theirs], [ours] = (tmp_path.glob(f"{name}/.jaxcache/runs/run/*") for name in ("a", "own"))
    assert theirs.read_bytes() == ours.read_bytes()


def test_the_commands_of_a_large_job_count_as_one_of_the_runs_that_are_kept(tmp_path):
    own = FolderStore(str(tmp_path))
    for name in ["earlier", *(f"rank{rank}" for rank in range(150))]:
        journal = Journal(name, ROLE | {"command": name})
        journal.keep_in(own)
        if name != "earlier":
            journal.join({"event": "job", "run": "rank0", "rank": int(name[4:]), "ranks": 150})
        journal.close({"event": "end", "status": 0})
    Runs(own).expire()
    assert [(run.id, len(run.processes)) for run in Runs(own).recent()] == [("rank0", 150), ("earlier", 1)]
    assert [len(read("rank7").processes) for read in (Runs(own).get, Runs(own).whole)] == [1, 150]


@pytest.mark.jax
def test_a_program_appends_to_its_cache_seldom_and_loses_nothing_if_it_dies(project):
    body = """
for size in range(1, 17):
    jax.jit(jnp.sin)(np.ones(size))
if len(sys.argv) == 1:
    os._exit(0)
"""
    project.program(COUNT_WRITES + body, before="import _jaxcache.runs.journal as c; c.FIRST_DELAY_SECONDS = 600")
    written = writes_of(project.hooked("main.py", "orderly"))
    assert [times for name, times in written.items() if name.endswith(".jsonl")] == [2]
    assert written[str(project.cache / ".jaxcache/history/written")] <= 6
    project.hooked()
    assert project.json("prune", "--unused")["removed"] == []
    project.env["XDG_CACHE_HOME"] = project.root / "another-user"
    assert project.json("why", "-d", "cache")["hits"] == 16
