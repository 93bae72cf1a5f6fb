"""Nothing here is timed. The benchmark builds its caches with private code, which may change under it."""

import sys

import pytest

from benchmarks.caches import build

from .support import ROOT


def test_every_group_can_be_imported(project):
    assert "remote" in project.execute([sys.executable, "-m", "benchmarks", "--help"], cwd=ROOT).stdout


@pytest.mark.jax
def test_the_benchmarks_caches_are_sound(project):
    for hooked in (True, False):
        result = project.json("verify", "--deep", "--dir", build(project.root, 10, hooked=hooked))
        assert (result["checked"], result["problems"]) == (10, [])
