"""What a release stored must open whole in every later one. Never regenerate `data/format-1*`."""

import json
import os
import shutil
import sys

import pytest

from jaxcache_cli import Cache, JaxCacheError
from jaxcache_cli.clock import time
from jaxcache_cli.hooks.direct.jax.jit_call import JittedFunction
from jaxcache_cli.hooks.direct.shortcut import ShortcutBody, manifest_in
from jaxcache_cli.hooks.direct.worth import TraceTimes
from jaxcache_cli.ops.catalog import Catalog
from jaxcache_cli.schema import from_json
from jaxcache_cli.store import usage
from jaxcache_cli.store.backends.folder import FolderStore
from jaxcache_cli.store.local import LocalEntryStore
from jaxcache_cli.store.remote import ReportedUses
from jaxcache_cli.store.sidecars.load_lists import LoadLists
from jaxcache_cli.store.sidecars.shortcuts import Shortcuts, unseal
from jaxcache_cli.store.user import PerCacheStore

from .support import DATA, DAY, backdate, make_key, snapshot

STORED, ADDITIONS = DATA / "format-1", DATA / "format-1-additions"


@pytest.fixture
def stored(project):
    shutil.copytree(STORED / "cache", project.cache)
    return project


def assert_whole(project, *directory):
    result = project.json("verify", "--deep", *directory)
    assert (result["checked"], result["problems"], result["not_checked"]) == (2, [], {})
    summaries = set()
    for key in project.cli("ls", "-q", "--jaxlib", "0.10.2", *directory).printed:
        explained = project.json("explain", key, *directory)
        assert explained["key_verified"]
        summaries.add(explained["components"][0]["summary"])
    assert summaries == {f"step (train.py:7) of params['w']: f32[2], batch['x']: f32[{size}]" for size in (8, 16)}


def test_the_cache_with_its_records_pins_history_and_counters(stored):
    assert_whole(stored)
    [pinned] = [row["key"] for row in stored.json("ls")["entries"] if row["pinned"]]
    stats = stored.json("stats")
    assert (stats["hits"], stats["misses"], [run["run"] for run in stats["runs"]]) == (0, 3, ["third", "second"])
    [miss] = stored.json("why", "-d", "cache")["misses"]
    assert (miss["key"], miss["reason"], miss["cause"]) == (pinned, "evicted", "`jaxcache prune` removed its entry")
    [miss] = stored.json("why", "-d", "cache", "--run", "second")["misses"]
    assert (miss["nearest"], miss["cause"]) == (pinned, "batch['x'] changed from f32[8] to f32[16]")
    stored.cli("prune", "--all")
    assert stored.stored() == [pinned]


def test_order_markers_unserved_misses_and_an_entry_that_was_set_aside(project):
    shutil.copytree(ADDITIONS / "cache", project.cache)
    runs = [run["run"] for run in project.json("why", "-d", "cache", "--list")["runs"]]
    assert runs == ["told", "short", "other-build", "ahead", "first"]
    assert project.json("why", "-d", "cache", "--run", "short")["misses"][0]["reason"] == "load-failed"
    assert project.json("verify", "--deep")["problems"] == []
    assert [project.json("explain", key)["key_verified"] for key in project.stored()] == [True, True]
    [change] = project.json("diff", *project.stored())["changes"]
    assert change["reason"] == "jaxlib-version" and "a" * 12 in change["message"]


def test_a_journal_with_work_in_parts_and_summed_repeats(project):
    shutil.copytree(DATA / "format-1-work/cache", project.cache)
    profile, report = project.json("profile", "-d", "cache"), project.json("why", "-d", "cache")
    rows = {row["function"]: (row["source"], row["traces"], row["hits"], row["misses"]) for row in profile["functions"]}
    assert rows == {"slow": ("train.py:4", 1, 0, 1), "<lambda>": ("train.py:12", 210, 209, 1)}
    assert (report["hits"], report["requests"], [row["test"] for row in profile["tests"]]) == (209, 211, ["test_a"])
    assert [(finding["kind"], finding["count"]) for finding in report["findings"]] == [("retrace", 210)]


def test_a_journal_with_memory_and_a_death_and_a_saved_profile(project):
    shutil.copytree(DATA / "format-1-steps", project.root, dirs_exist_ok=True)
    [death] = project.json("why", "-d", "cache")["interrupted"]
    assert (death["function"], death["step"], death["signal"]) == ("huge", "tracing", 9)
    profile = project.json("profile", "-d", "cache", "--run", "grown", "--against", "profile.json")
    [change] = profile["comparison"]
    assert change["grown_lines"] == [{"source": "train.py:9", "before": 2, "after": 4}]
    assert change["after"]["held_bytes"] > 100_000 and profile["processes"][0]["memory"][-1]["executables"] == 1


def test_a_partial_session_of_pytest(project):
    shutil.copytree(DATA / "format-1-pytest/cache", project.cache)
    report = project.json("why", "-d", "cache")
    assert (report["state"], [miss["test"] for miss in report["misses"]]) == ("done", ["test_a.py::test_one"])
    assert "some tests were deselected" in project.fails("prune", "--unused")


def test_a_job_whose_ranks_had_a_command_each(project):
    shutil.copytree(DATA / "format-1-job", project.root, dirs_exist_ok=True)
    for report in (project.json("why", "-d", "cache"), project.json("why")):
        assert (report["ranks"], report["state"], report["processes"], report["notices"]) == (2, "done", 2, [])
        assert sorted((miss["rank"], miss["stored"]) for miss in report["misses"]) == [(0, False), (1, True)]


def test_a_profile_of_the_first_releases_journal_says_what_it_lacks(stored):
    profile, report = stored.json("profile", "-d", "cache"), stored.json("why", "-d", "cache")
    assert [(row["function"], row["source"], row["misses"]) for row in profile["functions"]] == [("step", None, 1)]
    assert (profile["compile_seconds"], profile["trace_seconds"]) == (report["seconds_compiling"], 0)
    assert "only the compile time is known" in profile["notices"][0]


def test_a_load_list_in_a_cache_and_in_a_bundle(project):
    def listed(place):
        [found] = LoadLists(FolderStore(str(place))).every().values()
        return found

    shutil.copytree(DATA / "format-1-ahead/cache", project.cache)
    stored = listed(project.cache)
    assert project.json("profile", "-d", "cache")["loaded_ahead"] == 1
    assert (stored.path, stored.codec, stored.failures) == ("cache", "zstd", 0)
    assert [(item.key, item.devices, item.is_loadable) for item in stored.items] == [(project.stored()[0], (0,), True)]
    project.cli("unpack", DATA / "format-1-ahead/bundle.tar", "--dir", "new", "--codec", "zlib")
    project.cli("relocate", "--move", "--for", "new", "--codec", "zlib")
    moved = listed(project.root / "new")
    assert moved == listed(project.cache) and moved.has_keys_for("new", "zlib")
    assert [item.key for item in moved.items] == project.stored() != [stored.items[0].key]


def test_a_shortcut_in_a_cache_and_in_a_bundle(project):
    shutil.copytree(DATA / "format-1-direct/cache", project.cache)
    report = project.json("why", "-d", "cache")
    assert (report["direct_hits"], [(each["function"], each["state"]) for each in report["direct"]]) == (
        1,
        [("step", "hit")],
    )
    project.cli("unpack", DATA / "format-1-direct/bundle.tar", "--dir", "new", "--codec", "zlib")
    for place in (project.cache, project.root / "new"):
        shortcuts = Shortcuts(FolderStore(str(place)))
        [name] = shortcuts.every_name()
        body = from_json(unseal(shortcuts.read(name)), ShortcutBody)
        assert (name.stage, [body["outcome"]["key"]]) == ("confirmed", project.stored(place))
        assert manifest_in(body).of_kind("global") == [("global", "__main__", "SCALE")]


def test_a_shortcut_of_version_2_holds_no_string_and_travels(project):
    project.cli("unpack", DATA / "format-2-direct/bundle.tar", "--codec", "zlib")
    project.cli("push", "remote")
    shortcuts = Shortcuts(FolderStore(str(project.root / "remote")))
    [name] = shortcuts.every_name()
    plain = unseal(shortcuts.read(name))
    assert (name.version, [from_json(plain, ShortcutBody)["outcome"]["key"]]) == (2, project.stored())
    assert b'["text",' in plain and b"FAKE" not in plain


def test_the_times_of_traces(tmp_path, monkeypatch):
    monkeypatch.setitem(vars(sys.modules["__main__"]), "__file__", "/srv/example/train.py")
    store = PerCacheStore("/srv/example/cache", str(tmp_path))
    store.write("trace-times.v1", (DATA / "format-1-trace-times/trace-times.v1").read_bytes())
    quick, slow = (JittedFunction(None, None, name, "/srv/example/train.py:9") for name in ("norm", "train_step"))
    assert tuple(TraceTimes(store).if_too_quick(quick, None)) == (0.012, 0.11)
    assert TraceTimes(store).has_slow_calls(slow, None)


def test_what_a_folder_was_told(tmp_path, monkeypatch):
    PerCacheStore("/srv/example/cache", str(tmp_path)).write("told", (ADDITIONS / "told").read_bytes())
    for day, number in ((26, 1), (27, 0)):
        monkeypatch.setattr(time, "gmtime", lambda day=day: time.strptime(f"2026-12-{day}", "%Y-%m-%d"))
        assert len(ReportedUses("/srv/example/cache", "/srv/example/remote", str(tmp_path)).keys()) == number


def test_the_bundle(project):
    result = project.json("unpack", STORED / "bundle.tar", "--codec", "zlib")
    assert (result["entries"], result["rekeyed"], result["skipped"]) == (2, 2, 0)
    assert_whole(project)
    assert sum(row["pinned"] for row in project.json("ls")["entries"]) == 1
    again = project.json("unpack", STORED / "bundle.tar", "--codec", "zlib")
    assert (again["already_present"], again["rekeyed"]) == (2, 0)


def test_usage_notes_in_a_cache_and_in_a_bundle(project, monkeypatch):
    shutil.copytree(DATA / "format-1-projects/cache", project.cache)
    project.cli("unpack", DATA / "format-1-projects/bundle.tar", "--dir", "new", "--codec", "zlib")
    for place in ("cache", "new"):
        rows = project.json("ls", "--by", "project", "--sort", "size", "--dir", place)["projects"]
        assert [(row["project"], row["path"], row["entries"], row["reclaimable_bytes"]) for row in rows] == [
            ("vision", "/srv/example/vision", 3, 0),
            ("speech", "/srv/example/speech", 2, 0),
        ]
    assert project.json("why", "-d", "cache")["project"] == "vision"
    cache = LocalEntryStore(str(project.cache))
    [machine] = {user.machine for user in Catalog(cache).usage.users}
    monkeypatch.setattr(usage, "machine_id", lambda place: machine)
    for key in project.stored():
        os.utime(project.cache / f"{key}-cache", (0, 0))  # The copy must not pass for a use.
    assert list(Catalog(cache).reclaimable(cache.scan()).values()) == ["edited"]


def test_the_remote_and_its_portable_ids(project):
    shutil.copytree(STORED / "remote", project.root / "remote")
    assert project.json("pull", "remote", "--codec", "zstd")["rekeyed"] == 2
    assert_whole(project)
    pushed = project.json("push", "remote")
    assert (pushed["copied"], pushed["already_present"]) == (0, 2)


@pytest.mark.jax
def test_a_newer_directory_is_served_and_left_untouched(project):
    project.program()
    project.hooked()
    (project.cache / ".jaxcache/format").write_text("2\n")
    before = snapshot(project.cache)
    listed = project.cli("ls", "--json")
    assert [row["pinned"] for row in listed.json["entries"]] == [None, None] and "format version 2" in listed.stderr
    for command in (
        ["prune", "--all"],
        ["pin", "step"],
        ["verify", "--fix"],
        ["relocate"],
        ["unpack", STORED / "bundle.tar"],
    ):
        assert "Upgrade jaxcache-cli" in project.fails(*command)
    with pytest.raises(JaxCacheError, match="format version 2"):
        Cache(project.cache).put(make_key("jit_f", 0), b"")
    done = project.hooked()
    assert (done.score, len(done.warnings)) == ((2, 2), 1) and snapshot(project.cache) == before


def test_a_newer_record_or_journal_is_not_damage(stored):
    record = next(stored.cache.glob(".jaxcache/records/*"))
    record.write_bytes(b"jaxcache-record 2 whatever\n")
    backdate(record, DAY)
    assert stored.json("verify", "--deep", "--fix")["problems"] == []
    assert "format version 2" in stored.json("explain", record.name)["note"]
    stored.cli("unpin", "step")
    stored.cli("prune", "--all")
    assert record.exists()
    journal = next(stored.cache.glob(".jaxcache/runs/third/*"))
    journal.write_text(json.dumps({"event": "start", "version": 2}) + "\n")
    assert "format version 2" in stored.fails("why", "-d", "cache")
