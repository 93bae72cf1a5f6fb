"""Three projects in one cache, two of which have a `train.py`."""

import os
import re
import shutil
import signal

import pytest

from jaxcache_cli.runs import reader
from jaxcache_cli.store.backends.folder import FolderStore
from jaxcache_cli.store.local import LocalEntryStore

from ..support import DATA, Project, snapshot, wait_for

pytestmark = pytest.mark.jax

TRAIN = """
@jax.jit
def train_step(x):
    return jnp.tanh(x * {factor}).sum()

print(float(train_step(jnp.ones(8))))
"""
SCRIPTS = {"vision": "vision/src/train.py", "speech": "speech/train.py", "sim": "sim/simulate.py"}


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("projects") / "home")
    project.write("vision/pyproject.toml", "[project]\nname = 'vision-net'")
    project.write("speech/.git", "gitdir: elsewhere")
    for factor, script in enumerate(SCRIPTS.values(), 2):
        project.hooked(project.program(TRAIN.format(factor=factor), script))
    shutil.copytree(project.root, project.root.with_name("saved"))
    return project


@pytest.fixture
def three(filled):
    """At the same path each time, since a project is known by it."""
    shutil.rmtree(filled.root)
    shutil.copytree(filled.root.with_name("saved"), filled.root)
    return filled


def owners(project, *options):
    rows = project.json("ls", "--long", *options)["entries"]
    return sorted((row["function"] == "train_step", sorted(row["projects"])) for row in rows)


def names(project, *options):
    return sorted(str(row["project"]) for row in project.json("ls", "--by", "project", *options)["projects"])


def test_see_whose_it_is_free_what_is_reclaimable_and_remove_one(three):
    rows = {row["project"]: row for row in three.json("ls", "--by", "project")["projects"]}
    assert {name: row["path"] for name, row in rows.items()} == {
        "vision-net": str(three.root / "vision"),
        "speech": str(three.root / "speech"),
        "sim": str(three.root / "sim"),
    }
    shared = len(three.stored()) - 3
    assert shared and [row["entries"] for row in rows.values()] == [shared + 1] * 3

    [old] = three.cli("ls", "-q", "train_step", "--project", "speech").printed
    three.hooked(three.program(TRAIN.format(factor=9), SCRIPTS["speech"]))
    size, stats = (three.cache / f"{old}-cache").stat().st_size, three.json("stats")
    assert stats["reclaimable_bytes"] == size and [row["kind"] for row in stats["reclaimable"]] == ["edited"]
    assert {row["project"]: row["reclaimable_bytes"] for row in stats["projects"]}["speech"] == size
    assert "its code has been edited since" in three.cli("stats").stdout
    assert three.json("prune", "--reclaimable")["removed"] == [old]

    removed = three.cli("prune", "--project", "sim")
    assert (
        "Removed 1 entry" in removed.stdout and f"{shared} " in removed.stderr and "another project" in removed.stderr
    )
    for name in ("vision", "speech"):
        hits, requests = three.hooked(SCRIPTS[name]).score
        assert hits == requests == shared + 1


def test_each_command_says_whose_it_is(three):
    [key] = three.cli("ls", "-q", "train_step", "--project", "vision/src").printed
    [other] = three.cli("ls", "-q", "train_step", "--project", ".", cwd=three.root / "speech").printed
    assert three.json("explain", key)["projects"] == ["vision-net"] and "vision-net" in three.cli("explain", key).stdout
    assert "(of vision-net)" in three.cli("diff", key, other).stdout
    assert [run["project"] for run in three.json("why", "--list", "--limit", 2)["runs"]] == ["sim", "speech"]
    assert three.json("why")["project"] == three.json("profile")["project"] == "sim"
    functions = three.json("ls", "train_step", "--by", "function")["functions"]
    assert sorted(row["project"] for row in functions) == ["sim", "speech", "vision-net"]
    for command in (["ls", "-l"], ["ls", "--by", "function"], ["prune", "-n", "train_step"], ["why", "--list"]):
        for name in ("vision-net", "speech"):
            assert any(name in line and "train.py" in line for line in three.cli(*command).printed)
    assert "storm" not in three.cli("stats").stdout
    assert three.json("verify", "train_step", "--project", "speech")["checked"] == 1
    assert three.json("prune", "train_step", "--project", "speech")["removed"] == [other]


def test_a_project_that_cannot_be_told_is_an_error(three):
    before = snapshot(three.cache)
    assert "Those known: sim, speech, vision-net" in three.fails("prune", "--project", "speach")
    assert "write ./src" in three.fails("prune", "--project", "src", cwd=three.root / "vision")
    assert "no folder" in three.fails("prune", "--project", "vision/gone")
    assert "no project called ''" in three.fails("prune", "--project", "")
    assert snapshot(three.cache) == before
    three.hooked(three.program(TRAIN.format(factor=7), "old/sim/simulate.py"))
    assert "several projects are called 'sim'" in three.fails("prune", "--project", "sim")
    assert any(line.startswith("old/sim ") for line in three.cli("ls", "--by", "project").printed)
    assert three.json("ls", "train_step", "--project", "old/sim", cwd=three.root / "speech")["total_entries"] == 1
    shutil.rmtree(three.root / "old")
    assert len(three.json("prune", "--project", "old/sim")["removed"]) == 1


def test_unused_spares_the_projects_that_are_here(three):
    def would_go(*options):
        return len(three.json("prune", "--unused", "--dry-run", *options)["removed"])

    assert (would_go(), would_go("--all-projects"), would_go("--project", "speech")) == (0, 2, 0)
    assert "--all-projects takes those too" in three.cli("prune", "--unused", "-n").stderr
    (three.root / "speech").rename(three.root / "restored")
    assert would_go() == 1
    three.hooked(three.program(TRAIN.format(factor=9), "restored/train.py"))
    assert would_go() == 1 and would_go("--all-projects") == 3
    assert "goes with --unused" in three.fails("prune", "--all-projects")


def test_a_run_that_used_nothing_new_writes_no_note_and_notes_outlive_the_journals(three):
    before, expected = snapshot(three.cache / ".jaxcache/projects"), owners(three)
    three.hooked(SCRIPTS["speech"])
    assert snapshot(three.cache / ".jaxcache/projects") == before
    for folder in (three.cache / ".jaxcache/runs", three.root / "xdg"):
        shutil.rmtree(folder)
    assert owners(three) == expected and (False, ["sim", "speech", "vision-net"]) in expected


def test_two_checkouts_of_a_named_project_are_one(three):
    shutil.copytree(three.root / "vision", three.root / "worktree")
    three.hooked(three.program(TRAIN.format(factor=9), "worktree/src/train.py"))
    assert names(three) == ["sim", "speech", "vision-net"]
    assert len(three.json("prune", "--project", "./worktree")["removed"]) == 2


def test_a_live_or_killed_process_counts_and_is_noted_when_its_journal_goes(three, monkeypatch):
    body = TRAIN.format(factor=3) + "open('hit', 'w').close(); import time; time.sleep(600)"
    process = three.start(three.hooked_command(three.program(body, "server/serve.py")))
    try:
        wait_for(lambda: (three.root / "hit").exists())
        assert three.json("prune", "--project", "speech")["removed"] == []
    finally:
        process.send_signal(signal.SIGTERM)
        process.communicate()
    monkeypatch.setattr(reader, "KEPT_RUNS", 0)
    reader.Runs(FolderStore(str(three.cache))).expire()
    assert not os.listdir(three.cache / ".jaxcache/runs")
    assert (True, ["server", "speech"]) in owners(three)


def test_a_read_only_run_is_noted_in_the_users_own_folder(three):
    before = snapshot(three.cache / ".jaxcache")
    three.hooked(three.program(TRAIN.format(factor=3), "reader/train.py"), flags=["--read-only"])
    assert (True, ["reader", "speech"]) in owners(three) and snapshot(three.cache / ".jaxcache") == before


def test_projects_travel_with_their_entries(three):
    expected = owners(three)
    three.cli("pack", "-o", "bundle")
    three.cli("unpack", "bundle", "-d", "unpacked", "--codec", "zlib")
    three.cli("push", "shared")
    assert owners(three, "-d", "unpacked") == owners(three, "-d", "shared") == expected
    pulled = three.json("pull", "shared", "-d", "pulled", "--project", "speech", "--codec", "zstd")
    assert pulled["copied"] == len(expected) - 2
    assert three.hooked(SCRIPTS["speech"], flags=["-d", "pulled"]).report["misses"] == []
    three.hooked(three.program(TRAIN.format(factor=3), "ci/train.py"), flags=["-d", "empty", "--remote", "shared"])
    assert (True, ["ci", "speech"]) in owners(three, "-d", "shared")


def test_a_bundle_of_one_project_does_not_name_one_that_shares_nothing_in_it(three):
    three.cli("pack", "-o", "bundle", "--project", "speech", "--module", "train_step")
    three.cli("unpack", "bundle", "-d", "unpacked", "--codec", "zlib")
    assert "Those known: speech." in three.fails("ls", "-d", "unpacked", "--project", "sim")


SPAWNING = """
import multiprocessing
def work():
    jax.jit(lambda x: x - 5)(np.float32(1))
if __name__ == "__main__":
    child = multiprocessing.get_context("spawn").Process(target=work)
    child.start(), child.join()
"""


@pytest.mark.oldest_and_newest
def test_a_script_gives_the_project_and_else_the_working_directory_does(on_release):
    project = on_release
    project.write("own/pyproject.toml", "\ufeff[project]\r\nname = 'named'\r\n")
    project.write("here/jaxcache.toml", "")
    project.program(SPAWNING, "own/deep/main.py")
    project.program("jax.jit(lambda x: x * 5)(np.float32(1))", "here/inner/module.py")
    project.hooked("../../own/deep/main.py", cwd=project.root / "here/inner")
    assert names(project) == ["named"] and project.json("why")["project"] == "named"
    for arguments in (["-m", "module"], ["-c", "import module"]):
        assert project.hooked(*arguments, cwd=project.root / "here/inner").report["project"] == "here"
    assert names(project) == ["here", "named"]
    project.program("jax.jit(lambda x: x * 6)(np.float32(1))", "my-packages/tool/train")
    assert project.hooked("my-packages/tool/train").report["project"] == "tool"
    project.hooked("main.py", flags=["-d", project.root / "second"], cwd=project.root / "own/deep")
    shutil.rmtree(project.root / "own")
    assert names(project, "-d", "second") == ["named"]


def test_a_program_whose_working_directory_is_gone_when_it_ends(three):
    leaving = "import os, tempfile\nwith tempfile.TemporaryDirectory() as folder: os.chdir(folder)"
    body = f"import jaxcache_cli; jaxcache_cli.install()\n{TRAIN.format(factor=3)}\n{leaving}"
    three.stock(three.program(body, "leaver/train.py"), env={"PYTHONPATH": None})
    assert (True, ["leaver", "speech"]) in owners(three)


def test_an_earlier_releases_entries_go_by_their_source(project):
    project.write("old/pyproject.toml", "[project]\nname = 'old'")
    project.hooked(project.program(TRAIN.format(factor=2), "old/train.py"))
    as_an_earlier_release_left_it(project)
    shutil.copytree(DATA / "format-1/cache", project.cache, dirs_exist_ok=True)
    project.add()
    rows = {row["project"]: row["entries"] for row in project.json("ls", "--by", "project")["projects"]}
    assert rows == {"old": len(project.stored()) - 3, None: 3}
    project.hooked(project.program(TRAIN.format(factor=2), "new/train.py"))
    assert (True, ["new", "old"]) in owners(project)
    listed = project.cli("prune", "--project", "new", "--json")
    assert listed.json["removed"] == [] and "could not judge 3 entries" in listed.stderr


def as_an_earlier_release_left_it(project):
    cache = LocalEntryStore(str(project.cache))
    for record in map(cache.record, cache.keys()):
        seen = {name: value for name, value in record.header["seen"].items() if name != "project"}
        cache.store.write(f".jaxcache/records/{record.key}", record.with_header(seen=seen).encode())
    for folder in ("projects", "runs"):
        shutil.rmtree(project.cache / ".jaxcache" / folder)


@pytest.mark.parametrize("hooked", [True, False])
def test_jaxs_small_operations_are_no_storm(project, hooked):
    project.program("""
        @jax.jit
        def pad(x):
            return x + 1
        for size in range(1, 5):
            jnp.sin(jnp.ones(size)), jnp.asarray(jnp.zeros(size, int), float), pad(np.ones(min(size, 3), "f4"))
        """)
    project.hooked() if hooked else project.stock()
    storm = project.cli("stats").stdout.partition("recompile storm")[2].partition("\n\n")[0]
    assert re.findall(r"(jit_\w+).* (\d+) ", storm) == [("jit_pad", "3")]
