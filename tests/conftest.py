import os
import signal

import pytest

from .interpreters import DIRECT_RELEASES, FIRST_WITH_DIRECT_MODE, allow_forks
from .servers import google_key
from .support import DATA, EVERY_RELEASE, OWN_PYTHON, RELEASES, Project

pytest_plugins = ["tests.buckets", "tests.scheduling"]

# Nothing listens on this port. Without an endpoint and credentials, obstore would ask a cloud's metadata service.
NOWHERE = "http://127.0.0.1:1"
UNWANTED = ("NO_COLOR", "PYTEST_ADDOPTS")


def pytest_configure(config):
    # A shell starts a background job with Ctrl-C ignored, and the commands that tests interrupt would inherit that.
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    for name in list(os.environ):
        is_ours = name.startswith(("JAX", "XLA_", "AWS_", "GOOGLE_", "GITHUB_", "LIBTPU")) or name in UNWANTED
        if is_ours and not name.startswith("JAXCACHE_TEST_"):
            del os.environ[name]
    os.environ.update(
        JAX_PLATFORMS="cpu",
        OPENBLAS_NUM_THREADS="1",
        # Fewer page faults, which are a tenth of a short program's time.
        GLIBC_TUNABLES="glibc.malloc.hugetlb=1:glibc.malloc.top_pad=8388608",
        AWS_ENDPOINT_URL=NOWHERE,
        AWS_ACCESS_KEY_ID="dummy-id",
        AWS_SECRET_ACCESS_KEY="dummy-secret-value",
        AWS_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        GOOGLE_SERVICE_ACCOUNT_KEY=google_key(NOWHERE),
        PATH=os.pathsep.join([os.path.dirname(OWN_PYTHON.path), os.environ["PATH"]]),
    )


def pytest_collection_modifyitems(config, items):
    def is_spared(item):
        python = getattr(item, "callspec", None) and item.callspec.params.get("python")
        return item.get_closest_marker("oldest_and_newest") and python in RELEASES[1:-1]

    items[:] = [item for item in items if not is_spared(item)]


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_terminal_summary(terminalreporter):
    """After the list of what was skipped, where it would be missed."""
    result = yield
    ran = terminalreporter.stats.get("passed", []) + terminalreporter.stats.get("skipped", [])
    if not DIRECT_RELEASES and any("jax" in report.keywords for report in ran):
        terminalreporter.write_line(
            f"Direct mode was NOT tested. It needs Python 3.12 and JAX {FIRST_WITH_DIRECT_MODE} or later, and this is "
            f"JAX {RELEASES[-1].version}.\nTo test it: make test PYTHON=python3.13 VENV=.envs/newest",
            yellow=True,
        )
    return result


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Before the fixtures of any scope."""
    allow_forks(item.get_closest_marker("jax") and not item.get_closest_marker("real_start"))


@pytest.fixture(autouse=True)
def user_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    # Or a pytest that a test starts would spend a minute deleting the folders of this suite's earlier runs.
    monkeypatch.setenv("PYTEST_DEBUG_TEMPROOT", str(tmp_path.parent))


@pytest.fixture(autouse=True)
def no_jax_unless_marked(request, tmp_path_factory, monkeypatch):
    """Keeps `make test-quick` quick."""
    started = tmp_path_factory.getbasetemp() / "started-jax"
    if not request.node.get_closest_marker("jax"):
        started.unlink(missing_ok=True)
        monkeypatch.setenv("PYTHONPATH", str(DATA / "no-jax"))
        monkeypatch.setenv("JAXCACHE_TEST_STARTED_JAX", str(started))
    yield
    assert not started.exists() or request.node.get_closest_marker("jax"), "it starts JAX: add pytest.mark.jax"


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture(scope="session", params=RELEASES, ids=lambda python: python.version)
def python(request):
    """Each release under test. Tests that do not ask for this run on our own interpreter alone."""
    return request.param


@pytest.fixture
def on_release(tmp_path, python):
    return Project(tmp_path, python)


@pytest.fixture(params=RELEASES, ids=lambda python: python.version)
def with_models(tmp_path, request):
    """A project on each release that has Flax and its like beside it, even under `oldest_and_newest`."""
    project = Project(tmp_path, request.param)
    project.env |= request.param.with_package("models/site-packages")
    return project


@pytest.fixture(params=EVERY_RELEASE, ids=lambda python: python.version)
def on_every_release(tmp_path, request):
    return Project(tmp_path, request.param)
