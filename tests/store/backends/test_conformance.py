"""One contract, on every store."""

import itertools
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from jaxcache_cli.errors import MissingError, RemoteError
from jaxcache_cli.formats import entry
from jaxcache_cli.store.backends import bucket
from jaxcache_cli.store.opening import open_entries
from jaxcache_cli.store.parallel import CONNECTIONS

from ...limits import short_pages
from ...support import JAXCACHE, finish, make_key, sample_bytes, wait_for


def store_at(url):
    return open_entries(url).store


def test_write_read_replace_and_delete(any_remote):
    store, large = store_at(any_remote.url), random.Random(0).randbytes(11 << 20)
    store.check()
    for name, data in {"plain": b"first", "jit_é-1.x": b"", ".jaxcache/records/large": large}.items():
        assert store.stat(name) is None
        for read in (store.read, lambda name: store.read(name, 4), lambda name: list(store.stream(name))):
            with pytest.raises(MissingError):
                read(name)
        store.write(name, b"replaced")
        store.write(name, [data[:3], data[3:]])
        assert (store.read(name), store.read(name, 100), b"".join(store.stream(name))) == (data, data[:100], data)
        item = store.stat(name)
        assert item[:2] == (name.rpartition("/")[2], len(data)) and abs(item.modified_ns - time.time_ns()) < 60e9
        assert item in store.items(name.rpartition("/")[0])
    assert max(map(len, store.stream(".jaxcache/records/large"))) < 4 << 20
    assert sorted(store.names()) == ["jit_é-1.x", "plain"] and store.names("nowhere") == []
    assert [store.bytes_under(folder) for folder in (".jaxcache/records", "nowhere")] == [len(large), 0]
    assert store.bytes_under() == store.bytes_under(".jaxcache") + len(b"first") > len(large)
    assert store.delete("plain") and store.names() == ["jit_é-1.x"]


def test_a_new_name_is_written_once(any_remote):
    store = store_at(any_remote.url)
    assert [store.write_new("name", data) for data in (b"first", b"second")] == [True, False]
    assert store.read("name") == b"first"


def test_a_failing_source_leaves_the_old_bytes(any_remote):
    def failing():
        yield b"half"
        raise ZeroDivisionError

    store = store_at(any_remote.url)
    store.write("name", b"old")
    with pytest.raises(ZeroDivisionError):
        store.write("name", failing())
    assert store.read("name") == b"old"


def test_a_listing_of_more_than_one_page(any_remote):
    first = 0 if any_remote.kind == "minio" else 1000
    if any_remote.kind in ("moto", "gcs"):
        any_remote.proxy.limit = short_pages
    store, names = store_at(any_remote.url), [f"{number:04}" for number in range(first, 1050)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: store.write(f"many/{name}", b""), names))
    assert sorted(store.names("many")) == names
    store.write("many/last", b"12345")
    assert store.bytes_under("many") == 5
    assert sorted(store.names_starting("many", "104")) == names[-10:] and store.names_starting("many", "9") == []
    assert not any_remote.proxy or any("continuation-token" in path for _, path, _ in any_remote.proxy.requests)


def test_commands_work_on_what_stock_jax_wrote_and_stay_inside_the_prefix(any_remote, project):
    inside, beside = store_at(any_remote.url), store_at(any_remote.url + "2")
    good, bad, large = (make_key(f"jit_{name}", 0) for name in ("good", "bad", "large"))
    inside.write(f"{good}-cache", sample_bytes())
    inside.write(f"{bad}-cache", sample_bytes()[:99])
    inside.write(f"{large}-cache", entry.compress((42).to_bytes(4, "big") + os.urandom(1 << 20), "zstd"))
    for store, name in ((beside, f"{good}-cache"), (inside, f"nested/{good}-cache"), (inside, "notes-cache")):
        store.write(name, b"precious")
    project.env["JAX_COMPILATION_CACHE_DIR"] = any_remote.url
    requests = any_remote.proxy.requests if any_remote.proxy else []
    requests.clear()
    listed = {row["module"]: row["compile_seconds"] for row in project.json("ls")["entries"]}
    assert listed == {"jit_good": 0, "jit_bad": None, "jit_large": 42}
    assert all(byte_range for _, path, byte_range in requests if path.endswith("cache"))
    assert project.json("stats")["entries"] == 3 and project.json("inspect", "good")["platform"] == "cpu"
    assert project.json("explain", f"{any_remote.url}/{good}-cache")["key"] == good
    assert [problem["key"] for problem in project.json("verify", status=1)["problems"]] == [bad]
    project.cli("pin", "good")
    done = project.cli("prune", "--max-size", "10k", "--json")
    assert large in done.json["removed"] and "write time" in done.stderr
    project.cli("unpin", "good")
    [row] = project.json("ls", "good", "--long")["entries"]
    assert "batch['x']: f32[" in row["signature"]
    assert "good" in [row["function"] for row in project.json("ls", "--by", "function")["functions"]]
    inside.write(f"{good}-atime", bytes(8))
    stats = project.json("stats")
    assert stats["total_bytes"] == stats["counted_bytes"] + inside.bytes_under(".jaxcache") + 2 * len(b"precious")
    assert project.json("prune", "--all")["freed_bytes"] == stats["counted_bytes"] == stats["size_bytes"] + 8
    assert (inside.names(), len(inside.names("nested")), len(beside.names())) == (["notes-cache"], 1, 1)


@pytest.mark.parametrize("fault", ["reset", 503, "cut", "stall"])
def test_a_fault_is_retried_or_is_an_error_and_never_wrong_bytes(any_bucket, monkeypatch, fault):
    monkeypatch.setattr(bucket, "_ANSWER_SECONDS", 1 if fault == "stall" else 15)
    store = store_at(any_bucket.url)
    store.write("name", data := os.urandom(50_000))
    if fault != "stall":
        once = [fault]
        any_bucket.proxy.fault = lambda method, path: once.pop() if once else None
        assert store.read("name") == data and not once
    any_bucket.proxy.fault = lambda method, path: fault
    for call in (lambda: store.read("name"), store.names):
        with pytest.raises(RemoteError, match="cannot reach"):
            call()


def test_each_mistake_has_its_own_error_and_shows_no_secret(any_bucket, project):
    project.add()
    assert "unknown scheme az://" in project.fails("ls", "-d", "az://bucket/x")
    missing = any_bucket.url.replace("://test", "://none")
    # To a stranger, MinIO does not say whether a bucket exists.
    for command in (["ls", "-d", missing], ["push", missing], ["pull", missing]) if any_bucket.kind != "gcs" else ():
        assert "does not exist. Check its name" in project.fails(*command)
    if any_bucket.kind != "minio":
        any_bucket.proxy.fault = lambda method, path: 403
    message = project.fails("push", any_bucket.url, env={"AWS_SECRET_ACCESS_KEY": "dummy-wrong"})
    assert "refused the credentials" in message and "dummy" not in message


@pytest.mark.jax
def test_push_and_pull_resume_and_rekey(any_remote, project):
    project.program()
    project.hooked(env={"JAX_COMPILATION_CACHE_DIR": "first"})
    assert project.json("push", any_remote.url, "-d", "first", "--module", "step")["copied"] == 1
    store = store_at(any_remote.url)
    store.delete(".jaxcache/aliases/" + store.names(".jaxcache/aliases")[0])
    result = project.json("push", any_remote.url, "-d", "first")
    assert (result["copied"], result["skipped"], len(store.names(".jaxcache/aliases"))) == (1, 1, 2)
    store.write(next(name for name in store.names() if name.endswith("-cache")), b"damaged")
    assert project.json("push", any_remote.url, "-d", "first")["copied"] == 1
    assert project.json("explain", "step", "-d", any_remote.url)["key_verified"]
    assert project.json("pull", any_remote.url, "--codec", "zlib", "--module", "scale")["copied"] == 1
    result = project.json("pull", any_remote.url, "--codec", "zlib")
    assert (result["copied"], result["skipped"]) == (1, 1)
    assert project.stock(env=project.without("zstandard")).score == (2, 2)
    assert [project.json("push", any_remote.url)["copied"] for _ in range(2)] == [2, 0]
    project.cli("prune", "--all", "-d", any_remote.url)
    assert store.names(".jaxcache/aliases") == store.names(".jaxcache/records") == []


@pytest.mark.jax
def test_push_leaves_out_only_what_an_equivalent_entry_can_serve(project):
    project.program()
    project.hooked()
    project.cli("pull", project.cache, "-d", "zlib", "--codec", "zlib")
    assert (
        project.json("push", "zstd-first")["copied"] == project.json("push", "zstd-first", "-d", "zlib")["copied"] == 2
    )
    assert project.json("push", "zlib-first", "-d", "zlib")["copied"] == 2
    assert project.json("push", "zlib-first")["copied"] == 0
    os.truncate(next(project.root.glob("zlib-first/*-cache")), 100)
    assert project.json("push", "zlib-first")["copied"] == 1


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)])
def test_an_interrupted_push_or_pull_is_finished_by_the_next(s3, project, number, status):
    keys = sorted(project.add() for _ in range(70))
    for command, method in ((["push", s3.url], "PUT"), (["pull", s3.url, "--codec", "zstd", "-d", "pulled"], "GET")):
        transfers, release = itertools.count(), threading.Event()

        def hold_up(used, path, method=method, transfers=transfers, release=release):
            if used == method and path.endswith("-cache") and next(transfers) >= 3:
                release.wait()

        s3.proxy.fault = hold_up
        s3.proxy.requests.clear()
        process = project.start([*JAXCACHE, *command])
        wait_for(lambda: sum(path.endswith("-cache") for _, path, _ in s3.proxy.requests) >= 3 + CONNECTIONS)
        process.send_signal(number)
        release.set()
        assert "Traceback" not in finish(process, status).stderr
        result = project.json(*command)
        assert result["copied"] > 0 and result["skipped"] >= 3
    assert project.stored(project.root / "pulled") == keys and project.json("verify", "-d", "pulled")["problems"] == []
