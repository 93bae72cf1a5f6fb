"""One list of tested releases, which `doctor`, the manual, the table of options and CI follow."""

import os
import shutil
import sys

import pytest

from jaxcache_cli.formats import releases
from jaxcache_cli.hooks.jax.versions import DESCRIPTIONS
from tools import take_release

from .support import EVERY_RELEASE, ROOT


def test_the_manual_the_table_and_ci_follow_the_list():
    listed = releases.tested_releases()
    assert take_release.sentence(listed) in (ROOT / take_release.MANUAL).read_text()
    assert all(map(releases.is_known, listed))
    if "JAXCACHE_TEST_EVERY_PYTHON" in os.environ:
        assert [python.version for python in EVERY_RELEASE] == listed


def test_a_new_release_takes_the_newests_place_and_an_older_one_does_not(tmp_path):
    for name in (take_release.LIST, take_release.MANUAL):
        (tmp_path / name).parent.mkdir()
        shutil.copy(ROOT / name, tmp_path / name)
    newest = releases.tested_releases()[-1]
    with take_release.listed_on_trial(tmp_path, "9.9.9", "3.14"):
        assert "9.9.9" in (tmp_path / take_release.LIST).read_text()
    assert (tmp_path / take_release.LIST).read_text() == (ROOT / take_release.LIST).read_text()
    for version in ("9.0.0", "8.0.0", "8.0.0"):
        take_release.add_to_list(tmp_path, version, "3.14")
    was_newest, *added = (tmp_path / take_release.LIST).read_text().splitlines()[-3:]
    assert added == ["8.0.0 3.14", "9.0.0 3.14 all"] and was_newest.startswith(newest) and "all" not in was_newest
    assert f"{newest}, 8.0.0 and 9.0.0." in (tmp_path / take_release.MANUAL).read_text()


def test_what_failed_is_named(project):
    project.write("test_it.py", "def test_good(): pass\ndef test_bad(): raise ValueError('no such name')")
    project.execute([sys.executable, "-m", "pytest", "--junitxml=report.xml", "test_it.py"], status=1)
    assert list(take_release.failures(project.root / "report.xml")) == ["test_it::test_bad: ValueError: no such name"]


@pytest.mark.jax
def test_doctor_finds_every_capability_working(on_every_release):
    project = on_every_release
    findings = project.json("doctor", "--python", project.python.path)["findings"]
    tried = [row for row in findings if row["check"].startswith("capability-")]
    is_offered = project.python.at_least("0.12.1")
    assert [row["severity"] for row in tried] == ["ok"] * (len(DESCRIPTIONS) + is_offered), tried
    assert ("direct-not-offered" in [row["check"] for row in findings]) != is_offered
    assert not project.cache.exists()
