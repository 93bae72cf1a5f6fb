"""Uploads on a slow link, and those that fail or are cut off."""

import random
import signal
import threading
import time

import pytest

from jaxcache_cli.channel import Channel
from jaxcache_cli.errors import RemoteError
from jaxcache_cli.formats import entry
from jaxcache_cli.hooks.remote.helper import _Helper
from jaxcache_cli.ops.transfer.push_pull import push
from jaxcache_cli.store.backends import bucket, upload_pacing
from jaxcache_cli.store.opening import open_entries
from jaxcache_cli.store.parallel import no_progress

from ...servers import s3_client
from ...support import JAXCACHE, finish, wait_for


def add_large(project, megabytes):
    return project.add(data=entry.compress(bytes(4) + random.Random(0).randbytes(int(megabytes * 1e6)), "zstd"))


def push_here(project, url):
    cache = open_entries(str(project.cache))
    return push(cache, cache.scan(), url, no_progress)


def unfinished_uploads(s3, moto):
    return s3_client(moto[0]).list_multipart_uploads(Bucket=s3.url.split("/")[2]).get("Uploads", [])


def parts_sent(s3):
    return sum("partNumber" in path for _, path, _ in s3.proxy.requests)


@pytest.fixture
def scaled_down(monkeypatch):
    monkeypatch.setattr(bucket, "_ANSWER_SECONDS", 1)
    monkeypatch.setattr(upload_pacing, "WHOLE_UP_TO_BYTES", 4_000_000)


def test_uploads_on_a_slow_link_do_not_time_out(s3, project, scaled_down):
    keys = [add_large(project, megabytes) for megabytes in (3.9, 5.3)]
    s3.proxy.bytes_per_second = 3.3e6
    assert push_here(project, s3.url).copied == 2 and parts_sent(s3) == 2
    remote = open_entries(s3.url).store
    assert all(remote.read(f"{key}-cache") == (project.cache / f"{key}-cache").read_bytes() for key in keys)


@pytest.mark.parametrize("is_quick", [True, False])
def test_uploads_go_together_only_on_a_link_that_has_proved_quick(s3, project, monkeypatch, is_quick):
    monkeypatch.setattr(upload_pacing, "SLOWEST_BYTES_PER_SECOND", 1000 if is_quick else 1e9)
    monkeypatch.setattr(upload_pacing, "_LATENCY_SECONDS", 0)
    under_way, counts, pair = [], [], threading.Barrier(2)

    def count(request, body, forward):
        if len(body) > 1e6:
            under_way.append(request)
            counts.append(len(under_way))
            pair.wait(60) if is_quick and len(counts) > 1 else time.sleep(0.1)
            under_way.remove(request)
        return forward()

    s3.proxy.limit = count
    for _ in range(3):
        add_large(project, 1.1)
    assert push_here(project, s3.url).copied == 3 and counts == [1, 1, 2 if is_quick else 1]


@pytest.mark.parametrize("megabytes", [2, 6])
def test_a_stall_ends_the_push_and_leaves_no_parts(s3, moto, project, scaled_down, monkeypatch, megabytes):
    monkeypatch.setattr(upload_pacing, "SLOWEST_BYTES_PER_SECOND", 1e9)
    add_large(project, megabytes)
    s3.proxy.fault = lambda method, path: "stall" if method == "PUT" and "-cache" in path else None
    with pytest.raises(RemoteError, match="timed out"):
        push_here(project, s3.url)
    assert unfinished_uploads(s3, moto) == []


def test_ctrl_c_aborts_an_upload_in_parts(s3, moto, project):
    add_large(project, 45)
    s3.proxy.bytes_per_second = 30e6
    process = project.start([*JAXCACHE, "push", s3.url])
    wait_for(lambda: any("uploads" in path for _, path, _ in s3.proxy.requests))
    process.send_signal(signal.SIGINT)
    assert "Traceback" not in finish(process, 130).stderr
    assert unfinished_uploads(s3, moto) == open_entries(s3.url).keys() == []


def test_ctrl_c_does_not_wait_for_a_stalled_upload(s3, project):
    add_large(project, 25)  # It would count as stalled only after `finish` has given up.
    s3.proxy.fault = lambda method, path: "stall" if method == "PUT" and "-cache" in path else None
    process = project.start([*JAXCACHE, "push", s3.url])
    wait_for(lambda: any(method == "PUT" and "-cache" in path for method, path, _ in s3.proxy.requests))
    process.send_signal(signal.SIGINT)
    assert finish(process, 130).stderr.strip() == ""


def test_the_hooks_send_no_parts_since_their_helper_may_be_killed(s3, project, scaled_down):
    opening = {"remote": s3.url, "local": str(project.cache), "path": [], "lists": True}
    key, helper = add_large(project, 6), _Helper(opening, Channel())
    helper.handle({"kind": "upload", "key": key, "place": None, "damaged": []})
    assert helper.flush(60) == {"done": 1, "problem": None}
    assert (open_entries(s3.url).keys(), parts_sent(s3)) == ([key], 0)
