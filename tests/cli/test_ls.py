import os
import re
import shlex
import shutil
import sys
import time
import zlib
from datetime import datetime

import pytest

from jaxcache_cli.formats import entry
from jaxcache_cli.ops import records
from jaxcache_cli.store.local import LocalEntryStore

from ..support import DATA, DAY, JAXCACHE, as_user, make_key, sample_bytes, snapshot

EXECUTABLE = entry.decompress(sample_bytes())[4:]


def with_seconds(seconds, codec="zstd", padding=0):
    return entry.compress(seconds.to_bytes(4, "big") + EXECUTABLE + os.urandom(padding), codec)


def ages(project, **options):
    entries = project.execute([*options.pop("prefix", ()), *JAXCACHE, "ls", "--json"], **options).json["entries"]
    return {
        row["key"]: round((time.time() - datetime.fromisoformat(row["last_used"]).timestamp()) / DAY) for row in entries
    }


def test_every_release_is_listed_without_jax_and_without_a_change(project):
    project.add_samples(*os.listdir(DATA / "caches"))
    for foreign in ("notes.txt", "my-cache", f"sha256-{'a' * 64}", ".lockfile"):
        (project.cache / foreign).write_text("not ours")
    (project.cache / f"{make_key('jit_folder', 0)}-cache").mkdir()
    os.mkfifo(project.cache / f"{make_key('jit_pipe', 0)}-cache")
    before = snapshot(project.cache)
    for command in (["ls"], ["ls", "-l"], ["stats"], ["inspect", "train_step"], ["explain", "train_step"], ["verify"]):
        imported = project.execute([sys.executable, "-X", "importtime", *JAXCACHE[1:], *command], status=None).stderr
        assert "| typer" in imported and not re.search(r"\| +(jax|jaxlib|numpy|rich)\b(?!cache)", imported)
    entries = project.json("ls")["entries"]
    assert len(entries) == 29 and [row["codec"] for row in entries].count("zlib") == 4
    assert entries[0].keys() == {"key", "module", "size_bytes", "compile_seconds", "codec", "last_used", "pinned"}
    assert snapshot(project.cache) == before


def test_sorting_limits_selectors_and_totals(project):
    slow = project.add("jit_slow", with_seconds(300, "zlib"), age=10 * DAY)
    big = project.add("jit_scatter-add", with_seconds(2, padding=300_000), age=2 * DAY)
    new = project.add("jit_new", with_seconds(7))

    def listed(*arguments):
        return project.cli("ls", "-q", *arguments).stdout.split()

    assert listed() == [new, big, slow] == project.cli("list", "-q").stdout.split()
    assert listed("--sort", "compile-time") == [slow, new, big]
    assert listed("--sort", "size", "--limit", "1") == listed("--larger-than", "100k") == [big]
    assert listed("--sort", "module", "--reverse") == [slow, big, new]
    assert listed("--module", "s*", "--older-than", "1w") == listed("--module", "jit_slow") == [slow]
    assert [(row["module"], row["compile_seconds"]) for row in project.json("ls")["entries"]][1] == (
        "jit_scatter-add",
        2,
    )
    assert re.fullmatch(r"3 entries, 3\d\d\.\d kB, at least 5.2 min of compile time", project.cli("ls").printed[-1])


def test_platform_and_jaxlib_selectors(project):
    project.add_samples("cpu-0.4.30", "cuda-0.8.3", "cuda-0.12.1", "tpu-0.10.2")
    project.add("jit_junk", zlib.compress(bytes(100)))
    counts = {
        name: len(project.json("ls", "--platform", name)["entries"]) for name in ("cpu", "gpu", "CUDA", "tpu", "rocm")
    }
    assert counts == {"cpu": 2, "gpu": 3, "CUDA": 3, "tpu": 2, "rocm": 0}
    done = project.cli("ls", "--jaxlib", "0.12.1", "--json")
    assert done.json["entries"] == [] and "could not judge 8 entries" in done.stderr
    assert (
        project.json("verify", "--platform", "tpu")["checked"]
        == project.json("stats", "--platform", "tpu")["entries"]
        == 2
    )
    assert project.json("pack", "-o", "b.tar", "--platform", "tpu")["entries"] == 2
    assert project.json("push", "shared", "--platform", "cpu")["copied"] == 2
    assert project.json("pull", "shared", "-d", "other", "--codec", "zlib", "--platform", "tpu")["copied"] == 0
    assert len(project.json("prune", "--platform", "cuda")["removed"]) == 3


def test_stats(project):
    project.add_samples("tpu-0.10.2")
    for _ in range(3):
        project.add("jit_storm", with_seconds(10), age=3 * DAY)
    stats = project.json("stats")
    assert (stats["entries"], stats["hits"], stats["misses"]) == (5, None, None)
    assert stats["size_bytes"] == sum(path.stat().st_size for path in project.cache.glob("*-cache"))
    assert stats["compile_seconds"] == sum(row["compile_seconds"] for row in project.json("ls")["entries"]) >= 30
    assert {row["platform"]: row["entries"] for row in stats["platforms"]} == {"cpu": 3, "tpu": 2}
    assert {row["age"]: row["entries"] for row in stats["ages"]} == {"under an hour": 2, "under a week": 3}
    assert re.search(r"recompile storm\)\n  jit_storm +3 +[█#]+", project.cli("stats").stdout)


def test_last_use_sees_a_stock_hit_and_not_our_reading(project):
    hit, idle = project.add(age=30 * DAY), project.add(age=30 * DAY, atime=False)
    copied = project.add(age=30 * DAY)
    os.utime(project.cache / f"{hit}-cache", (time.time() - DAY, time.time() - 30 * DAY))
    os.utime(project.cache / f"{copied}-cache")
    for command in (["verify", "--deep"], ["inspect", idle], ["stats"], ["pack", "-o", "b.tar"], ["explain", idle]):
        project.cli(*command)
    assert ages(project) == {hit: 1, idle: 30, copied: 30}


def test_our_reading_of_another_users_file_is_discounted(project):
    key, other = project.add(age=30 * DAY, atime=False), as_user(1234)
    project.root.chmod(0o777)
    for _ in range(2):
        project.execute([*other, *JAXCACHE, "verify"])
    if (project.cache / f"{key}-cache").stat().st_atime < time.time() - DAY:
        pytest.skip("this file system keeps no access times")
    assert ages(project, prefix=other) == {key: 30}
    os.utime(project.cache / f"{key}-cache", (time.time() + 5, time.time() - 30 * DAY))
    assert ages(project, prefix=other) == {key: 0}


def test_the_index_never_outranks_the_files(project):
    keys = [project.add(data=with_seconds(1), seed=seed) for seed in range(2100)]
    time.sleep(0.1)

    def seconds():
        return {row["key"]: row["compile_seconds"] for row in project.json("ls")["entries"]}

    assert seconds() == dict.fromkeys(keys, 1)
    [index] = project.root.glob("xdg/jaxcache-cli/caches/*/index-*")
    # As rsync would: other bytes, with the same size and times.
    replaced = project.cache / f"{keys[0]}-cache"
    status = replaced.stat()
    replaced.write_bytes(with_seconds(2).ljust(status.st_size, b"\0")[: status.st_size])
    os.utime(replaced, ns=(status.st_atime_ns, status.st_mtime_ns))
    (project.cache / f"{keys[1]}-cache").unlink()
    added = project.add(data=with_seconds(3), seed="added")
    expected = dict.fromkeys(keys[2:], 1) | {added: 3}
    listed = seconds()
    assert listed.pop(keys[0]) != 1 and listed == expected
    index.write_bytes(index.read_bytes()[:-100] + bytes(100))
    assert seconds().items() >= expected.items()
    done = project.execute(["bash", "-o", "pipefail", "-c", f"{shlex.join(JAXCACHE)} ls | head -n 2"])
    assert len(done.printed) == 2 and done.stderr == ""


@pytest.mark.parametrize("atime", [False, True])
def test_a_listing_that_takes_two_cores_keeps_each_entrys_own_facts(project, atime):
    expected = {}
    for number in range(4000):
        key, used = project.add(data=b"x" * number, seed=number, atime=atime), 1_700_000_000 + 1009 * number
        os.utime(project.cache / f"{key}-cache", (used, used))
        if atime:
            (project.cache / f"{key}-atime").write_bytes((used * 10**9).to_bytes(8, "little"))
        expected[key] = number, time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(used))
    for number in range(50):
        project.write(f"cache/notes-{number}", "")
    assert {row["key"]: (row["size_bytes"], row["last_used"]) for row in project.json("ls")["entries"]} == expected
    assert len(project.json("verify", status=1)["problems"]) == 4000


def test_damage_never_stops_a_listing(project):
    for data in (b"", b"junk", sample_bytes()[:40], entry.compress(b"ab", "zlib")):
        project.add(data=data)
    (project.cache / f"{project.add()}-atime").write_bytes(b"\xff" * 8)
    assert sorted(map(str, (row["compile_seconds"] for row in project.json("ls")["entries"]))) == ["0", *["None"] * 4]


def test_a_terminal_gets_80_columns_of_plain_text_and_keys_that_work(project):
    project.add("jit_" + "very_long_name_" * 10, with_seconds(12345), age=400 * DAY)
    hostile = project.add("jit_[bold]x\x1b]0;owned\x07\x1b[31m\n")
    project.cli("pin", hostile)
    shown = project.on_terminal("ls", env={"NO_COLOR": "1"})
    assert "\x1b" not in shown and "[bold]x\\x1b" in shown and max(map(len, shown.splitlines())) <= 80
    assert project.json("inspect", shown.splitlines()[1].split()[0])["key"] == hostile
    assert "\x1b[1m" in project.on_terminal("ls")
    for command in (
        ["ls", "-q"],
        ["stats"],
        ["inspect", hostile],
        ["explain", hostile],
        ["prune", "-n", "--all"],
        ["inspect", "x\x1b["],
    ):
        done = project.cli(*command, status=None)
        assert not re.search("[\x1b\x07]", done.stdout + done.stderr)


def test_where_the_directory_comes_from(project):
    key = project.add()
    unset = {"JAX_COMPILATION_CACHE_DIR": None}
    for arguments in (
        ["-d", "cache", "ls"],
        ["--dir=nowhere", "ls", "--dir", "cache"],
        ["ls", "-d", f"file://{project.cache}"],
    ):
        assert project.cli(*arguments, "-q", env=unset).printed == [key]
    assert "from the default" in project.fails("ls", env=unset)
    shutil.copytree(project.cache, project.root / "xdg/jaxcache")
    assert project.cli("ls", "-q", env=unset).printed == [key]
    assert project.cli("ls", "-q", "-d", "~/cache", env={"HOME": project.root}).printed == [key]


def test_bad_input_gets_its_cause(project):
    assert "JAX_COMPILATION_CACHE_DIR" in project.fails("ls") and not project.cache.exists()
    project.write("file", "")
    project.add("jit_train_step")
    for twin in "01":
        (project.cache / f"jit_twin-abcd{twin * 60}-cache").write_bytes(sample_bytes())
    for arguments, cause in [
        (["ls", "-d", "file"], "is a file"),
        (["ls", "-d", ""], "empty"),
        (["ls", "--older-than", "7"], "not a duration"),
        (["ls", "--larger-than", "big"], "not a size"),
        (["ls", "--platform", "vax"], "not a platform"),
        (["ls", "--jaxlib", "latest"], "not a version"),
        (["inspect", "trainstep"], "Did you mean train_step?"),
        (["inspect", "ABCD"], "jit_twin-abcd00000000, jit_twin-abcd11111111"),
        (["inspect", "abc"], "at least 4 digits"),
        (["pin", "../x"], "path separator"),
        (["inspect", "file"], "is not a cache entry"),
    ]:
        message = project.fails(*arguments)
        assert cause in message and len(message.splitlines()) == 1
    assert "Traceback" in project.cli("ls", "-d", "file", "--debug", status=2).stderr
    with open("/dev/full", "w") as full:
        assert "No space left" in project.fails("ls", stdout=full)


def test_an_unreadable_directory(project):
    project.add()
    project.cache.chmod(0)
    # Root reads anything, unless it gives that right up.
    prefix = [as_user(0)[0], "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []
    assert "Permission denied. Check its permissions" in project.execute([*prefix, *JAXCACHE, "ls"], status=2).stderr
    project.cache.chmod(0o700)


def test_every_form_of_key(project):
    old, new = project.add("jit_step", age=DAY), project.add("jit_step")
    for text in (old, f"{old}-cache", f"{old}-atime", f"cache/{old}-cache", old[-64:-56].upper(), old[:-50]):
        assert project.json("explain", text)["key"] == old
    assert project.json("explain", "step")["key"] == project.json("explain", "jit_step")["key"] == new
    assert sorted(project.json("pin", "step")["pinned"]) == sorted([old, new])


def test_version_and_completion(project):
    key = project.add("jit_train_step")
    assert re.fullmatch(r"jaxcache \d+\.\d+\.\d+\n", project.cli("--version").stdout)

    def complete(line):
        words = {"COMP_WORDS": line, "COMP_CWORD": line.count(" "), "_JAXCACHE_COMPLETE": "complete_bash"}
        return project.cli(env={**words, "JAX_COMPILATION_CACHE_DIR": None}).stdout.split()

    assert complete("jaxcache expl") == ["explain"]
    assert complete("jaxcache -d cache explain tra") == complete("jaxcache pin -d cache tra") == ["train_step"]
    assert complete(f"jaxcache -d cache inspect {key[-64:-60]}") == [key[-64:-52]]
    assert complete("jaxcache -d nowhere explain tra") == []


def test_a_lambda_is_selected_as_users_spell_it(project):
    keys = {project.add("jit__lambda"), project.add("jit__lambda_")}
    project.add("jit_lambda_like")
    for spelling in ("lambda", "<lambda>"):
        assert set(project.cli("ls", "-q", "--module", spelling).printed) == keys


def test_json_is_ascii_whatever_the_names_with_the_index_too(project):
    odd = [f"jit_{name}-{'0' * 64}" for name in ("é", "\x9b31m", os.fsdecode(b"\xff"), 'q"')]
    keys = [project.add(age=DAY) for _ in range(64)]
    for key in odd:
        (project.cache / f"{key}-cache").write_bytes(sample_bytes())
    time.sleep(0.1)  # So that the index takes them.
    for _ in range(2):
        done = project.cli("ls", "--json")
        rows = {(row["key"], row["module"], row["compile_seconds"]) for row in done.json["entries"]}
        assert done.stdout.isascii() and rows == {(key, key.rpartition("-")[0], 0) for key in (*keys, *odd)}


def test_the_index_of_records_follows_each_change(project, monkeypatch):
    shutil.copytree(DATA / "format-1/cache", project.cache)
    monkeypatch.setattr(records, "_INDEXED_FROM", 1)
    cache, opened = LocalEntryStore(str(project.cache)), []
    first, second = project.stored()
    read_header = cache.record_header
    monkeypatch.setattr(cache, "record_header", lambda key: opened.append(key) or read_header(key))

    def seconds():
        opened.clear()
        entries = cache.scan()
        return {key: facts.seconds for key, facts in records.Records(cache, lambda: entries).of(entries).items()}

    assert seconds() == seconds() != {} and opened == []
    cache.store.write(f".jaxcache/records/{first}", cache.record(first).with_header(seconds=12345.678).encode())
    cache.remove_record(second)
    assert seconds() == {first: 12345.678} and opened == [first]
