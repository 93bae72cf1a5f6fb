"""A source that is added as docs/architecture.md says needs no other change."""

import pytest

from ..support import TWO_FUNCTIONS

pytestmark = pytest.mark.jax

WITH_AN_ARCHIVE = """
import pathlib
from _jaxcache.hooks import request_flow
from _jaxcache.hooks.request import Candidate

class Archive:
    name, is_at_hand = "the archive", True

    def find(self, request):
        for path in pathlib.Path("archive").glob(f"{request.key}-cache"):
            yield Candidate(request.key, path.read_bytes(), None, "elsewhere")

listed = request_flow.folder_sources
request_flow.folder_sources = lambda *arguments: [*listed(*arguments), Archive()]
"""


def test_what_a_new_source_finds_is_checked_served_and_copied(project):
    project.program()
    stock = project.stock()
    keys, damaged = project.stored(), project.entry("scale")
    damaged.write_bytes(damaged.read_bytes()[:-9])
    project.cache.rename(project.root / "archive")
    project.program(WITH_AN_ARCHIVE + TWO_FUNCTIONS)
    done = project.hooked()
    assert done.printed == stock.printed and done.score == (1, 2) and done.miss("scale")["reason"] == "corrupt"
    [warning] = done.warnings
    assert "from outside the cache is damaged" in warning and warning.endswith("It was not used.")
    assert project.stored() == keys and project.json("verify", "--deep")["problems"] == []
