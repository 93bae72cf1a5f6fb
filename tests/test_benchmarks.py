"""Nothing here is timed. The benchmark builds its caches with private code, which may change under it."""

import pytest

from benchmarks.caches import build

pytestmark = pytest.mark.jax


def test_the_benchmarks_caches_are_sound(project):
    for hooked in (True, False):
        result = project.json("verify", "--deep", "--dir", build(project.root, 10, hooked=hooked))
        assert (result["checked"], result["problems"]) == (10, [])
