import os
import re
import shutil
import time

import pytest

from jaxcache_cli.store.local import LocalEntryStore

from ..cli.test_ls import with_seconds
from ..support import DATA, DAY, Project, sample_bytes, snapshot

SWEEP = """
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
def train_step(params, batch, spare, mode):
    return [each * len(mode) for each in params], batch.sum()

def run(size=4, mode="[bold]", donated=(), sharding=None):
    batch = np.ones(size, "f4") if sharding is None else jax.device_put(np.ones(size, "f4"), sharding)
    jax.jit(train_step, static_argnums=3, donate_argnums=donated)([np.ones(2, "f4")] * 8, batch, 1.0, mode)

run(), run(size=8), run(mode="eval"), run(donated=0), run(sharding=NamedSharding(Mesh(jax.devices(), "d"), P("d")))
for factor in (2, 3):
    jax.jit(lambda x: x * factor)(1.0)
jax.jit(lambda x: -x)(1.0)
"""


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("swept"))
    project.program(SWEEP)
    project.hooked(env={"XLA_FLAGS": "--xla_force_host_platform_device_count=2"})
    return project


def signatures(project, *arguments):
    """As the table has them, the oldest first."""
    header, *rows, _ = project.cli("ls", "-lr", *arguments).printed
    return [row[header.index("SIGNATURE") :] for row in rows]


def line_of(project, text):
    lines = (project.root / "main.py").read_text().splitlines()
    return f"main.py:{next(number for number, line in enumerate(lines, 1) if text in line)}"


@pytest.mark.jax
def test_the_rows_of_one_function_are_told_apart(swept):
    first, longer, moded, donating, sharded = signatures(swept, "train_step")
    assert first == "params: 8 arrays, batch: f32[4], mode='[bold]', ..."
    assert (longer, moded) == (first.replace("[4]", "[8]"), first.replace("[bold]", "eval"))
    assert donating == first.replace("arrays", "arrays donated") and re.search(r"f32\[4\] (P\('d'\)|tiled 2)", sharded)
    assert f"\n          {first}\n" in swept.on_terminal("ls", "-l", env={"NO_COLOR": 1})


@pytest.mark.jax
def test_equal_signatures_are_said_to_be_equal(swept):
    doubling, tripling, _ = (row["key"][-64:-56] for row in swept.json("ls", "-r", "lambda")["entries"])
    alone = "x: weakly typed f32[]"
    assert signatures(swept, "lambda") == [alone, f"{alone} (same signature as {doubling})", alone]
    assert f"jaxcache diff {doubling} {tripling}" in swept.cli("ls", "-lr").stderr


@pytest.mark.jax
def test_json_has_the_whole_signature_whatever_else_is_listed(swept):
    rows = swept.json("ls", "-lr")["entries"]
    assert swept.json("ls", "-lr", "--limit", "1")["entries"] == rows[:1]
    assert (rows[0]["function"], rows[0]["source"]) == ("train_step", line_of(swept, "def train_step"))
    assert "params[7]: f32[2], batch: f32[4], spare: unused, mode='[bold]' -> f32[2]" in rows[0]["signature"]
    times = [row["precise_compile_seconds"] for row in swept.json("ls", "-l", "--sort", "compile-time")["entries"]]
    assert times == sorted(times, reverse=True) and times[-1] > 0


@pytest.mark.jax
@pytest.mark.parametrize("lost", [0, 3, 8])
def test_functions_are_the_same_with_and_without_records(swept, project, lost):
    # Reading an entry to copy it would be a use, and change the order.
    shutil.copytree(swept.cache, project.cache, copy_function=os.link)
    for row in swept.json("ls", "-r")["entries"][:lost]:
        (project.cache / ".jaxcache/records" / row["key"]).unlink()
    rows = project.json("ls", "--by", "function", "--sort", "size")["functions"]
    assert [(row["function"], row["entries"], row["source"]) for row in rows] == [
        ("train_step", 5, line_of(swept, "return [each" if lost == 8 else "def train_step")),
        ("<lambda>", 2, line_of(swept, "x * factor")),
        ("<lambda>", 1, line_of(swept, "-x")),
    ]
    said = "same parameters as" in signatures(project, "train_step")[2]
    assert said == bool(lost)


def test_a_function_whose_line_has_moved_is_one_row(project):
    shutil.copytree(DATA / "format-1/cache", project.cache)
    cache, (old, new) = LocalEntryStore(str(project.cache)), project.stored()
    for key, line in ((old, 7), (new, 9)):
        record = cache.record(key)
        record.header["function"]["line"] = line
        cache.put(key, cache.load(key), record)
    cache.note_use(new, time.time_ns() + 10**9)
    [row] = project.json("ls", "--by", "function")["functions"]
    assert row["entries"] == 2 and row["source"].endswith(":9")
    assert row["compile_seconds"] == project.json("stats")["precise_compile_seconds"] > 0


def test_an_entry_with_no_record_shows_what_its_executable_says(project):
    project.add_samples(*os.listdir(DATA / "caches"))
    before, plain = snapshot(project.cache), project.json("ls", "train_step")["entries"]
    rows = project.json("ls", "train_step", "--long")["entries"]
    assert len(rows) == 15 and all(row.items() > short.items() for row, short in zip(rows, plain, strict=True))
    for row in rows:
        assert row["signature"].startswith("params['b']: f32[8] donated, params['w']: f32[16,8] donated, batch['x']")
        assert (row["function"], row["precise_compile_seconds"]) == ("train_step", None)
        assert re.fullmatch(r"\w+\.py:\d+", row["source"])
    assert project.json("ls", "train_step")["entries"] == plain and snapshot(project.cache) == before


def test_damage_is_unknown_and_stops_nothing(project):
    shutil.copytree(DATA / "format-1/cache", project.cache)
    cut, emptied = project.stored()
    record = project.cache / ".jaxcache/records" / cut
    record.write_bytes(record.read_bytes()[:100])
    (project.cache / f"{emptied}-cache").write_bytes(b"")
    junk = [project.add("jit_junk", data) for data in (b"", b"junk", sample_bytes()[:400], with_seconds(1)[:-9])]
    rows = {row["key"]: row for row in project.json("ls", "-l")["entries"]}
    assert {(rows[key]["function"], rows[key]["source"], rows[key]["signature"]) for key in junk} == {
        ("junk", None, None)
    }
    assert rows[cut]["signature"] and rows[cut]["precise_compile_seconds"] is None
    assert rows[emptied]["signature"] and rows[emptied]["precise_compile_seconds"]
    assert signatures(project, "junk") == ["unknown"] * 4
    assert re.search(r"junk +unknown +4 .* \? ", project.cli("ls", "--by", "function").stdout)


def test_functions_are_sorted_limited_and_selected(project):
    for name, seconds, padding, age in (
        ("slow", 300, 0, 9),
        ("slow", 60, 0, 5),
        ("big", 2, 99_000, 2),
        ("new", 0, 0, 0),
    ):
        project.add(f"jit_{name}", with_seconds(seconds, padding=padding), age=age * DAY)

    def listed(*arguments):
        return [row["function"] for row in project.json("ls", "--by", "function", *arguments)["functions"]]

    assert listed() == listed("--sort", "compile-time", "--reverse") == ["new", "big", "slow"]
    assert listed("--sort", "module") == ["big", "new", "slow"] and listed("--sort", "size", "--limit", "1") == ["big"]
    assert listed("s*") == listed("--older-than", "3d") == ["slow"]
    [row], entries = project.json("ls", "slow", "--by", "function")["functions"], project.json("ls", "slow")["entries"]
    assert (row["entries"], row["compile_seconds"], row["last_used"]) == (2, 360, entries[0]["last_used"])
    assert row["size_bytes"] == sum(entry["size_bytes"] for entry in entries)
    shown = project.cli("ls", "--by", "function", "--limit", "2").stdout
    assert "<1 s" in shown and ">=2.0 s" in shown and "2 of 3 functions with 4 entries" in shown


def test_a_pattern_and_what_has_no_meaning(project):
    key = project.add("jit_train_step")
    project.add("jit_other")
    assert project.cli("ls", "-q", "train*").printed == project.cli("list", "jit_train_step", "-q").printed == [key]
    assert "'*train*'" in project.cli("ls", "train").stderr and "pass --dir" in project.cli("ls", "cache").stderr
    assert project.cli("ls", "train_step", "--older-than", "1d").stderr == ""
    for arguments, cause in [
        (["a", "--module", "b"], "PATTERN and --module"),
        (["./cache"], "pass --dir"),
        (["-lq"], "--long and --quiet"),
        (["-q", "--by", "function"], "--by and --quiet"),
        (["-l", "--by", "function"], "--long and --by"),
        (["--by", "file"], "function"),
    ]:
        assert cause in project.fails("ls", *arguments)
