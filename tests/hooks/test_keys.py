"""The hooks change neither JAX's keys nor its events, and what either writes the other reads."""

import json
import os
import re
import shutil
import zlib

import pytest
import zstandard

from jaxcache_cli.keys.record import COMPONENTS

from ..support import COUNTING, RELEASES, TWO_FUNCTIONS, Project, Python

pytestmark = pytest.mark.jax

WITH_DEBUG_LOG = """
import jax, logging, runpy
logger = logging.getLogger("jax._src.cache_key")
logger.setLevel(logging.DEBUG), logger.addHandler(logging.StreamHandler())
runpy.run_path("main.py")
"""
LOGGED_NAMES = {"jax_lib version": "jaxlib_version", "backend version": "backend_version", "XLA flags": "xla_flags"}


@pytest.mark.real_start
def test_keys_events_and_entries_are_stock_jaxs(on_release):
    project, env = (
        on_release,
        {"JAX_COMPILATION_CACHE_DIR": "./cache/", "XLA_FLAGS": "--xla_cpu_enable_fast_math=false"},
    )
    project.program()
    stock_cold = project.stock("-c", WITH_DEBUG_LOG, env=env)
    stock_keys = project.stored()
    assert not project.json("explain", "step")["recorded"]
    hooked_warm = project.hooked(env=env)
    assert hooked_warm.score == (2, 2) == (hooked_warm.report["hits"], hooked_warm.report["requests"])
    assert project.json("explain", "step")["key_verified"], "a hit records an entry that had no record"
    shutil.rmtree(project.cache)
    hooked_cold = project.hooked(env=env)
    stock_warm = project.stock(env=env)
    assert project.stored() == stock_keys
    assert (hooked_cold.events, hooked_warm.events) == (stock_cold.events, stock_warm.events)
    assert stock_cold.printed == hooked_cold.printed == hooked_warm.printed == stock_warm.printed
    assert hooked_cold.warnings == hooked_warm.warnings == stock_warm.warnings == []

    logged = {}
    for name, digest in re.findall(r"hash of serialized (.*): (\w{64})", stock_cold.stderr):
        logged.setdefault(LOGGED_NAMES.get(name, name), digest)
    explained = project.json("explain", "step")
    assert explained["key_verified"] and [row["name"] for row in explained["components"]] == list(COMPONENTS)
    assert {row["name"]: row["digest"] for row in explained["components"] if row["digest"]} == logged
    summaries = {row["name"]: row["summary"] for row in explained["components"]}
    line = len(COUNTING.splitlines()) + 2
    assert summaries["computation"] == f"step (main.py:{line}) of params['w']: f32[4,2], batch['x']: f32[8,4]"
    assert project.python.version in summaries["jaxlib_version"] and "1 x cpu" in summaries["accelerator_config"]
    assert summaries["xla_flags"] == env["XLA_FLAGS"] and summaries["compile_options"].startswith("the defaults")
    assert len(project.json("ls", "--jaxlib", project.python.version, "--platform", "cpu")["entries"]) == 2


def test_a_moved_cache_hits_even_with_no_records_and_then_does_for_stock_jax(on_release):
    on_release.program()
    on_release.stock(env={"JAX_COMPILATION_CACHE_DIR": on_release.root / "old"})
    (on_release.root / "old").rename(on_release.cache)
    assert on_release.hooked().score == (2, 2)
    assert on_release.stock().score == (2, 2)
    assert len(on_release.stored()) == (4 if on_release.python.hashes_path else 2)


@pytest.mark.parametrize("release", ["cuda-0.10.2", "cuda-0.12.1", "tpu-0.10.2"])
def test_the_hashed_path_is_read_from_an_accelerators_entry_with_nothing_but_jax(project, release):
    project.add_samples(release)
    project.program()
    project.hooked(env=project.without("cramjam"))
    paths = project.cache / ".jaxcache/paths"
    # A JAX that hashes no path has no use for another's.
    assert "cache" in json.loads(paths.read_text()) if project.python.hashes_path else not paths.exists()


def test_gaining_zstandard_hits_and_losing_it_is_cured_by_relocate(on_release):
    project = on_release
    gained, lacking = project.python.with_package("zstandard"), project.without("zstandard")
    project.program()
    project.stock(env=lacking)
    old = project.stored()
    assert project.hooked(env=gained, flags=["--read-only"]).score == (2, 2) and project.stored() == old
    assert project.hooked(env=gained).score == project.stock(env=gained).score == (2, 2)
    assert [project.json("inspect", key)["checksummed"] for key in set(project.stored()) - set(old)] == [True, True]
    project.cli("prune", *old)
    lost = project.hooked(env=lacking, flags=["--read-only"])
    assert {miss["reason"] for miss in lost.report["misses"]} == {"compression"} and lost.warnings == []
    assert project.json("relocate", "--codec", "zlib")["rekeyed"] == 2
    assert project.stock(env=lacking).score == (2, 2)


def test_zstd_under_a_zlib_key_is_told_by_its_bytes_and_is_not_damage(project):
    lacking = project.without("zstandard")
    project.program()
    project.hooked(env=lacking)
    entry = project.entry("step")
    entry.write_bytes(foreign := zstandard.compress(zlib.decompress(entry.read_bytes())))
    done = project.hooked(env=lacking)
    assert (done.miss("step")["reason"], done.warnings, entry.read_bytes()) == ("compression", [], foreign)
    assert project.hooked().score == (2, 2)


def test_python_314_and_313_share_a_cache(tmp_path):
    if "JAXCACHE_TEST_PYTHON_314" not in os.environ:
        pytest.skip("needs Python 3.14")
    new, old = Project(tmp_path, Python(os.environ["JAXCACHE_TEST_PYTHON_314"])), Project(tmp_path, RELEASES[-1])
    new.program()
    new.hooked()
    assert new.json("inspect", "step")["checksummed"] and new.stock().score == (2, 2)
    assert {miss["reason"] for miss in old.hooked().report["misses"]} == {"compression"}
    assert old.stock().score == new.stock().score == (2, 2)
    shutil.rmtree(new.cache)
    new.hooked()
    assert old.json("relocate", "--codec", "zlib", "--move")["rekeyed"] == 2
    assert old.stock().score == new.hooked().score == (2, 2)
    assert old.json("relocate", "--python", new.python.path)["skipped"] == [] and new.stock().score == (2, 2)


OTHER_COMPONENTS = {
    "computation": TWO_FUNCTIONS.replace("tanh", "sin").replace("x * 3", "x * 4"),
    "jaxlib_version": "jax._src.cache_key.jaxlib_version_str = '9.9.9'",
    "backend_version": "jax._src.cache_key._hash_platform = lambda state, backend: state.update(b'other')",
    "xla_flags": "sys.argv.append('--xla_anything')",
    "compile_options": "jax.config.update('jax_disable_most_optimizations', True)",
    "accelerator_config": "jax._src.cache_key._hash_accelerator_config = lambda state, *_: state.update(b'other')",
    "custom_hook": "jax._src.cache_key.custom_hook = lambda: 'other'",
}


def test_no_other_component_counts_as_equivalent(project):
    project.program()
    project.hooked(env={"JAX_COMPILATION_CACHE_DIR": "old", **project.without("zstandard")})
    (project.root / "old").rename(project.cache)
    for component, change in OTHER_COMPONENTS.items():
        project.program(change if component == "computation" else change + TWO_FUNCTIONS)
        assert project.hooked(flags=["--read-only"]).score == (0, 2), component
    project.program()
    assert project.hooked(flags=["--read-only"]).score == (2, 2)


def test_another_build_is_a_miss_and_an_unknown_one_is_served(project):
    project.program(before="import jaxlib.version, sys; jaxlib.version._git_hash = (sys.argv + [None])[1]\n")
    project.hooked("main.py", "a" * 40)
    first, other = project.stored(), project.hooked("main.py", "b" * 40)
    assert other.score == (0, 2) and other.miss("step")["reason"] == "jaxlib-version"
    assert "a" * 12 in other.miss("step")["message"] and other.miss("step")["stored"]
    messages = {project.json("explain", key)["changes"][0]["message"] for key in project.stored() if key not in first}
    assert messages == {f"the build of jaxlib changed from {'a' * 12} to {'b' * 12}"}
    for build in (["b" * 40], ["a" * 40], []):
        assert project.hooked("main.py", *build).score == (2, 2)


def test_pgle_and_content_checks_count_each_request_once(project):
    project.program()
    pgle = {"JAX_COMPILATION_CACHE_EXPECT_PGLE": "1"}
    assert project.hooked(env=pgle).report["requests"] == project.hooked(env=pgle).report["hits"] == 2
    assert project.json("explain", "step")["key_verified"]
    checked = project.hooked(env={"JAX_COMPILATION_CACHE_CHECK_CONTENTS": "1", "JAX_COMPILATION_CACHE_DIR": "other"})
    assert checked.report["requests"] == 2


def test_an_argument_with_no_name_is_recorded(on_every_release):
    """JAX 0.4.30 and 0.4.38 give a closed-over tracer the name None."""
    project = on_every_release
    project.program("""
        x = np.ones(3, "f4")
        jax.checkpoint(lambda a: jax.jit(lambda b: a * b)(x))(x)
    """)
    done = project.hooked()
    assert done.warnings == [] and {miss["reason"] for miss in done.report["misses"]} == {"new"}
    assert project.json("verify", "--deep")["problems"] == []
    assert all(project.json("explain", key)["key_verified"] for key in project.stored())
