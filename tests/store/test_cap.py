import fcntl
import os
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from jaxcache_cli import Cache
from jaxcache_cli.formats import entry
from jaxcache_cli.store import cap
from jaxcache_cli.store.local import LocalEntryStore

from ..support import OWN_PYTHON, finish, footprint, make_key, sample_bytes

VALUE = bytes(992)  # With its -atime file, 1000 bytes.


def key(number):
    return make_key("jit_f", number)


@pytest.fixture
def scans(monkeypatch):
    calls, scan = [], LocalEntryStore.scan
    monkeypatch.setattr(LocalEntryStore, "scan", lambda self, **options: calls.append(1) or scan(self, **options))
    return calls


def test_the_least_recently_used_goes_and_pins_stay(project):
    with Cache(project.cache, max_size=4000) as cache:
        for number in range(4):
            cache.put(key(number), VALUE)
        project.cli("pin", key(0))
        cache.get(key(1))
        cache.put(key(4), VALUE)
    assert project.stored() == sorted(map(key, (0, 1, 3, 4)))


def test_an_entry_over_the_cap_is_not_stored_and_evicts_nothing(project):
    with Cache(project.cache, max_size=2000) as cache:
        cache.put(key(0), VALUE)
        cache.put(key(1), bytes(2001))
    assert project.stored() == [key(0)]


@pytest.mark.parametrize("size", [100, 2000])
def test_scans_are_rarer_in_proportion_to_their_cost(project, scans, size):
    with Cache(project.cache, max_size=size * 1000) as cache:
        for number in range(size + 400):
            cache.put(key(number), VALUE)
    assert footprint(project.cache) <= size * 1000
    assert len(scans) <= 2 + 400 / (size * cap.HEADROOM)


def test_a_counted_directory_is_not_scanned_again(project, scans):
    for number in range(3):
        with Cache(project.cache, max_size="1M") as cache:
            cache.put(key(number), VALUE)
    assert len(scans) == 1


def test_what_others_added_is_counted_by_the_time_we_close(project):
    with Cache(project.cache, max_size=5000) as cache:
        cache.put(key(0), VALUE)
    time.sleep(0.02)  # One tick of the file system's clock.
    for _ in range(10):
        project.add(data=VALUE, age=100)
    with Cache(project.cache, max_size=5000) as cache:
        cache.put(key(1), VALUE)
    assert footprint(project.cache) <= 5000 and key(1) in project.stored()


def test_a_damaged_total_is_counted_again(project):
    for number in range(4):
        with Cache(project.cache, max_size=2000) as cache:
            cache.put(key(number), VALUE)
        (project.cache / cap.LEDGER).write_bytes(b"\xff garbage")
    assert footprint(project.cache) == 2000


def test_eviction_waits_for_jaxs_lock_and_overshoots_only_as_stated(project):
    with Cache(project.cache, max_size=20_000) as cache:
        for number in range(20):
            cache.put(key(number), VALUE)
        with open(project.cache / ".lockfile", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            for number in range(20, 30):
                cache.put(key(number), VALUE)
            assert set(map(key, range(21))) <= set(project.stored())
            assert footprint(project.cache) == 20_000 * (1 + cap.OVERSHOOT)
    assert footprint(project.cache) <= 20_000


def test_a_put_lets_the_removal_of_its_keys_last_entry_finish(project, monkeypatch):
    monkeypatch.setattr("jaxcache_cli.store.local._PUT_TIMEOUT_SECONDS", 60)
    cache = Cache(project.cache)
    cache.put(key(0), VALUE)
    with ThreadPoolExecutor() as pool, open(project.cache / ".lockfile", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        (project.cache / f"{key(0)}-cache").unlink()
        assert not wait([pool.submit(cache.put, key(0), VALUE)], timeout=0.2).done
        (project.cache / f"{key(0)}-atime").unlink()
    assert project.stored() == [key(0)] and (project.cache / f"{key(0)}-atime").exists()


CHURN = """
import hashlib, random, sys
from jaxcache_cli import Cache
from jaxcache_cli.formats import entry
plain, rng = entry.decompress(open("sample", "rb").read())[4:], random.Random(sys.argv[1])
with Cache("cache", max_size=200_000) as cache:
    for _ in range(int(sys.argv[2])):
        number = rng.randrange(150)
        key = "jit_f-" + hashlib.sha256(b"%d" % number).hexdigest()
        value = entry.compress(number.to_bytes(4, "big") + plain, "zstd")
        cache.put(key, value) if rng.random() < 0.5 else None
        assert cache.get(key) in (None, value), "WRONG BYTES"
        cache.prune(max_size=100_000) if rng.random() < 0.02 else None
"""
STOCK_WRITER = """
import hashlib, os, time
from jax._src.lru_cache import LRUCache
cache, value, puts = LRUCache("cache", max_size=200_000), open("sample", "rb").read(), 0
while not os.path.exists("stop"):
    cache.put("jit_stock-" + hashlib.sha256(b"%d" % puts).hexdigest(), value)
    puts += 1
    print(puts, flush=True) if puts == 1 else time.sleep(0.01)
print(puts)
"""


@pytest.mark.jax
def test_eight_processes_killed_at_random_beside_a_capped_stock_jax(project):
    (project.root / "sample").write_bytes(sample_bytes())
    project.write("churn.py", CHURN)
    stock = project.start([OWN_PYTHON.path, project.write("stock.py", STOCK_WRITER)])
    assert stock.stdout.readline() == "1\n"
    rng = random.Random(7)
    workers = [project.start([sys.executable, "churn.py", seed, 10**9]) for seed in range(8)]
    for seed in range(8, 24):
        time.sleep(rng.uniform(0.1, 0.4))
        victim = workers.pop(rng.randrange(8))
        victim.kill()
        assert finish(victim, -9).stderr == ""
        workers.append(project.start([sys.executable, "churn.py", seed, 10**9]))
    for worker in workers:
        worker.kill()
        assert finish(worker, -9).stderr == ""
    (project.root / "stop").touch()
    assert int(finish(stock).stdout) > 5
    for worker in [project.start([sys.executable, "churn.py", seed, 100]) for seed in range(8)]:
        finish(worker)
    result = Cache(project.cache).verify(deep=True)
    assert result.checked > 0 and {problem.kind for problem in result.problems} <= {"orphan-atime"}
    assert sum(2 * 4 + path.stat().st_size for path in project.cache.glob("*-cache")) <= 200_000


@pytest.mark.parametrize("step", range(1, 5))
def test_a_put_that_dies_at_any_step_leaves_a_whole_entry_or_none(project, step):
    data = entry.compress(entry.decompress(sample_bytes()), "zstd")
    (project.root / "value").write_bytes(data)
    Cache(project.cache).put(key(0), data)
    code = f"""
        import os, jaxcache_cli
        calls = []
        def dying(real):
            def call(*args):
                calls.append(1)
                len(calls) == {step} and os._exit(9)
                return real(*args)
            return call
        os.replace, os.pwrite, os.unlink = dying(os.replace), dying(os.pwrite), dying(os.unlink)
        jaxcache_cli.Cache("cache").put("{key(1)}", open("value", "rb").read())
    """
    done = project.execute([sys.executable, project.write("die.py", code)], status=None)
    assert done.returncode == (9 if step < 4 else 0)
    assert Cache(project.cache, read_only=True).get(key(1)) == (data if step > 2 else None)
    assert all(os.path.exists(project.cache / f"{stored}-atime") for stored in project.stored())
