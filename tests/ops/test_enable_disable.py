"""An enabled environment, which has only JAX, and the library in one."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from jaxcache_cli.configuration import Configuration
from jaxcache_cli.ops import doctor
from jaxcache_cli.ops.enable_disable import FILE_NAME, Environment

from ..support import DATA, EVERY_RELEASE, OWN_PYTHON, ROOT, Project, as_user, snapshot

TRAIN = """
import jax, numpy as np
@jax.jit
def step(x):
    return x * 2
print(step(np.ones(4, "f4")))
"""
SETTINGS = '[tool.jaxcache]\ndir = ".cache/jax"\nmax_size = "5G"\n'
STARTING = "import sys; print(sorted(sys.modules))"


class Checkout(Project):
    """A project with an environment of its own, which is on PATH."""

    def __init__(self, folder, *packages, python=OWN_PYTHON):
        super().__init__(folder / "app", python)
        self.path, self.cache = python.bare(folder / "venv", *packages), self.root / ".cache/jax"
        [self.site] = folder.glob("venv/lib/*/site-packages")
        self.env = {"XDG_CACHE_HOME": folder / "xdg", "PATH": f"{self.path.parent}:{os.environ['PATH']}"}
        self.write("pyproject.toml", SETTINGS), self.write("src/train.py", TRAIN)

    def plain(self, *arguments, **options):
        return self.execute(["python", *(arguments or ["src/train.py"])], **options)

    def runs(self):
        return [(run["hits"], run["misses"], run["state"]) for run in self.json("why", "--list")["runs"]]


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path)


@pytest.fixture
def enabled(checkout):
    checkout.cli("enable")
    return checkout


def copy_of_ours(folder, version=None):
    shutil.copytree(ROOT / "jaxcache_cli", folder / "jaxcache_cli", ignore=shutil.ignore_patterns(".*"))
    if version:
        with open(folder / "jaxcache_cli/__init__.py", "a") as file:
            file.write(f"__version__ = {version!r}\n")


@pytest.mark.jax
def test_cold_then_warm_from_a_subfolder_with_stock_keys_and_why_explains_the_edit(checkout):
    below = {"cwd": checkout.root / "src"}
    stock = {"JAX_COMPILATION_CACHE_DIR": checkout.cache, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0}
    printed, keys = checkout.plain(env=stock).stdout, checkout.stored()
    shutil.rmtree(checkout.cache)
    checkout.cli("enable")
    for done in (checkout.plain(), checkout.plain("train.py", **below)):
        assert (done.stdout, done.stderr, checkout.stored()) == (printed, "", keys)
    checkout.write("src/train.py", TRAIN.replace("* 2", "* 3"))
    checkout.plain("train.py", **below)
    assert [miss["reason"] for miss in checkout.json("why", **below)["misses"]] == ["constant"]
    assert checkout.runs() == [(0, 1, "done"), (1, 0, "done"), (0, 1, "done")] and checkout.json("profile")["functions"]
    assert "--force" in checkout.fails("prune", "--unused")
    assert checkout.json("prune", "--unused", "--force")["removed"] == keys


def test_it_is_one_file_that_a_process_without_jax_does_not_notice(checkout):
    before, started = set(snapshot(checkout.path.parent.parent)), checkout.plain("-c", STARTING).stdout
    assert [checkout.json("enable")["changed"] for _ in range(2)] == [True, False]
    assert set(snapshot(checkout.path.parent.parent)) - before == {checkout.site / FILE_NAME}
    checkout.write("pyproject.toml", "[tool.jaxcache]\nwrong")
    files = snapshot(checkout.root.parent)
    done = checkout.plain("-X", "dev", "-W", "error", "-c", "import importlib.util as u; u.find_spec('jax')")
    assert (
        not done.stderr and checkout.plain("-c", STARTING).stdout == started and snapshot(checkout.root.parent) == files
    )
    assert [checkout.json("disable")["changed"] for _ in range(2)] == [True, False]
    assert set(snapshot(checkout.path.parent.parent)) == before


@pytest.mark.jax
def test_once_jaxcache_has_moved_python_is_silent_and_enabling_again_keeps_the_projects(checkout, tmp_path):
    copy_of_ours(tmp_path / "tööl 'x")
    checkout.cli("enable", env={"PYTHONPATH": tmp_path / "tööl 'x"})
    assert "/tööl 'x/" in checkout.plain("-c", "import jaxcache_cli as j; print(j.__file__)").stdout
    shutil.rmtree(tmp_path / "tööl 'x")
    assert checkout.plain().stderr == "" and not checkout.cache.exists()
    assert [each.check for each in doctor._check_enabled(str(checkout.path), Configuration({}))] == ["enable-broken"]
    assert checkout.json("enable", cwd=tmp_path)["projects"] == [str(checkout.root), str(tmp_path)]
    assert {"enabled"} == {each["check"] for each in checkout.json("doctor")["findings"] if "enable" in each["check"]}
    assert checkout.runs() == []  # The doctor's own programs are no runs of the user's.


def test_a_file_of_version_1_is_read_and_obeyed_and_a_later_one_left_alone(checkout):
    text = (DATA / "format-1-enabled" / FILE_NAME).read_text().replace("/opt/tool/jaxcache_cli", f"{ROOT}/jaxcache_cli")
    (checkout.site / FILE_NAME).write_text(text)
    environment = Environment(str(checkout.path))
    assert environment.active == environment.written() and environment.active["projects"] == ["/home/me/app"]
    (checkout.site / FILE_NAME).write_text(text.replace("'version': 1", "'version': 2"))
    assert "format version 2" in checkout.fails("enable") and Environment(str(checkout.path)).active is None


def test_what_it_should_not_write_to_is_refused_with_a_way_on(checkout):
    for python in Path("/usr/bin").glob("python3.1[1-9]"):
        if Path(f"/usr/lib/{python.name}/EXTERNALLY-MANAGED").exists():
            assert "belongs to the system" in checkout.fails("enable", "--python", python)
    for release in (each for each in EVERY_RELEASE if each.version == "0.4.30"):
        assert "older than Python 3.11" in checkout.fails("enable", "--python", release.path)
    assert "does not run as Python 3" in checkout.fails("enable", "--python", "true")
    assert "--python" in checkout.fails("enable", env={"PATH": "/nowhere"})
    done = checkout.execute([*as_user(1234), sys.executable, "-m", "jaxcache_cli", "enable"], status=2)
    assert "jaxcache run -- CMD" in done.stderr and not (checkout.site / FILE_NAME).exists()


FAMILY = """
import multiprocessing, subprocess, sys
def work():
    import train
if __name__ == "__main__":
    subprocess.run([sys.executable, "src/train.py"])
    (child := multiprocessing.get_context("fork").Process(target=work)).start()
    child.join()
    subprocess.run([sys.executable, "src/train.py"], start_new_session=True)
"""


@pytest.mark.jax
def test_children_are_one_run_though_their_parent_has_no_jax_but_a_shells_job_is_its_own(enabled):
    enabled.write("pyproject.toml", SETTINGS + "typo = 1")
    done = enabled.plain(enabled.write("src/sweep.py", FAMILY))
    assert enabled.runs() == [(1, 0, "done"), (1, 1, "done")] and len(done.warnings) == 2


LAUNCHER = """
import os, subprocess, sys
work = f"import sys; sys.path.append({os.path.abspath('src')!r}); import train"
subprocess.run([sys.executable, "-c", work], cwd="/")
"""


@pytest.mark.jax
def test_a_launchers_settings_and_name_hold_for_its_workers_and_importing_jax_is_no_run(enabled):
    enabled.plain(enabled.write("launch.py", LAUNCHER))
    enabled.plain("-c", "import jax; print(jax.__version__)")
    [run] = enabled.json("why", "--list")["runs"]
    assert (run["program"], run["misses"], len(enabled.stored())) == ("python launch.py", 1, 1)


@pytest.mark.jax
def test_a_variable_that_the_program_sets_itself_is_said_to_hide_the_files(enabled):
    enabled.write("pyproject.toml", SETTINGS + '[tool.jaxcache.env]\nXLA_FLAGS = "--xla_cpu_enable_fast_math=false"')
    setting = "import os; {}os.environ['XLA_FLAGS'] {}= ' --xla_cpu_max_isa=AVX'\n" + TRAIN
    [warning] = enabled.plain("-c", setting.format("", "")).warnings
    assert "too late to set XLA_FLAGS" in warning and "Let the program leave it alone" in warning
    done = enabled.cli("run", "--", "python", "-c", setting.format("", "+"))
    assert "XLA_FLAGS" not in done.stderr


@pytest.mark.jax
def test_another_projects_directory_remote_and_variables_wait_for_enable(enabled, tmp_path):
    cloned = enabled.root / "vendor/cloned"
    tables = '[env]\nMARK = "set"\nPYTHONHASHSEED = 1\n[config]\njax_compilation_cache_dir = "c"\nld_preload = "x.so"'
    enabled.write("vendor/cloned/jaxcache.toml", f'remote = "r"\n{tables}')
    showing = TRAIN + "import os; print(*map(os.environ.get, ['MARK', 'PYTHONHASHSEED', 'LD_PRELOAD']))"
    done = enabled.plain("-c", showing, cwd=cloned)
    [warning] = done.warnings
    assert "sets dir, remote, [env], and that applies only" in warning and done.printed[1] == "None None None"
    assert os.listdir(cloned) == ["jaxcache.toml"] and len(enabled.stored(tmp_path / "xdg/jaxcache")) == 1
    enabled.execute(["sh", "-c", f"{sys.executable} -m jaxcache_cli {warning.split('`')[1][9:]}"], cwd=cloned)
    done = enabled.plain("-c", showing, cwd=cloned)
    assert done.printed[1] == "set None None" and "too late to set PYTHONHASHSEED" in done.stderr
    assert len(enabled.stored(cloned / "c")) == len(enabled.stored(cloned / "r")) == 1


@pytest.mark.jax
@pytest.mark.parametrize("early", [[], ["-p", "jax"]], ids=["jax-late", "jax-first"])
def test_run_and_the_plugin_work_on_top_and_hook_once(tmp_path, early):
    checkout = Checkout(tmp_path, "pytest", "_pytest", "py", "pluggy", "iniconfig", "packaging", "pygments")
    checkout.cli("enable")
    checkout.write("test_a.py", TRAIN + "def test_a(): pass")
    testing = ["-m", "pytest", *early, "-p", "jaxcache_cli.pytest_plugin", "--jaxcache"]
    assert "0 hits, 1 miss" in checkout.plain(*testing).stdout
    assert checkout.json("prune", "--unused")["removed"] == []
    done = checkout.cli("run", "--fail-on-miss", "--", "python", *(["-I"] if early else []), "src/train.py")
    assert done.stderr.startswith("jaxcache: 1 hit, 0 misses") and checkout.json("prune", "--unused")["removed"] == []
    assert checkout.runs() == [(1, 0, "done"), (0, 1, "done")]


LIBRARY = """
import importlib.util, json, jaxcache_cli
jaxcache_cli.install()
import jax
def double(x):
    return 2 * x
f = jax.jit(double)
f(1.0), f(1)
with jaxcache_cli.forbid_compiles():
    try:
        f(True)
    except jaxcache_cli.JaxCacheError as error:
        refusal = str(error)
profile = jaxcache_cli.profile()
others = list(filter(importlib.util.find_spec, "zstandard cramjam msgspec jinja2 rich typer flatbuffers".split()))
reasons, is_cached = sorted(miss.reason for miss in jaxcache_cli.why().misses), jaxcache_cli.lookup(f.lower(1.0)).cached
print(json.dumps([is_cached, reasons, "double" in repr(profile), profile._repr_html_(), others]))
print(refusal, jaxcache_cli.why())
"""
WITH_HOOKS = [True, ["new", "signature"], True, None, []]


@pytest.mark.jax
@pytest.mark.oldest_and_newest
def test_under_run_the_library_needs_no_install_and_brings_nothing_along(tmp_path, python):
    checkout = Checkout(tmp_path, python=python)
    done = checkout.cli("run", "--", "python", checkout.write("main.py", LIBRARY))
    assert json.loads(done.printed[0]) == WITH_HOOKS and "would compile" in done.printed[1] and not done.warnings


@pytest.mark.jax
def test_the_library_in_an_enabled_environment_and_with_the_hooks_disabled(enabled):
    enabled.write("main.py", LIBRARY)
    for command in (["python", "main.py"], [sys.executable, "-m", "jaxcache_cli", "run", "--", "python", "main.py"]):
        off = enabled.execute(command, env={"JAXCACHE_DISABLE": 1})
        assert json.loads(off.printed[0]) == [False, [], False, None, []] and not off.stderr
    assert not enabled.cache.exists() and enabled.runs() == []
    assert "JAXCACHE_DISABLE" in enabled.fails("run", "--fail-on-miss", "--", "true", env={"JAXCACHE_DISABLE": 1})
    done = enabled.plain("main.py")
    assert json.loads(done.printed[0]) == WITH_HOOKS and not done.stderr and enabled.runs() == [(0, 2, "done")]
    pruning = enabled.plain("-c", "import jaxcache_cli as j; j.Cache().prune(1, policy='value')", status=1)
    assert "JaxCacheError: Cache.prune needs jaxcache to be installed" in pruning.stderr
    assert "Run the `jaxcache` command" in enabled.plain("-m", "jaxcache_cli", "ls", status=2).stderr


@pytest.mark.jax
@pytest.mark.parametrize(("version", "call"), [(None, "install()"), ("9.9", "install()"), ("9.9", "__version__")])
def test_an_installed_copy_wins_and_another_version_warns_once(enabled, version, call):
    copy_of_ours(enabled.site, version)
    done = enabled.plain("-c", f"import jaxcache_cli as j; j.{call}; print(j.__file__)\n{TRAIN}")
    assert done.printed[0].startswith(str(enabled.site)) and len(done.warnings) == bool(version)
    assert enabled.runs() == [(0, 1, "done")] and len(enabled.stored()) == 1


@pytest.mark.jax
def test_a_workers_jax_gets_no_hooks_from_the_environment(enabled):
    enabled.cli("fingerprint")
    assert enabled.runs() == [] and not enabled.cache.exists()
