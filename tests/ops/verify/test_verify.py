import os
import random
import shutil

import pytest
import zstandard

from jaxcache_cli.formats import entry, wire

from ...support import DATA, DAY, backdate, make_key, sample_bytes, snapshot

PLAIN = entry.decompress(sample_bytes())


def kinds(result):
    return {problem["kind"]: problem["key"] for problem in result["problems"]}


def test_every_sample_is_sound_and_fully_checked(project):
    project.add_samples(*os.listdir(DATA / "caches"))
    for flags in ([], ["--deep"]):
        result = project.json("verify", *flags)
        assert (result["checked"], result["without_checksum"], result["problems"], result["not_checked"]) == (
            29,
            25,
            [],
            {},
        )


def test_each_kind_of_damage_is_found_and_fixed(project):
    sealed = bytearray(entry.compress(PLAIN, "zstd"))
    sealed[2000] ^= 1
    damaged = {
        "empty": b"",
        "truncated": sample_bytes()[:-9],
        "undecodable": bytes(sealed),
        "short-header": entry.compress(b"abc", "zlib"),
        "broken-executable": entry.compress(PLAIN[:-700], "zstd"),
    }
    expected = {kind: project.add(data=data, age=DAY) for kind, data in damaged.items()}
    good = [project.add(age=DAY) for _ in range(2)]
    expected |= {
        "damaged-record": good[0],
        "malformed-atime": good[1],
        "orphan-atime": make_key("jit_gone", 0),
        "abandoned-temporary": None,
    }
    for name in (
        f".jaxcache/records/{good[0]}",
        f"{good[1]}-atime",
        f"{expected['orphan-atime']}-atime",
        f".jaxcache/tmp/1-{'0' * 16}.tmp",
    ):
        backdate(project.root / project.write(f"cache/{name}", "bad"), DAY)
    before = snapshot(project.cache)
    assert kinds(project.json("verify", status=1)) == expected and snapshot(project.cache) == before
    assert project.json("verify", good[0][-64:], status=1)["checked"] == 1
    assert all(problem["fixed"] for problem in project.json("verify", "--fix")["problems"])
    assert project.json("verify")["problems"] == [] and project.stored() == sorted(good)
    assert len(project.json("ls", "--older-than", "12h")["entries"]) == 2


def test_the_quick_pass_over_a_folder_finds_what_checking_one_by_one_does(project):
    chance, record = random.Random(0), next((DATA / "format-1").rglob("records/*")).read_bytes()
    large = entry.compress(PLAIN + wire.encode_field(15, chance.randbytes(70_000)), "zstd")

    def perhaps_damaged(data):
        at = chance.randrange(len(data))
        flipped = data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]
        return chance.choice([data, data, data, data[:at], flipped, data + b"x", b""])

    (project.cache / ".jaxcache/records").mkdir(parents=True)
    for _ in range(200):
        whole = chance.choice([sample_bytes(), entry.compress(PLAIN, "zstd"), entry.compress(PLAIN, "zlib"), large])
        key = project.add(data=perhaps_damaged(whole))
        (project.cache / f".jaxcache/records/{key}").write_bytes(perhaps_damaged(record))
        (project.cache / f"{key}-atime").write_bytes(perhaps_damaged(bytes(range(8))))
    os.mkfifo(project.cache / f"{make_key('jit_pipe', 0)}-cache")
    (project.cache / f"{make_key('jit_link', 0)}-cache").symlink_to(f"{key}-cache")
    quick, slow = (project.json("verify", *flags, status=1) for flags in ([], ["--module", "*"]))
    for result in (quick, slow):
        result["problems"].sort(key=str)
    assert quick == slow and quick["checked"] == 200 and len(kinds(quick)) >= 5


@pytest.mark.parametrize("flags", [[], ["--deep"]])
def test_one_keys_record_in_the_place_of_anothers_is_found(project, flags):
    record = next((DATA / "format-1").rglob("records/*"))
    key = project.add(age=DAY)
    (records := project.cache / ".jaxcache/records").mkdir(parents=True)
    for suffix in ("-cache", "-atime"):
        shutil.copy2(project.cache / f"{key}{suffix}", project.cache / f"{record.name}{suffix}")
    for name in (record.name, key):
        shutil.copy(record, records / name)
    [problem] = project.json("verify", *flags, status=1)["problems"]
    assert (problem["key"], problem["kind"]) == (key, "damaged-record") and "another key" in problem["message"]


def test_an_orphan_among_sound_entries_is_found(project):
    keys = [project.add(age=DAY) for _ in range(3)]
    (project.cache / f"{keys[0]}-cache").unlink()
    assert kinds(project.json("verify", status=1)) == {"orphan-atime": keys[0]}


def test_what_may_still_be_being_written_is_left(project):
    key = project.add(data=sample_bytes()[:100])
    project.write(f"cache/.jaxcache/tmp/1-{'0' * 16}.tmp", "")
    [problem] = project.json("verify", "--fix", status=1)["problems"]
    assert not problem["fixed"] and "still be being written" in problem["message"] and project.stored() == [key]


def test_a_missing_atime_matters_only_under_a_cap(project):
    key = project.add(atime=False, age=DAY)
    atime = project.cache / f"{key}-atime"
    assert project.json("verify", "--fix")["problems"] == [] and not atime.exists()
    capped = {"JAX_COMPILATION_CACHE_MAX_SIZE": 10**9}
    assert kinds(project.json("verify", env=capped, status=1)) == {"missing-atime": key}
    project.add()
    assert project.json("verify")["problems"] == []
    assert project.json("verify", "--fix")["restored_atimes"] == 1
    atime.unlink()
    (project.cache / ".lockfile").touch()
    assert project.json("verify", "--fix")["problems"][0]["fixed"]
    assert int.from_bytes(atime.read_bytes(), "little") == (project.cache / f"{key}-cache").stat().st_mtime_ns


def test_what_cannot_be_checked_is_never_damage(project):
    project.add(data=entry.compress(bytes(4) + b"XLA9" * 100, "zstd"), age=DAY)
    project.add(data=b"\x28\xb5\x2f\xfd\xc0\x00" + (1 << 40).to_bytes(8, "little") + bytes(20), age=DAY)
    result = project.json("verify", "--deep", "--fix")
    assert result["problems"] == [] and sum(result["not_checked"].values()) == len(project.stored()) == 2


def test_seal_keeps_contents_and_last_use_and_skips_what_fails_deep(project):
    good = project.add(age=5 * DAY, atime=False)
    at = PLAIN.index(b"\x12\x09parameter")
    broken = zstandard.compress(PLAIN[:at] + b"\x17" + PLAIN[at + 1 :])
    bad = project.add(data=broken, age=DAY, atime=False)
    assert project.json("verify")["problems"] == []
    before = project.json("ls")["entries"]
    done = project.cli("verify", "--seal", "--json", status=1)
    assert (done.json["sealed"], kinds(done.json)) == (1, {"broken-executable": bad}) and "later damage" in done.stderr
    assert [row["last_used"] for row in project.json("ls")["entries"]] == [row["last_used"] for row in before]
    sealed = (project.cache / f"{good}-cache").read_bytes()
    assert entry.has_checksum(sealed) and zstandard.decompress(sealed) == PLAIN
    assert (project.cache / f"{bad}-cache").read_bytes() == broken


def test_a_terminal_gets_a_progress_bar(project):
    project.add()
    assert "Verifying" in project.on_terminal("verify") and project.cli("verify").stderr == ""


FAULTY_LOADER = """
import os, sys, time
def fail(frame, event, argument):
    if event == "call" and frame.f_code.co_name == "load_executable":
        name = frame.f_back.f_locals["asked"]["name"]
        os.abort() if "crash" in name else time.sleep(600 * ("hang" in name))
sys.setprofile(fail)
"""


@pytest.mark.jax
def test_load_pins_a_failure_on_its_entry(project):
    project.program()
    project.stock()
    project.add_samples("cuda-0.10.2", "cpu-0.6.2")
    good = project.entry("step").read_bytes()
    plain = entry.decompress(good)
    expected = {
        "load-crash": project.add("jit_crash", good, age=DAY),
        "load-hang": project.add("jit_hang", good, age=DAY),
        "load-error": project.add(
            "jit_bad", entry.compress(plain.replace(b"\x12\x04tanh", b"\x12\x04tank"), "zstd"), age=DAY
        ),
    }
    project.write("faults/sitecustomize.py", FAULTY_LOADER)
    result = project.json("verify", "--load", "--fix", "--timeout", "3", env={"PYTHONPATH": "faults"}, status=1)
    assert kinds(result) == expected and result["loaded"] == 2
    assert result["not_loaded"] == {"for another backend": 2, "from another jaxlib, by estimate": 2}
    assert len(project.stored()) == 7 and expected["load-hang"] in project.stored()


ON_LATER_DEVICES = """
first, second, third, fourth = jax.devices()
mesh = jax.sharding.Mesh(np.array([fourth, second]), ("x",))
for place in (first, third, jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("x"))):
    jax.jit(lambda x: x * 3)(jax.device_put(np.ones(2, "f4"), place))
"""


@pytest.mark.jax
def test_load_on_each_release_and_on_the_devices_that_an_entry_is_for(on_release):
    on_release.program(ON_LATER_DEVICES)
    on_release.hooked(env={"XLA_FLAGS": "--xla_force_host_platform_device_count=4"})
    shutil.rmtree(on_release.cache / ".jaxcache/records")
    result = on_release.json("verify", "--load", "--python", on_release.python.path)
    assert (result["loaded"], result["problems"]) == (len(on_release.stored()), [])
    # From 0.12.2 a key does not say which device it is for.
    assert result["loaded"] >= (2 if on_release.python.at_least("0.12.2") else 3)


@pytest.mark.jax
@pytest.mark.skipif(os.uname().machine != "x86_64", reason="the flag is for x86")
def test_load_leaves_what_is_for_other_hardware(project):
    project.program()
    project.stock(env={"XLA_FLAGS": "--xla_cpu_max_isa=SSE4_2"})
    done = project.cli("verify", "--load", "--fix", "--json", status=2)
    assert (done.json["loaded"], done.json["not_loaded"]) == (0, {"for other hardware": 2})
    assert "nothing to load: 2 skipped as for other hardware" in done.stderr and len(project.stored()) == 2


def test_a_folder_or_a_pipe_in_the_place_of_a_record_or_an_atime(project):
    keys = [project.add(atime=False), project.add(), project.add()]
    (project.cache / f"{keys[0]}-atime").mkdir()
    (project.cache / f".jaxcache/records/{keys[1]}").mkdir(parents=True)
    os.mkfifo(project.cache / f".jaxcache/records/{keys[2]}")
    result = project.json("verify", "--fix", "--python", "unasked", status=1)
    assert (result["checked"], kinds(result), result["python"]) == (3, {"malformed-atime": keys[0]}, None)
    assert not project.json("explain", keys[1])["recorded"]


def test_the_files_that_macos_puts_beside_a_copy_are_not_entries(project):
    key = project.add(age=DAY)
    beside = [project.cache / f"._{key}-{suffix}" for suffix in ("cache", "atime")]
    for path in beside:
        path.write_bytes(b"\0\5\26\7")
        backdate(path, DAY)
    assert project.json("verify", "--fix")["problems"] == []
    assert project.cli("ls", "--quiet").stdout.split() == [key]
    project.cli("prune", "--max-size", "0")
    assert project.stored() == [] and all(path.exists() for path in beside)


def test_half_copied_files_are_named_and_the_old_ones_removed(project):
    key = project.add()
    old = [f".{key}-cache.Xy12Ab", f"{key}-cache_.gstmp", f".{key}-atime.000000", f".jaxcache/records/.{key}.aB3dE6"]
    old += [".jaxcache/runs/a/1-1.jsonl_.gstmp"]
    fresh, others = f".{key}-cache.AAAAAA", [".notes.Xy12Ab", "data_.gstmp", f"._{key}-cache", f".{key}-cache.old"]
    others += [".jaxcache/.README.backup", "xla_gpu_per_fusion_autotune_cache_dir/.notes.oldver"]
    for name in [*old, fresh, *others]:
        backdate(project.root / project.write(f"cache/{name}", "half"), 0 if name == fresh else DAY)
    problems = project.json("verify", "--fix", status=1)["problems"]
    found = {os.path.relpath(each["path"], project.cache): (each["kind"], each["fixed"]) for each in problems}
    assert found == {name: ("partial-copy", name != fresh) for name in [*old, fresh]}
    assert [name for name in [*old, fresh, *others] if (project.cache / name).exists()] == [fresh, *others]
