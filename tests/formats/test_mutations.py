"""Each reader gives a result or a JaxCacheError, whatever has been done to its input."""

import contextlib
import random

import pytest

from jaxcache_cli import JaxCacheError
from jaxcache_cli.errors import FormatError, UnsupportedError
from jaxcache_cli.formats import aot, container, entry, executable, exported, hlo, options, releases, wire

from ..support import DATA, sample

RELEASES = ["cpu-0.4.30", "cpu-0.6.2", "cpu-0.12.1", "cuda-0.10.2", "cuda-0.12.1", "tpu-0.10.2", "tpu-0.12.1"]


def executable_of(release):
    return entry.decompress(sample(release, "sharded_step").read_bytes())[4:]


def mutations(data, seed, number):
    rng = random.Random(seed)
    for _ in range(number):
        changed = bytearray(data)
        for _ in range(rng.choice([1, 1, 3, 20])):
            at = rng.randrange(min(len(changed), rng.choice([64, 4000, len(changed)])))
            changed[at : at + rng.choice([1, 1, 1, 0, 9])] = rng.choice([b"\xff", b"\0", b"\xff" * 9, rng.randbytes(1)])
        yield memoryview(bytes(changed[: rng.randrange(len(changed))] if rng.random() < 0.2 else changed))


def outcomes(read, inputs):
    """How many inputs were read and how many refused. Any other exception fails the test."""
    read_count = total = 0
    for data in inputs:
        total += 1
        with contextlib.suppress(JaxCacheError):
            read_count += read(data) is not None
    return read_count, total - read_count


@pytest.mark.parametrize("release", RELEASES)
def test_executables(release):
    def read(data):
        facts = executable.read_executable(data)
        container.check_framing(data)
        executable.check_structure(data)
        options.cache_path(facts.options or b"")
        return releases.changed_options(facts.options or b"", releases.estimate_release(facts.options or b"") or ["9"])

    assert all(outcomes(read, mutations(executable_of(release), release, 200)))


@pytest.mark.parametrize("release", ["0.4.30", "0.8.3", "0.12.1"])
def test_exported_and_pickles(release):
    assert all(outcomes(exported.read_exported, mutations((DATA / f"exported/{release}.bin").read_bytes(), 1, 500)))
    assert all(outcomes(exported.find_module, mutations((DATA / f"exported/{release}.bin").read_bytes(), 2, 500)))
    assert all(outcomes(aot.find_executable, mutations((DATA / f"aot/{release}.pkl").read_bytes(), 3, 500)))


@pytest.mark.parametrize("release", [release for release in RELEASES if release != "tpu-0.10.2"])
def test_a_cut_executable_is_damage(release):
    data = executable_of(release)
    container.check_framing(memoryview(data))
    for length in (len(data) // 2, len(data) - 1):
        with pytest.raises(FormatError):
            container.check_framing(memoryview(data[:length]))


def test_a_future_layout_is_not_damage_and_gives_what_its_header_has():
    header = bytes(container.split_header(memoryview(executable_of("cpu-0.12.1")))[0])
    future = memoryview(wire.encode_varint(len(header)) + header + b"XLA9" + bytes(500))
    with pytest.raises(UnsupportedError):
        container.check_framing(future)
    facts = executable.read_executable(future)
    assert (facts.module, facts.platform, facts.parameters) == ("jit_sharded_step", None, None)
    assert facts.unread


def test_nesting_and_field_counts_are_limited():
    shape = b"\x10\x0b"
    for _ in range(100):
        shape = b"\x10\x0d" + wire.encode_field(4, shape)
    with pytest.raises(UnsupportedError, match="nested more than"):
        list(hlo._leaves(wire.Message(shape)))
    with pytest.raises(UnsupportedError, match="fields"):
        wire.Message(b"\x08\x01" * (wire.MAX_FIELDS + 1))


@pytest.mark.parametrize("release", RELEASES[1:])
def test_editing_the_path_changes_nothing_else(release):
    original = bytes(container.open_container(memoryview(executable_of(release))).options)
    for path, hashed in {"/" + "long/" * 60: ("/" + "long/" * 60)[:-1], "./a//b/": "a/b", ".": ".", "/": "/"}.items():
        moved = options.with_cache_path(original, path)
        assert options.cache_path(moved) == hashed
        assert options.with_cache_path(moved, "cache") == original
