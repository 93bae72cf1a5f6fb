"""Capped puts, opening and closing the cache included."""

import itertools
import os
import shutil
import time

from jaxcache_cli import Cache

from .caches import build, new_key, real_entries

PUTS = 2000


def _filled(bench, count):
    """As a capped JAX leaves a cache. Returns it and what a cap would count."""
    shutil.rmtree(bench.root / f"capped-{count}", ignore_errors=True)
    folder = build(bench.root, count, hooked=False, name=f"capped-{count}")
    total = 0
    for item in list(os.scandir(folder)):
        (folder / item.name.replace("-cache", "-atime")).write_bytes(item.stat().st_mtime_ns.to_bytes(8, "little"))
        total += item.stat().st_size + 8
    return folder, total


def measure(bench):
    from jax._src.lru_cache import LRUCache

    values, keys = itertools.cycle(data for data, _ in real_entries(bench.root)), map(new_key, itertools.count())

    def ours(folder, cap, *, undo):
        def run():
            batch = [(next(keys), next(values)) for _ in range(PUTS)]
            started = time.perf_counter()
            with Cache(folder, max_size=cap) as cache:
                for pair in batch:
                    cache.put(*pair)
            seconds = time.perf_counter() - started
            for key, _ in batch if undo else ():
                (folder / f"{key}-cache").unlink()
                (folder / f"{key}-atime").unlink()
            return seconds / PUTS

        return run

    def stock(folder, cap):
        def run():
            started = time.perf_counter()
            LRUCache(str(folder), max_size=cap).put(next(keys), next(values))
            return time.perf_counter() - started

        return run

    (large, total), (small, small_total) = _filled(bench, bench.entries), _filled(bench, 100)
    work = f"A put at {bench.entries:,} entries"
    bench.compare(
        f"{work}, below the cap", "stock JAX's", ours(large, 2 * total, undo=True), stock(large, 2 * total), faster=1000
    )
    at_cap, theirs, few = bench.best(
        ours(large, total, undo=False), stock(large, total), ours(small, small_total, undo=False)
    )
    bench.row(f"{work}, at the cap", "stock JAX's", at_cap, theirs, faster=1000)
    bench.row("The same", "ours at 100 entries", at_cap, few, at_most=2)
    shutil.rmtree(large)
