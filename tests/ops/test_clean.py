import fcntl
import os
import shutil

import pytest

from jaxcache_cli.ops import clean
from jaxcache_cli.store.local import LocalEntryStore

from ..support import DATA, JAXCACHE, TWO_FUNCTIONS, as_user, finish, make_key, snapshot, wait_for

AUTOTUNE = "xla_gpu_per_fusion_autotune_cache_dir"
IN_USE = [".lockfile", "xla_gpu_kernel_cache_file", f"{AUTOTUNE}/tmp/a", f"{AUTOTUNE}/b.textproto"]
IN_USE += [f".jaxcache/claims/{'c' * 64}"]


def files(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_symlink() or path.is_file())


def size(*folders):
    return sum(path.stat().st_size for folder in folders for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("fixture", sorted(path.parent.name for path in DATA.glob("format-*/cache")))
def test_all_that_any_release_stored_goes(project, fixture):
    shutil.copytree(DATA / fixture / "cache", project.cache)
    for name in IN_USE:
        project.write(f"cache/{name}", "x")
    for journal in project.cache.glob(".jaxcache/runs/*/*.jsonl"):
        # Some are recent and have no end, and so may be another machine's live runs.
        journal.write_text(journal.read_text() + '{"event":"end","status":0}\n')
    entries, total, before = len(project.stored()), size(project.cache), snapshot(project.cache)
    plan = project.json("clean", "--force", "--dry-run")
    assert snapshot(project.cache) == before
    done = project.json("clean", "--force")
    assert done == plan | {"dry_run": False} and os.listdir(project.cache) == []
    assert (done["removed_entries"], done["freed_bytes"], done["left"]) == (entries, total, [])


def test_nothing_else_is_touched(project):
    key, outside = project.add(), project.root / "outside"
    project.write(f"outside/{key}", "precious")
    project.write(f"outside/{key}-cache", "precious")
    strangers = ["notes-cache", "x-atime", f"blob-{'b' * 64}", f"._{key}-cache", f"{key}-cache_.gstmp", "data/size"]
    strangers += [".jaxcache/notes.txt", ".jaxcache/mine/format", ".jaxcache/runs/a/log", f"old/{key}-cache"]
    strangers += [f".jaxcache/projects/{'a' * 16}.{'a' * 16}.v2", f".jaxcache/records/{make_key('jit_later', 0)}"]
    for name in strangers:
        project.write(f"cache/{name}", "jaxcache-record 2 0\n")
    links = [f"{make_key('jit_link', 0)}-cache", AUTOTUNE, ".jaxcache/pins"]
    for name in links:
        (project.cache / name).symlink_to(outside)
    done = project.json("clean")
    assert files(project.cache) == sorted(strangers + links) and len(os.listdir(outside)) == 2
    tops = {name.replace("/size", "").replace("/format", "").replace(f"old/{key}-cache", "old") for name in strangers}
    assert (
        done["left"] == sorted(str(project.cache / name) for name in [*tops, *links]) and done["removed_entries"] == 1
    )


def test_pins_a_later_format_and_a_bucket_are_refused(project):
    project.cli("pin", project.add())
    before = snapshot(project.cache)
    assert "1 pin. Pass --force" in project.fails("clean") and snapshot(project.cache) == before
    project.write("cache/.jaxcache/format", "2\n")
    assert "format version 2" in project.fails("clean", "--force") and len(project.stored()) == 1
    assert "prune --all" in project.fails("clean", "-d", "s3://team/jax")
    assert project.json("clean", "-d", "missing")["freed_bytes"] == 0 and not (project.root / "missing").exists()


def test_while_jaxs_lock_is_held_what_jax_may_be_using_stays(project, monkeypatch):
    project.add()
    for name in IN_USE:
        project.write(f"cache/{name}", "x")
    monkeypatch.setattr(clean, "_LOCK_SECONDS", 0.05)
    with open(project.cache / ".lockfile") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        result = clean.clean(LocalEntryStore(str(project.cache)), dry_run=False, force=False)
    assert files(project.cache) == sorted(IN_USE) and "JAX's lock is held" in result.notes[0]


def test_it_goes_on_past_what_it_may_not_remove(project):
    theirs, ours = project.add(), project.add()
    project.cache.chmod(0o1777)
    for path in project.cache.glob(f"{ours}*"):
        os.chown(path, *[1234 * bool(as_user(1234))] * 2)
    done = project.execute([*as_user(1234), *JAXCACHE, "clean"], status=2)
    assert "some files stayed" in done.stderr and files(project.cache) == [f"{theirs}-atime", f"{theirs}-cache"]


@pytest.mark.jax
def test_a_live_run_goes_on_and_afterwards_only_other_caches_are_left(project):
    project.hooked(project.program(), flags=["-d", "other"])
    project.cli("stats", "-d", "other")
    others = files(project.root / "xdg")
    project.hooked()
    project.hooked(flags=["--read-only"])
    project.cli("stats")
    for name in IN_USE:
        project.write(f"cache/{name}", "")
    waiting = "open('waiting', 'w').close(); input(); print(float(jax.jit(jnp.sin)(np.float32(0))))"
    live = project.start(project.hooked_command(project.program(TWO_FUNCTIONS + waiting)), stdin=-1)
    wait_for((project.root / "waiting").exists)
    assert "A run is still going" in project.cli("clean").stderr and project.stored() == []
    assert set(IN_USE) < set(files(project.cache)) and len(os.listdir(project.cache / ".jaxcache/runs")) == 1
    done = finish(live, stdin="\n")
    assert done.printed[-1] == "0.0" and done.warnings == [] and "2 hits, 1 miss" in done.stderr
    before = size(project.cache, project.root / "xdg")
    assert project.json("clean")["freed_bytes"] == before - size(project.root / "xdg")
    assert os.listdir(project.cache) == [] and files(project.root / "xdg") == others
