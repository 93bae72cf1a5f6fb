import shutil

import pytest

from ...interpreters import DIRECT_RELEASES
from ...support import QUICK_COMPILER, Project
from .programs import run, write_program


@pytest.fixture(scope="session", params=DIRECT_RELEASES, ids=lambda python: python.version)
def direct_python(request):
    return request.param


@pytest.fixture
def direct(tmp_path, direct_python):
    project = Project(tmp_path, direct_python)
    project.env |= QUICK_COMPILER
    return project


@pytest.fixture(scope="session")
def confirmed_once(tmp_path_factory, direct_python):
    project = Project(tmp_path_factory.mktemp("confirmed"), direct_python)
    project.env |= QUICK_COMPILER
    write_program(project)
    assert [run(project).state for _ in range(2)] == ["recording"] * 2
    return project


@pytest.fixture
def confirmed(direct, confirmed_once):
    """A checkout at another path, with a copy of a cache in which two runs have agreed."""
    write_program(direct)
    shutil.copytree(confirmed_once.cache, direct.cache)
    return direct
