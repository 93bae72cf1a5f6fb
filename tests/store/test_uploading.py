"""Each name on a remote is written once, and a record is true of the entry beside it."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from jaxcache_cli.errors import BlockedError
from jaxcache_cli.formats import entry
from jaxcache_cli.ops.transfer.push_pull import push
from jaxcache_cli.store import entries
from jaxcache_cli.store.backends import bucket
from jaxcache_cli.store.backends.base import ALIASES, RECORDS, TEMPORARY
from jaxcache_cli.store.opening import open_entries
from jaxcache_cli.store.parallel import no_progress
from jaxcache_cli.store.remote import Remote

from ..limits import WriteLimits, without_conditions
from ..support import DATA

SAMPLES = open_entries(str(DATA / "format-1/cache"))
KEY = min(SAMPLES.keys())


def record_of(build):
    return SAMPLES.record(KEY).with_header(build=build)


def upload(url, build):
    """As a machine of its own. The entry's bytes tell its build."""
    data = entry.compress(bytes(4) + (build or "unrecorded").encode(), "zstd")
    return Remote(url).upload(KEY, lambda: iter([data]), build and record_of(build))


def builds_at(url):
    """That of the entry, and that which its record names."""
    remote = open_entries(url)
    return entry.decompress(remote.store.read(f"{KEY}-cache"))[4:].decode(), remote.record(KEY).header["build"]


def push_sample(project, url):
    cache = open_entries(str(project.cache))
    cache.put(KEY, SAMPLES.store.read(f"{KEY}-cache"), record_of("ours"))
    return push(cache, cache.scan(), url, no_progress)


@pytest.fixture
def create_only(s3):
    s3.proxy.limit = WriteLimits(may_delete=False)
    return s3


@pytest.fixture
def five_minutes_later(monkeypatch):
    monkeypatch.setattr(entries, "is_settled", lambda modified_ns: True)


def test_push_and_pin_write_each_name_once_and_need_not_delete(any_bucket, project):
    any_bucket.proxy.limit = limits = WriteLimits(may_delete=False)
    shutil.copytree(DATA / "format-1/cache", project.cache)
    for copied in (8, 6):
        for _ in range(6):
            project.add()
        assert project.json("push", any_bucket.url)["copied"] == copied
    written = [path for method, path, _ in any_bucket.proxy.requests if method == "PUT"]
    assert limits.refused == [] and len(written) == len(set(written)) == 1 + 14 + 2 + 2
    for _ in range(2):
        project.cli("pin", KEY, "-d", any_bucket.url)
    assert open_entries(any_bucket.url).pins() == {KEY}


@pytest.mark.parametrize("builds", [["one"] * 4, ["one", "two", "three", None]], ids=["alike", "different"])
def test_machines_that_upload_a_key_at_once_leave_one_entry_and_its_record(create_only, builds):
    together, recorded = threading.Barrier(len(list(filter(None, builds)))), threading.Event()

    def in_step(method, path):
        if method == "PUT" and "/records/" in path:
            together.wait(60)
        elif method == "PUT" and path.endswith("-cache"):
            recorded.set()

    def attempt(build):
        assert build or recorded.wait(60)
        try:
            return upload(create_only.url, build)
        except BlockedError:
            assert len(set(builds)) > 1
            return False

    create_only.proxy.fault = in_step
    with ThreadPoolExecutor(4) as pool:
        outcomes = list(pool.map(attempt, builds))
    assert outcomes.count(True) == 1 and builds_at(create_only.url) == (builds[outcomes.index(True)],) * 2


def test_a_record_that_an_interrupted_push_left_gets_its_entry(create_only, project):
    (remote := open_entries(create_only.url)).store.write(f"{RECORDS}/{KEY}", record_of("ours").encode())
    assert push_sample(project, create_only.url).copied == 1
    assert (remote.keys(), len(remote.store.names(ALIASES))) == ([KEY], 1)


@pytest.mark.parametrize("build", ["ours", None])
def test_another_builds_record_never_comes_to_describe_our_entry(create_only, request, build):
    url, limits = create_only.url, create_only.proxy.limit
    open_entries(url).store.write(f"{RECORDS}/{KEY}", record_of("theirs").encode())
    with pytest.raises(BlockedError, match="has just begun"):
        upload(url, build)
    request.getfixturevalue("five_minutes_later")
    with pytest.raises(BlockedError, match="may not delete"):
        upload(url, build)
    assert open_entries(url).keys() == []
    limits.may_delete = True
    limits.let_a_second_pass()
    assert upload(url, build) and builds_at(url) == (build or "unrecorded", None)


def test_damage_that_may_not_be_deleted_holds_up_no_other_entry(create_only, project):
    remote, limits = open_entries(create_only.url), create_only.proxy.limit
    remote.store.write(f"{KEY}-cache", b"damaged")
    remote.store.write(f"{RECORDS}/{KEY}", record_of("theirs").encode())
    project.add()
    result = push_sample(project, create_only.url)
    assert result.copied == 1 and [problem.key for problem in result.problems] == [KEY]
    assert "may not delete" in result.problems[0].reason
    create_only.proxy.limit = lambda request, body, forward: forward()
    assert push_sample(project, create_only.url).copied == 1 and remote.record(KEY).header["build"] == "ours"
    assert len(limits.refused) == 1


def test_a_retry_outlasts_the_limit_of_one_write_a_second(s3):
    s3.proxy.limit = WriteLimits()
    store = open_entries(s3.url).store
    assert [store.write_new("name", data) for data in (b"first", b"second")] == [True, False]


@pytest.fixture
def short_pauses(monkeypatch):
    monkeypatch.setattr(bucket, "_REWRITE_SECONDS", 0)
    monkeypatch.setattr(bucket, "_WRITING", bucket._WRITING._replace(pause_seconds=0.001))


@pytest.mark.parametrize("fault", ["unanswered", "reset", 409])
def test_a_write_that_breaks_off_is_repeated_and_overwrites_nothing(create_only, short_pauses, fault):
    faults, store = [fault], open_entries(create_only.url).store
    create_only.proxy.fault = lambda method, path: faults.pop() if faults else None
    store.write_new("name", b"data")
    assert store.read("name") == b"data" and not faults


def test_a_store_without_conditional_writes_still_takes_uploads(s3, short_pauses):
    s3.proxy.limit = without_conditions
    assert upload(s3.url, "ours") and builds_at(s3.url) == ("ours", "ours")


def test_a_probe_that_could_not_be_deleted_goes_at_a_prune(create_only, five_minutes_later):
    remote = open_entries(create_only.url)
    remote.store.write(f"{TEMPORARY}/not-ours", b"")
    assert not remote.probe_writing() and len(remote.store.names(TEMPORARY)) == 2
    create_only.proxy.limit = lambda request, body, forward: forward()
    remote.remove_leftovers()
    assert remote.probe_writing() and remote.store.names(TEMPORARY) == ["not-ours"]
