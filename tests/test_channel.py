"""The channel to a child process, with children that do as each test says."""

import os
import signal
import sys
import time
from pathlib import Path
from typing import TypedDict

import pytest

from jaxcache_cli import channel
from jaxcache_cli.channel import (
    ChannelClosedError,
    ChannelError,
    ChannelTimeoutError,
    Child,
    DetachedChild,
    UnexpectedMessageError,
)

PRELUDE = f"""
import os, sys, time
sys.path.insert(0, {str(Path(channel.__file__).parents[1])!r})
from jaxcache_cli.channel import ParentChannel
parent = ParentChannel()
"""
ECHO = "for message in parent.messages(dict): print('noise'), parent.send(message)"


class Files(TypedDict):
    files: dict[str, bytes]


@pytest.fixture
def start():
    children = []

    def start(code, kind=Child):
        children.append(child := kind([sys.executable, "-c", PRELUDE + code]))
        child.start()
        return child

    yield start
    for child in children:
        child.stop()


def soon(seconds=30):
    return time.monotonic() + seconds


def test_messages_carry_bytes_and_a_child_can_start_again(start):
    child, message = start(ECHO), {"files": {"large": os.urandom(3 << 20), "empty": b"", "line": b"\n"}}
    for _ in range(2):
        child.send(message, soon())
        assert child.receive(Files, soon()) == message
        assert child.stop(grace=30) == 0 and not child.is_started
        child.start()


def test_a_message_of_another_type_and_a_failure_are_errors(start):
    child = start("parent.send({'files': 1}), parent.fail('no such bucket')")
    with pytest.raises(UnexpectedMessageError):
        child.receive(Files, soon())
    child.send({"files": {"more than a pipe holds": bytes(1 << 20)}}, soon())
    with pytest.raises(ChannelError, match=r"^no such bucket$"):
        child.receive(Files, soon())


def test_neither_direction_waits_past_its_deadline(start):
    child = start("time.sleep(60)")
    with pytest.raises(ChannelTimeoutError):
        child.receive(Files, soon(0.05))
    with pytest.raises(ChannelTimeoutError):
        child.write(bytes(1 << 20), soon(0.05))
    assert child.stop() == -signal.SIGKILL


def test_bytes_that_arrive_earn_time_but_a_stall_earns_none(start):
    child = start("parent.write(b'{}\\na'), time.sleep(0.3), parent.write(b'bc'), time.sleep(60)")
    child.receive(dict, soon())
    assert child.read(2, soon(0.05), bonus=60) == b"ab"
    with pytest.raises(ChannelTimeoutError):
        child.read(2, soon(0.05), bonus=600, longest_stall=0.1)


def test_a_death_is_seen_though_a_fork_holds_the_pipes(start):
    child = start("os._exit(3) if os.fork() else list(parent.messages(dict))")
    with pytest.raises(ChannelClosedError):
        child.receive(Files, soon())
    assert child.stop() == 3


def test_a_detached_child_is_no_child_and_can_be_killed(start):
    child = start("parent.detach(60), parent.send({'parent': os.getppid()}), time.sleep(60)", DetachedChild)
    assert child.receive(dict, soon())["parent"] != os.getpid()
    child.kill()
    with pytest.raises(ChannelClosedError):
        child.receive(Files, soon())


def test_a_detached_child_outlives_its_parent_only_so_long(start, tmp_path):
    os.mkfifo(held := tmp_path / "held")
    code = f"parent.detach(0.2), (held := open({str(held)!r}, 'w', 1)), list(parent.messages(dict))\n"
    child = start(code + "print('lingered', file=held), time.sleep(20), print('too long', file=held)", DetachedChild)
    with held.open() as reader:
        child.abandon()
        assert reader.read() == "lingered\n"
