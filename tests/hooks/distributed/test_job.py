"""Every rank hits on the next launch, little is written or listed twice, and the job is one run."""

import collections
import shutil

import pytest

from jaxcache_cli.store.remote import open_entries

from ...jobs import SAME_KEYS, SHARE_BINARY, forked_job, launch, machines, outcomes, rank_program
from ...support import COUNT_WRITES, SETTLE, Project, writes_of

pytestmark = pytest.mark.jax

PROGRAMS = """
check(compiled("step"), "step")
def local(x):
    return x + 1
def own(x):
    return x * (rank + 2)
assert [float(jax.jit(each)(np.float32(1))) for each in (local, own)] == [2, rank + 2]
"""


# Many ranks on few cores are slow to start their helpers.
PATIENT = """
from _jaxcache.hooks.remote import client as remote, connection
remote.BUDGET_SECONDS = remote.ANSWER_SECONDS = connection.ANSWER_SECONDS = 60
remote.LISTING_WAIT_SECONDS = float(os.environ.get("LISTING_WAIT", 60))
"""


# A rank starts loading at its first request. Here that is for a program that is never stored.
BEFORE_LOADING = """
jax.config.update("jax_persistent_cache_min_compile_time_secs", 100)
compiled("opening")
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
settle()
"""
# Both ranks compile both programs, and each is the first to finish one.
EACH_STORES_ONE = """
def in_step(*arguments, compile=getattr(compiler, COMPILE), **options):
    client.wait_at_barrier(f"missed{storer}", 60_000)
    if rank != storer:
        client.blocking_key_value_get(f"stored{storer}", 60_000)
    return compile(*arguments, **options)
setattr(compiler, COMPILE, in_step)
for storer in range(2):
    compiled(f"of_rank_{storer}")
    if rank == storer:
        client.key_value_set(f"stored{storer}", "")
"""


def scores(ranks):
    assert [rank.warnings for rank in ranks] == [[]] * len(ranks)
    return [rank.score for rank in ranks]


def test_three_ranks_hit_on_their_own_disks_on_new_ones_and_finish_with_one_warm(s3, on_release):
    old, new = (machines(on_release, names, PATIENT, PROGRAMS) for names in ("abc", "def"))
    flags, all_hit = ["--remote", s3.url], [(3, 3)] * 3
    assert [requests for _, requests in scores(launch(old, flags=flags))] == [3] * 3
    uploads = [path for method, path, _ in s3.proxy.requests if method == "PUT" and path.endswith("-cache")]
    assert len(uploads) == len(open_entries(s3.url).keys()) == (5 if on_release.python.at_least("0.12.2") else 9)
    assert scores(launch(old, flags=["--fail-on-miss"])) == all_hit
    assert scores(launch(new, flags=[*flags, "--fail-on-miss"])) == all_hit
    assert [len(host.stored()) for host in new] == [3] * 3
    for host in new[1:]:
        shutil.rmtree(host.cache)
    # With keys of their own, the others cannot use rank 0's entry, and stock JAX would wait for one in vain.
    others = "hit hit" if on_release.python.at_least("0.12.2") else "miss miss"
    assert outcomes(*launch(new, env=SHARE_BINARY)) == {"step": f"hit {others}"}
    report = new[1].json("why")
    assert (report["ranks"], {miss["rank"] for miss in report["misses"]}) == (3, {1})
    assert report["notices"][0].startswith("this leaves out ranks 0, 2,")
    assert "no journal here of ranks 0, 2" in new[1].fails("prune", "--unused")


def test_ranks_that_share_a_directory_write_each_thing_once_and_are_one_run(project):
    rank_program(project, SAME_KEYS, COUNT_WRITES, "client.wait_at_barrier('start', 60_000)", PROGRAMS)
    hosts = [Project(project.root) for _ in range(3)]
    for host, home in zip(hosts, ["first", "second", "second"], strict=True):
        host.env["XDG_CACHE_HOME"] = project.root / home
    cold = launch(hosts)
    written = sum(map(writes_of, cold), collections.Counter())
    for part in ("-cache", "/records/", "/history/functions/"):
        assert {times for name, times in written.items() if part in name} == {1}
    stale, stored = project.add("jit_stale"), project.stored()
    reports = [host.json("why") for host in hosts] + [project.json("why", "-d", "cache")]
    assert all(
        (report["run"], report["requests"], report["notices"]) == (reports[0]["run"], 9, []) for report in reports
    )
    assert {miss["reason"] for miss in reports[2]["misses"]} == {"new"}
    assert sorted(miss["rank"] for miss in reports[0]["misses"] if miss["function"] == "own") == [0, 1, 2]
    assert len(hosts[1].json("why", "--list")["runs"]) == len(list(project.cache.glob(".jaxcache/runs/*"))) == 1

    for miss in reports[0]["misses"]:
        if miss["function"] == "own" and miss["rank"]:
            (project.cache / f"{miss['key']}-cache").unlink()
    warm = launch(hosts)
    assert scores(warm) == [(3, 3), (2, 3), (2, 3)]
    used = sum(map(writes_of, warm), collections.Counter())
    assert [times for name, times in used.items() if name.endswith("-atime") and "jit_step" in name] == [1]
    shown, profile = hosts[0].cli("why").stdout, hosts[0].json("profile", "--html", "page.html")
    assert "main.py on 3 ranks" in shown and "On ranks 1-2." in shown
    assert {row["function"]: row["missed_on_ranks"] for row in profile["functions"] if row["misses"]} == {"own": [1, 2]}
    assert "missed on ranks 1-2." in hosts[2].cli("profile").stdout
    assert "On rank 2." in (hosts[0].root / "page.html").read_text()
    assert project.json("prune", "--unused")["removed"] == [stale] and len(project.stored()) == len(stored) - 1


def test_every_rank_loads_ahead_what_any_of_them_has_stored(project):
    """Whichever keeps the list has stored only one of these, and JAX gives rank 0 other options than the rest."""
    rank_program(project, SAME_KEYS, SETTLE, BEFORE_LOADING, EACH_STORES_ONE)
    for loaded_ahead in (0, 4):
        launch([project] * 2)
        assert project.json("profile")["loaded_ahead"] == loaded_ahead


def kinds_of_requests(proxy):
    def kind(method, path):
        return "list" if "list-type" in path else "format" if path.endswith("/format") else method

    counted = collections.Counter(kind(method, path) for method, path, _ in proxy.requests)
    proxy.requests.clear()
    return dict(counted)


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_what_a_job_asks_of_the_bucket(s3, project, ranks):
    """As docs/jobs.md states it."""
    entries, flags = 2, ["--remote", s3.url]
    rank_program(project, SAME_KEYS, PATIENT, "compiled('first'), compiled('second')")
    forked_job(project, ranks, flags=flags)
    cold = kinds_of_requests(s3.proxy)
    assert 3 <= cold.pop("format") <= 1 + 2 * min(ranks, entries)
    assert cold == {"list": 3, "HEAD": entries, "PUT": 3 * entries}
    warm = forked_job(project, ranks, disks="new", flags=[*flags, "--fail-on-miss"])
    assert kinds_of_requests(s3.proxy) == {"list": 3, "format": 1 + ranks, "GET": 2 * ranks * entries}
    assert warm.report["hits"] == ranks * entries


def test_a_job_whose_listing_is_slow_asks_for_its_keys_and_one_with_no_remote_goes_on(s3, project):
    rank_program(project, SAME_KEYS, PATIENT, "compiled('step')")
    flags = ["--remote", s3.url]
    forked_job(project, 2, flags=flags)
    s3.proxy.fault = lambda method, path: "stall" if "list-type" in path else None
    assert outcomes(forked_job(project, 2, disks="slow", flags=flags, env={"LISTING_WAIT": 0.2})) == {"step": "hit hit"}
    s3.proxy.fault = lambda method, path: 403
    refused = forked_job(project, 2, disks="refused", flags=flags)
    assert [miss["reason"] for miss in refused.report["misses"]] == ["remote-unavailable"] * 2
    assert len(refused.warnings) == 1 and "refused the credentials" in refused.warnings[0]


def test_a_folder_remote_learns_of_each_ranks_uses(project):
    rank_program(project, PATIENT, PROGRAMS)
    flags = ["--remote", project.root / "remote"]
    forked_job(project, 2, flags=flags)
    uses = list(project.root.glob("remote/*-atime"))
    for use in uses:
        use.write_bytes(bytes(8))
    forked_job(project, 2, flags=[*flags, "--fail-on-miss"])
    assert len(uses) >= 4 and all(use.read_bytes() != bytes(8) for use in uses)


NOT_WRITERS = """
from jax._src import compilation_cache, lru_cache
ours, compilation_cache._cache = compilation_cache._cache, lru_cache.LRUCache("theirs", max_size=-1)
compiled("own_object")
compilation_cache._cache = ours
jax.config.update("jax_persistent_cache_min_compile_time_secs", 100)
compiled("quick")
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.config.update("jax_persistent_cache_min_entry_size_bytes", 1 << 30)
compiled("small")
jax.config.update("jax_persistent_cache_min_entry_size_bytes", 0)
jax.config.update("jax_compilation_cache_dir", "../shared")
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0 if rank else 100)
in_turn("slow_on_one", 0)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.config.update("jax_compilation_cache_dir", "./cache")
jax.distributed.shutdown()
def afterwards(x):
    return x + 1
jax.jit(afterwards)(np.float32(1))
"""


def test_what_a_later_rank_does_not_store_and_what_would_help(project):
    rank_program(project, SAME_KEYS, NOT_WRITERS)
    done = forked_job(project, 2)
    misses = {miss["function"]: miss for miss in done.report["misses"] if miss["rank"] == 1}
    assert {name: miss["not_stored"] for name, miss in misses.items()} == {
        "own_object": "not-writer",
        "quick": "below-threshold",
        "small": "below-threshold",
        "slow_on_one": None,
        "afterwards": "not-writer",
    }
    assert len(project.stored(project.root / "shared")) == 1
    assert "instead of that object" in misses["own_object"]["remedy"] and "shutdown()" in misses["afterwards"]["remedy"]
    assert [entry.parts[-3] for entry in project.root.glob("disk?/*/*-cache")] == ["disk0"] * 2
