import errno
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

import jaxcache_cli
from jaxcache_cli import Cache, JaxCacheError

from ..support import DAY, make_key, sample_bytes, snapshot

KEY = make_key("jit_f", "api")


def test_the_public_names_and_what_they_load(project):
    assert jaxcache_cli.__all__ == [
        "Cache",
        "JaxCacheError",
        "forbid_compiles",
        "install",
        "lookup",
        "profile",
        "uninstall",
        "why",
    ]
    key = project.add()
    code = f"""import sys, jaxcache_cli
cache = jaxcache_cli.Cache("cache")
cache.entries(), cache.explain("{key}"), cache.verify(), cache.prune(max_size=0), jaxcache_cli.install("cache")
print(sorted({{"jax", "jaxlib", "typer", "rich"}} & sys.modules.keys()))"""
    assert project.execute([sys.executable, "-c", code]).stdout == "[]\n"


def test_put_stores_the_bytes_as_given_and_keeps_the_first(project):
    with Cache(project.cache) as cache:
        assert cache.get(KEY) is None and not project.cache.exists()
        cache.put(KEY, b"any bytes")
        cache.put(KEY, b"others")
        assert cache.get(KEY) == (project.cache / f"{KEY}-cache").read_bytes() == b"any bytes"
    assert len((project.cache / f"{KEY}-atime").read_bytes()) == 8


def test_entries_explain_prune_and_verify(project):
    old, new = project.add("jit_old", age=9 * DAY), project.add("jit_new", b"junk", age=DAY)
    cache = Cache(project.cache)
    assert [(entry.key, entry.codec, entry.compile_seconds) for entry in cache.entries()] == [
        (new, None, None),
        (old, "zstd", 0),
    ]
    assert cache.entries()[0].last_used.utcoffset() == timedelta(0)
    assert cache.explain("old").key == old
    assert [problem.key for problem in cache.verify().problems] == [new]
    assert (
        cache.prune(older_than="7d", dry_run=True).removed == cache.prune(older_than=timedelta(days=7)).removed == [old]
    )
    assert cache.verify(fix=True).problems[0].fixed and cache.entries() == []


@pytest.mark.parametrize("key", ["../escape", "a/b", "a\\b", "", "a\0b", None])
def test_a_bad_key_is_refused(project, key):
    cache = Cache(project.cache)
    for call in (cache.get, cache.explain, lambda key: cache.put(key, b"x")):
        with pytest.raises(JaxCacheError, match="key"):
            call(key)
    assert not project.cache.exists()


def test_bad_arguments_name_their_cause(project, monkeypatch):
    (project.root / "file").touch()
    for cause, call in {
        "is a file": lambda: Cache(project.root / "file"),
        "not a size": lambda: Cache(project.cache, max_size="lots"),
        "is a URL": lambda: Cache("s3://bucket/x"),
        "must be bytes": lambda: Cache(project.cache).put(KEY, "text"),
        "never be evicted": lambda: Cache(project.cache, max_size=10**6).put("short", b""),
        "say what to prune": lambda: Cache(project.cache).prune(),
        "read-only": lambda: Cache(project.cache, read_only=True).prune(max_size=0),
        "unknown scheme": lambda: jaxcache_cli.install(remote="ftp://x/y"),
        "in no run": jaxcache_cli.why,
    }.items():
        with pytest.raises(JaxCacheError, match=cause):
            call()
    monkeypatch.setenv("JAXCACHE_READ_ONLY", "maybe")
    with pytest.raises(JaxCacheError, match="JAXCACHE_READ_ONLY"):
        Cache(project.cache)


def test_the_environment_supplies_the_defaults(project, monkeypatch):
    key = project.add()
    monkeypatch.setenv("JAX_COMPILATION_CACHE_MAX_SIZE", "100")
    Cache(project.cache).put(KEY, bytes(200))
    assert project.stored() == [key]
    monkeypatch.setenv("JAXCACHE_READ_ONLY", "1")
    before = snapshot(project.cache)
    with Cache(project.cache) as cache:
        cache.put(KEY, b"x")
        assert cache.get(key) == sample_bytes()
    assert snapshot(project.cache) == before


def test_a_full_disk_is_an_error_that_leaves_nothing_behind(project, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    Cache(project.cache).put(make_key("jit_f", 0), b"x")
    monkeypatch.setattr(os, "replace", full)
    with pytest.raises(JaxCacheError, match=r"No space left.*jaxcache prune"):
        Cache(project.cache).put(KEY, b"x")
    assert KEY not in project.stored() and not list(project.cache.glob(".jaxcache/tmp/*"))


def test_a_relative_directory_does_not_follow_chdir(project, monkeypatch):
    monkeypatch.chdir(project.root)
    cache = Cache("cache")
    monkeypatch.chdir("/")
    cache.put(KEY, b"x")
    assert project.stored() == [KEY]


def test_threads_share_one_cache(project):
    def round_trip(number):
        cache.put(key := make_key("jit_f", number % 50), b"%d" % (number % 50) * 100)
        return cache.get(key) in (None, b"%d" % (number % 50) * 100)

    with Cache(project.cache, max_size=4000) as cache, ThreadPoolExecutor(8) as pool:
        assert all(pool.map(round_trip, range(400)))
    assert 0 < sum(entry.size_bytes + 8 for entry in cache.entries()) <= 4000


def test_a_large_cache_is_read_in_a_worker_that_may_have_no_children(project):
    for seed in range(2000):
        project.add(seed=seed, atime=False)
    code = """import multiprocessing, jaxcache_cli
def checked(_):
    return jaxcache_cli.Cache().verify().checked
print(multiprocessing.get_context("fork").Pool(1).map(checked, [0]))"""
    assert project.execute([sys.executable, "-c", code]).stdout == "[2000]\n"
