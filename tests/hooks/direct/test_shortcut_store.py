"""Shortcuts as stored things: damaged, pruned, and carried to other machines."""

import json
import tarfile

import pytest

from ...support import Project, snapshot
from .programs import run, shortcuts, write_program

pytestmark = pytest.mark.jax


def test_damage_to_a_shortcut_means_tracing(confirmed):
    [path] = shortcuts(confirmed.cache)
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    done = run(confirmed)
    assert (done.state, done.report["hits"], done.report["direct_hits"], done.warnings) == ("recording", 1, 0, [])


@pytest.mark.parametrize(("harm", "reason"), [("unlink", "evicted"), ("cut", "corrupt")])
def test_without_its_entry_it_traces_and_then_hits_again(confirmed, harm, reason):
    entry = confirmed.entry("step")
    entry.unlink() if harm == "unlink" else entry.write_bytes(entry.read_bytes()[:-9])
    done = run(confirmed)
    assert (done.state, done.message) == ("recording", "it was traced, because its entry was missing")
    assert (done.report["requests"], done.miss("step")["reason"]) == (1, reason)
    assert run(confirmed).state == "hit"


def test_it_goes_with_its_entry_which_a_direct_hit_keeps_in_use(confirmed):
    confirmed.add("jit_other")
    run(confirmed)
    confirmed.cli("prune", "--unused")
    assert len(confirmed.stored()) == len(shortcuts(confirmed.cache)) == 1
    assert confirmed.json("verify", "--deep")["problems"] == []
    confirmed.cli("prune", "--all")
    assert not shortcuts(confirmed.cache)


def test_a_read_only_cache_serves_and_is_left_as_it_was(confirmed):
    before = snapshot(confirmed.cache)
    assert run(confirmed, "--read-only").state == "hit"
    assert run(confirmed, "--read-only", factor=2, env={"RATE": 4}).state == "changed"
    assert snapshot(confirmed.cache) == before


def test_it_travels_in_a_bundles_manifest(direct, confirmed_once):
    write_program(direct)
    direct.cli("pack", "-o", "bundle.tar", "--dir", confirmed_once.cache)
    with tarfile.open(direct.root / "bundle.tar") as bundle:
        assert not [name for name in bundle.getnames() if "direct" in name]
        assert len(json.load(bundle.extractfile("manifest.json"))["shortcuts"]) == 1
    direct.cli("unpack", "bundle.tar", "--python", direct.python.path)
    assert run(direct, "--fail-on-miss").state == "hit"


def test_it_travels_by_push_and_pull(direct, confirmed_once, s3):
    write_program(direct)
    direct.cli("push", s3.url, "--dir", confirmed_once.cache)
    direct.cli("pull", s3.url, "--python", direct.python.path)
    assert run(direct, "--fail-on-miss").state == "hit"


def test_three_fresh_machines_share_it_through_the_remote(direct, s3):
    states = []
    for name in ("first", "second", "third"):
        machine = Project(direct.root / name, direct.python)
        write_program(machine)
        states.append(run(machine, "--remote", s3.url).state)
    assert states == ["recording", "recording", "hit"] and len(shortcuts(machine.cache)) == 1
