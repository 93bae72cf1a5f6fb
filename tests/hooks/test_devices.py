"""What matters on a GPU or a TPU, up to the device's boundary."""

import os
import shutil
import stat

import pytest

from jaxcache_cli.formats import entry
from jaxcache_cli.formats.options import AUTOTUNE_FOLDER
from jaxcache_cli.workers import worker
from jaxcache_cli.workers.interpreter import probe

from ..support import OWN_PYTHON, as_user

pytestmark = pytest.mark.jax

ONE = "jax.jit(lambda x: x * 2).lower(1.0).compile()"
SHOWING_OPTIONS = """
import os, shutil
from jax._src import compiler
real = compiler.backend_compile_and_load
def compile(backend, module, devices, options, *rest):
    debug = options.executable_build_options.debug_options
    folder = debug.xla_gpu_per_fusion_autotune_cache_dir
    print(folder and os.path.abspath(folder), debug.xla_gpu_experimental_autotune_cache_mode.name)
    return real(backend, module, devices, options, *rest)
compiler.backend_compile_and_load = compile
exec(sys.argv[1])
jax.jit(lambda x: x * len(sys.argv[1])).lower(1.0).compile()
"""


def xla_gets(project, first="", **options):
    [line] = project.hooked(project.program(SHOWING_OPTIONS), first, **options).printed
    return line


def test_xlas_folder_is_inside_the_real_cache_and_the_key_is_stock_jaxs(on_release):
    project = on_release
    if not project.python.at_least("0.6.2"):
        pytest.skip("this JAX compiles through another function")
    project.env |= {"JAX_COMPILATION_CACHE_DIR": "cache", "HOME": project.root}
    moving = "os.makedirs('out', exist_ok=True), os.chdir('out')"
    assert xla_gets(project, moving) == f"{project.cache / AUTOTUNE_FOLDER} UPDATE"
    shutil.copytree(project.cache, project.root / "out/cache")
    assert project.stock("main.py", moving).score == (1, 1)
    choosing = "jax.config.update('jax_compilation_cache_dir', '~/mine')"
    assert xla_gets(project, choosing) == f"{project.root / 'mine' / AUTOTUNE_FOLDER} UPDATE"


def test_the_users_own_autotune_flags_stand(project):
    folder, mode = f"--{AUTOTUNE_FOLDER}={project.root}/pinned", "--xla_gpu_experimental_autotune_cache_mode"
    only_reading = f"{mode}=AUTOTUNE_CACHE_MODE_READ"
    assert xla_gets(project, env={"XLA_FLAGS": f"{folder} {only_reading}"}) == f"{project.root}/pinned READ"
    assert xla_gets(project, "1", env={"XLA_FLAGS": only_reading}) == f"{project.cache / AUTOTUNE_FOLDER} READ"
    assert xla_gets(project, "22", env={"XLA_FLAGS": folder}, flags=["--read-only"]) == f"{project.root}/pinned UPDATE"


def test_xla_only_reads_on_a_full_disk(project):
    full = "shutil.disk_usage = lambda _, usage=shutil.disk_usage('.'): usage._replace(free=4096)"
    assert xla_gets(project, full) == f"{project.cache / AUTOTUNE_FOLDER} READ"


def test_in_a_shared_cache_xla_can_write_for_everyone_or_does_not_try(project):
    folder, colleague = project.cache / AUTOTUNE_FOLDER, as_user(1234, 4321)
    project.cache.mkdir(), os.chown(project.cache, 0, 4321), project.cache.chmod(0o2775), project.root.chmod(0o777)
    folder.mkdir(0o755), (folder / "result.textproto").touch(0o600)
    theirs = {"prefix": colleague, "env": {"XDG_CACHE_HOME": project.root / "theirs"}}
    assert xla_gets(project, **theirs) == f"{folder} READ"
    assert xla_gets(project, "1") == xla_gets(project, "22", **theirs) == f"{folder} UPDATE"
    assert all(path.stat().st_mode & stat.S_IWGRP for path in (folder, folder / "tmp", folder / "result.textproto"))


def test_a_devices_dump_is_written(project):
    project.program(ONE)
    for env in (
        {"XLA_FLAGS": "--xla_gpu_dump_autotune_results_to=out.txt"},
        {"LIBTPU_INIT_ARGS": "--xla_tpu_other=1 --xla_mosaic_dump_to=dump"},
    ):
        project.stock(env=env)
        assert project.hooked(env=env).miss("<lambda>")["reason"] == "dump-requested"


@pytest.mark.parametrize(
    ("flag", "file"),
    [("xla_gpu_load_autotune_results_from", "input"), ("xla_gpu_pgle_profile_file_or_directory_path", "input/a.pb")],
)
def test_a_changed_input_file_is_a_miss_and_both_entries_stay(project, flag, file):
    project.program(ONE)
    project.env["XLA_FLAGS"] = f"--{flag}=input"

    def reasons(contents):
        project.write(file, contents)
        return [(miss["reason"], flag in miss["cause"]) for miss in project.hooked().report["misses"]]

    assert list(map(reasons, "1212")) == [[("new", False)], [("xla-flags", True)], [], []]
    [change] = project.json("diff", *project.stored())["changes"]
    assert change["reason"] == "xla-flags" and project.json("verify", "--deep")["problems"] == []
    shutil.rmtree(project.cache / ".jaxcache/records")
    assert list(map(reasons, "21")) == [[], [("xla-flags", True)]]


def with_backend(project, code):
    """A plugin runs `code` as the backend is made."""
    plugin = """
        import fcntl, os, sys, time
        def initialize():
            from jax._src import xla_bridge
            def make():
                {}
                return xla_bridge.make_cpu_client()
            xla_bridge._backend_factories["cpu"].factory = make
    """
    project.write("plugin/jax_plugins/device/__init__.py", plugin.format(code))
    project.env["PYTHONPATH"] = str(project.root / "plugin")


def test_no_command_needs_two_processes_on_an_exclusive_device(project):
    project.stock(project.program(ONE))
    [path] = project.cache.glob("*-cache")
    path.write_bytes(entry.compress(entry.decompress(path.read_bytes()).replace(b"\x7fELF", b"\x7fXXX"), "zstd"))
    with_backend(project, f"fcntl.flock(os.open('{project.root}/device', os.O_CREAT), fcntl.LOCK_EX | fcntl.LOCK_NB)")
    assert [each["kind"] for each in project.json("verify", "--load", status=1)["problems"]] == ["load-error"]
    tried = [row for row in project.json("doctor", "-d", "other")["findings"] if "capability" in row["check"]]
    assert {row["severity"] for row in tried} == {"ok"}
    project.write("jaxcache.toml", '[[function]]\ntarget = "jax.numpy:sin"\nargs = ["f32[{n}]"]\nmatrix = {n = [1, 2]}')
    warmed = project.json("warm", "-j", 2)
    assert warmed["compiled"] == 2 and "one process at a time" in warmed["warnings"][0]


def test_a_worker_that_waits_for_its_backend_says_so_and_gives_up(project, monkeypatch, caplog):
    with_backend(project, "print('waiting for the other hosts', file=sys.stderr, flush=True), time.sleep(600)")
    monkeypatch.setattr(worker, "SLOW_BACKEND_SECONDS", 0), monkeypatch.setattr(worker, "BACKEND_SECONDS", 3)
    monkeypatch.setattr(os, "environ", project.environment())
    with pytest.raises(worker.NoBackendError, match="did not start in 3 s: waiting for the other hosts"):
        probe(OWN_PYTHON.path)
    assert caplog.text.count("waiting for JAX's backend") == 1


def test_a_backend_that_jax_cannot_cache_is_named_as_that(project):
    with_backend(project, "xla_bridge.xla_client.Client.supports_executable_serialization = False")
    said = "JAX cannot cache what it compiles for the backend cpu"
    done = project.hooked(project.program(ONE), flags=["--fail-on-miss"], status=2)
    assert done.stderr.count(said) == 2 and "turned off" not in done.stderr
    assert said in project.fails("fingerprint") and said in project.cli("doctor", status=1).stdout
