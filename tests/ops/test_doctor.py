import collections
import shutil

import pytest

from jaxcache_cli.ops import doctor
from jaxcache_cli.store.local import LocalEntryStore

from ..support import JAXCACHE, as_user

pytestmark = pytest.mark.jax

QUIET = {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0}


def checks(project, *arguments, env=None, prefix=()):
    done = project.execute([*prefix, *JAXCACHE, "doctor", "--json", *arguments], env=QUIET | (env or {}), status=None)
    findings = [row for row in done.json["findings"] if row["severity"] != "ok" and row["check"] != "disk-space"]
    assert all(row["remedy"] for row in findings)
    assert done.returncode == any(row["severity"] == "error" for row in findings)
    return {row["check"] for row in findings}


def test_a_healthy_cache_and_then_a_moved_one(project):
    project.program()
    project.hooked()
    assert checks(project) == set()
    project.cache.rename(project.root / "moved")
    assert checks(project, "-d", "moved") == ({"hashed-path"} if project.python.hashes_path else set())


def test_the_directory(project):
    assert checks(project, env={"JAX_COMPILATION_CACHE_DIR": None}) == {"directory-unset", "directory-missing"}
    found = checks(project, env={"JAX_COMPILATION_CACHE_DIR": "~/$SCRATCH/jax", "HOME": project.root})
    assert found == {"literal-tilde", "unexpanded-variable", "directory-missing"}
    assert not project.cache.exists() and not (project.root / "~").exists()


def test_an_unwritable_directory(project):
    project.add()
    assert "directory-unwritable" in checks(project, prefix=as_user(1234))


def test_settings_and_entries_that_do_not_fit(project):
    project.add_samples("cpu-0.4.30", "cpu-0.6.2")
    project.cli("pin", "train_step")
    project.cache.chmod(0o777)
    env = {
        "JAX_COMPILATION_CACHE_MAX_SIZE": 10**9,
        "JAX_ENABLE_COMPILATION_CACHE": 0,
        "JAX_PERSISTENT_CACHE_MIN_ENTRY_SIZE_BYTES": 99,
    }
    code = "import sys, jax.version; sys.modules['filelock'] = None; sys.modules['jax'].__version__ = '0.99.0'"
    project.write("site/sitecustomize.py", f"import sys\nif 'workers.tasks' in sys.orig_argv: {code}")
    assert checks(project, env=env | {"PYTHONPATH": "site"}) == {
        *("world-writable", "cache-disabled", "thresholds", "cap-without-filelock", "missing-atime", "pins-ignored"),
        *("codec", "jaxlib", "jax-release"),
    }
    assert "jax-starts" in checks(project, env={"XLA_FLAGS": "--xla_no_such_flag"})


def test_what_only_a_run_can_show(project):
    body = """
        import os
        os.environ["JAX_COMPILATION_CACHE_DIR"] = "ignored"
        jax.jit(jnp.cos)(1.0)
        jax.config.update("jax_compilation_cache_dir", "~/later")
        jax.jit(jnp.sin)(1.0)
    """
    project.program(body)
    project.hooked(env={"HOME": project.root})
    assert checks(project) == {"late-variable", "late-change", "literal-tilde"}


def test_a_nearly_full_disk(project, monkeypatch):
    project.add()
    for free, expected in ((10**8, ["disk-space"]), (10**11, [])):
        usage = collections.namedtuple("usage", "total free")(10**12, free)
        monkeypatch.setattr(shutil, "disk_usage", lambda _, usage=usage: usage)
        assert [
            finding.check for finding in doctor._check_directory(LocalEntryStore(str(project.cache)), False)
        ] == expected
