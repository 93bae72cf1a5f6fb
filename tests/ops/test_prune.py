import fcntl
import os
import re
import shutil
import sys
import time

import pytest

from jaxcache_cli.ops.prune import Criteria, execute, make_plan, preview
from jaxcache_cli.store.local import LocalEntryStore
from jaxcache_cli.units import format_size

from ..cli.test_ls import with_seconds
from ..support import DAY, JAXCACHE, as_user, backdate, finish, footprint, make_key, sample_bytes, snapshot

SIZE = len(sample_bytes()) + 8


def add_record(project, key, size):
    (project.cache / ".jaxcache/records").mkdir(parents=True, exist_ok=True)
    (project.cache / ".jaxcache/records" / key).write_bytes(bytes(size))


def test_the_least_recently_used_go_with_their_companions(project):
    keys = [project.add(age=age * DAY) for age in (4, 3, 2, 1)]
    add_record(project, keys[0], 1000)
    add_record(project, keys[3], 1000)
    add_record(project, make_key("jit_gone", 0), 500)
    before = snapshot(project.cache)
    plan = project.json("prune", "--max-size", 3 * SIZE, "--dry-run")
    assert snapshot(project.cache) == before
    done = project.json("prune", "--max-size", 3 * SIZE)
    assert done == plan | {"dry_run": False}
    assert (done["removed"], done["freed_bytes"]) == (keys[:2], 2 * SIZE + 1500)
    assert done["remaining_bytes"] == footprint(project.cache) == 2 * SIZE + 1000


def test_stats_ls_and_prune_agree_on_sizes(project):
    key, _ = project.add("jit_recorded"), project.add("jit_bare", atime=False)
    add_record(project, key, 3000)
    add_record(project, make_key("jit_gone", 0), 500)
    project.write("cache/notes/deep/down", "x" * 20_000)
    (project.cache / "link").symlink_to(project.root)
    stats, counted = project.json("stats"), footprint(project.cache)
    assert (stats["size_bytes"], stats["counted_bytes"]) == (2 * len(sample_bytes()), counted)
    assert stats["total_bytes"] == counted + 20_000
    some = project.json("stats", "--module", "recorded")
    assert (some["counted_bytes"], some["total_bytes"]) == (SIZE + 3000, stats["total_bytes"])
    shown = dict(re.findall(r"^(Size|Counted|Total) +(\S+ kB)", project.cli("stats").stdout, re.MULTILINE))
    assert project.cli("ls").printed[-1] == f"2 entries, {shown['Size']}"
    assert project.cli("ls", "-l").printed[-1] == f"2 entries, {shown['Size']} ({shown['Counted']} counted)"
    assert project.json("prune", "--all", "--dry-run")["freed_bytes"] == counted
    pruned = project.cli("prune", "--all").stdout
    assert f"freeing {shown['Counted']} counted" in pruned and "0 entries, 0 B counted" in pruned
    assert f"{format_size(project.json('stats')['total_bytes'])} total" in pruned


def test_the_total_is_unknown_if_a_folder_cannot_be_read(project):
    project.add()
    (project.cache / "lost+found").mkdir(0)
    prefix = [as_user(0)[0], "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []
    stats = project.execute([*prefix, *JAXCACHE, "stats", "--json"]).json
    assert (stats["counted_bytes"], stats["total_bytes"]) == (SIZE, None)
    assert "Total        unknown" in project.execute([*prefix, *JAXCACHE, "stats"]).stdout
    (project.cache / "lost+found").rmdir()


def test_pins_stay_and_an_unmet_limit_exits_1(project):
    pinned, other = project.add(age=DAY), project.add()
    project.cli("pin", pinned)
    assert [row["pinned"] for row in project.json("ls")["entries"]] == [False, True]
    assert project.json("prune", "--max-size", "0", status=1)["removed"] == [other]
    assert "1 pinned entry stayed" in project.cli("prune", pinned).stderr
    assert project.json("prune", "--all")["removed"] == []
    project.cli("unpin", pinned)
    assert project.json("prune", "--all")["removed"] == [pinned]


def test_selectors_scope_a_limit_and_age_goes_first(project):
    ancient = project.add("jit_other", age=90 * DAY)
    old, middle, new = (project.add("jit_step", age=age * DAY) for age in (40, 2, 1))
    done = project.json("prune", "--module", "step", "--older-than", "30d", "--max-size", f"{SIZE}B")
    assert done["removed"] == [old, middle] and project.stored() == sorted([ancient, new])
    assert project.json("prune", "--module", "other")["removed"] == [ancient]


def test_the_value_policy_keeps_what_saves_most_per_byte_lately(project):
    project.add("jit_slow", with_seconds(600), age=2 * DAY)
    cheap = project.add("jit_cheap", with_seconds(1))
    bulky = project.add("jit_bulky", with_seconds(5, padding=100_000))
    stale = project.add("jit_stale", with_seconds(600), age=200 * DAY)
    plan = project.json("prune", "--max-size", "6k", "--policy", "value")
    assert plan["removed"] == [stale, bulky, cheap] and plan["compile_seconds"] == 606


def test_it_says_where_only_the_write_time_is_known(project):
    project.add(age=DAY)
    assert "write time" not in project.cli("prune", "-n", "--older-than", "1h").stderr
    project.add(age=DAY, atime=False)
    assert "For 1 of them only the write time is known" in project.cli("prune", "-n", "--older-than", "1h").stderr


def test_only_what_is_recognised_is_removed(project):
    key, outside = project.add(), project.root / "outside"
    outside.mkdir()
    for name in (key, make_key("jit_orphan", 0), "target"):
        (outside / name).write_text("precious")
    for name in (
        "notes-cache",
        "x-atime",
        f"blob-{'b' * 64}",
        "xla_gpu_kernel_cache_file",
        "xla_gpu_per_fusion_autotune_cache_dir/a/b",
    ):
        project.write(f"cache/{name}", "x" * 1000)
    (project.cache / f"{make_key('jit_link', 0)}-cache").symlink_to(outside / "target")
    (project.cache / ".jaxcache").mkdir()
    (project.cache / ".jaxcache/records").symlink_to(outside)
    before = set(os.listdir(project.cache))
    done = project.json("prune", "--all")
    assert (done["removed"], done["xla_cache_bytes"]) == ([key], 2000)
    project.cli("verify", "--fix")
    assert before - set(os.listdir(project.cache)) == {f"{key}-cache", f"{key}-atime"} and len(os.listdir(outside)) == 3


def test_bad_usage_removes_nothing(project):
    key = project.add()
    other = project.write(f"elsewhere/{key}-cache", "")
    assert "say what to prune" in project.fails("prune")
    assert "no unit" in project.fails("prune", "--max-size", "500")
    assert "no entry" in project.fails("prune", key, "misspelt")
    assert "not in" in project.fails("prune", other)
    assert project.stored() == [key]


def test_it_deletes_only_under_jaxs_lock(project):
    key = project.add()
    with open(project.cache / ".lockfile", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        waiting = project.start([*JAXCACHE, "prune", "--all"])
        with pytest.raises(Exception, match="timed out"):
            waiting.wait(1.5)
        assert project.stored() == [key]
    finish(waiting)
    assert project.stored() == []


def test_what_is_used_or_vanishes_after_the_plan_is_not_counted_as_freed(project):
    used, vanished, idle = (project.add(age=DAY) for _ in range(3))
    cache = LocalEntryStore(str(project.cache))
    plan = make_plan(cache, Criteria(max_size=0))
    assert (preview(plan).removed, preview(plan).freed_bytes) == ([used, vanished, idle], 3 * SIZE)
    cache.note_use(used, time.time_ns())
    (project.cache / f"{vanished}-cache").unlink()
    result = execute(cache, plan)
    assert (result.removed, result.freed_bytes, result.remaining_bytes, result.limit_met) == ([idle], SIZE, SIZE, False)


def test_a_share_of_what_is_selected(project):
    keys = [project.add(age=age * DAY) for age in (4, 3, 2, 1)]
    others = [project.add("jit_other", age=age * DAY) for age in (9, 8)]
    assert project.json("prune", "--max-size", "50%", "-n")["removed"] == [*others, keys[0]]
    assert project.json("prune", "--max-size", " 50.0 %", "--module", "f", "-n")["removed"] == keys[:2]
    assert project.json("prune", "--max-size", "100%")["removed"] == []
    for bad in ("101%", "-5%", "%", "5G%", "nan%"):
        assert "is not a share" in project.fails("prune", f"--max-size={bad}")


@pytest.mark.jax
def test_history_and_journals_are_cut_in_proportion_and_the_last_run_is_still_explained(project):
    def uncounted():
        paths = (path for name in ("history", "runs") for path in (project.cache / ".jaxcache" / name).rglob("*"))
        return sum(path.stat().st_size for path in paths if path.is_file())

    project.program("jax.jit(lambda x: x + 1)(np.ones(int(sys.argv[1]), 'f4'))")
    for size in (4, 4, 5):
        project.hooked("main.py", size)
    first, second, last = sorted((project.cache / ".jaxcache/runs").iterdir(), key=lambda run: min(os.listdir(run)))
    with open(min(first.iterdir()), "a") as journal:
        journal.writelines(['{"event":"later"}' + " " * 1000 + "\n"] * 1000)
    notes = [project.write(f"cache/.jaxcache/history/functions/{'a' * 16}/{n:064x}", "x" * 100_000) for n in range(40)]
    for age, note in enumerate(notes):
        backdate(project.root / note, -1 if age < 35 else age * DAY)
    project.write("cache/.jaxcache/history/removed", f"{'0' * 16} prune 1.000\n" * 50_000)
    misses, counters, before = (
        project.json("why", "-d", "cache")["misses"],
        project.json("stats")["misses"],
        uncounted(),
    )
    project.cli("prune", "--max-size", "70M")
    project.cli("prune", "--max-size", "1M", "-n")
    assert uncounted() == before
    project.cli("prune", "--max-size", "50M")
    assert uncounted() <= 5_000_000 and second.exists() and not first.exists()
    assert [(project.root / note).exists() for note in notes] == [True] * 35 + [False] * 5
    project.cli("prune", "--max-size", "0")
    assert 1_800_000 < uncounted() <= 2_000_000 and list((project.cache / ".jaxcache/runs").iterdir()) == [last]
    assert project.json("why", "-d", "cache")["misses"] == misses and misses[0]["reason"] == "signature"
    assert project.json("stats")["misses"] == counters


@pytest.mark.jax
def test_an_entry_whose_note_was_pruned_still_explains_the_next_miss(project):
    project.hooked(project.program("jax.jit(lambda x: x + 1)(np.ones(int(sys.argv[1]), 'f4'))"), 4)
    shutil.rmtree(project.cache / ".jaxcache/history")
    assert [miss["reason"] for miss in project.hooked("main.py", 5).report["misses"]] == ["signature"]


def test_a_large_cache_is_summed_the_same_on_two_cores(project):
    add_record(project, project.add(), 3000)
    add_record(project, make_key("jit_gone", 0), 500)
    forking = "from jaxcache_cli.store import parallel; parallel._MEANWHILE_FROM_ENTRIES = 0"
    command = [sys.executable, "-c", f"{forking}\nfrom jaxcache_cli.cli.main import main; main()", "stats", "--json"]
    assert project.execute(command).json == project.json("stats")
