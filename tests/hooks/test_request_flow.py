"""The request has one owner, and all else returns what it found."""

import ast
import dataclasses

import pytest

from jaxcache_cli.hooks.request import Request

from ..support import COUNT_WRITES, ROOT, writes_of

SOURCE = ROOT / "jaxcache_cli"
FIELDS = {field.name for field in dataclasses.fields(Request)}


def is_field(node):
    return isinstance(node, ast.Attribute) and node.attr in FIELDS and ast.unparse(node.value).endswith("request")


def changes_a_request(node):
    if isinstance(node, ast.Call) and isinstance(method := node.func, ast.Attribute):
        return is_field(method.value) and method.value.attr == "damage"  # The one field that is a list.
    if isinstance(node, ast.Call):
        return ast.unparse(node.func) == "Request"
    return is_field(node) and not isinstance(node.ctx, ast.Load)


def test_only_the_flow_makes_a_request_or_assigns_to_one():
    writers = {
        path.relative_to(SOURCE).as_posix()
        for path in SOURCE.rglob("*.py")
        if any(map(changes_a_request, ast.walk(ast.parse(path.read_text()))))
    }
    assert writers == {"hooks/request_flow.py"}


INTERRUPTED = """
from _jaxcache.hooks import request, start

class Interrupting(request.Listener):
    def began(self, request):
        print("began")
        if interrupts:
            raise KeyboardInterrupt
    def missed(self, request):
        print("missed")
    def closed(self, request):
        print("closed")

for interrupts in (True, False):
    try:
        with start._session.listening(Interrupting()):
            jax.jit(jnp.sin).lower(1.0).compile()
    except KeyboardInterrupt:
        print("interrupted")
"""


@pytest.mark.jax
def test_a_listener_hears_the_close_of_each_request_even_an_interrupted_one(project):
    project.program(INTERRUPTED)
    assert project.hooked().printed == ["began", "closed", "interrupted", "began", "missed", "closed"]


@pytest.mark.jax
def test_hits_of_more_keys_than_notes_write_no_note(project):
    few = "from _jaxcache.store import history; history.MAX_NOTES_PER_FUNCTION = 10\n"
    project.program(COUNT_WRITES + few + "[jax.jit(lambda v: v + n)(1.0) for n in range(14)]")
    project.hooked(), project.hooked()
    assert not [path for path in writes_of(project.hooked()) if "/history/" in path]
