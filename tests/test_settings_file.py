"""A project's settings: which file counts, what wins over it, and how they reach commands and programs."""

import json
import os

import pytest

from jaxcache_cli import Cache
from jaxcache_cli.advice import for_cache
from jaxcache_cli.settings_file import find_settings

from .support import OWN_PYTHON, ROOT, Project, footprint

FLAGS = "--xla_cpu_enable_fast_math=false"
EVERYTHING = f"""
dir = "x/../.cache/jax"
max_size = "5G"
remote = "../shared"
read_only = true
load_ahead = false
direct = ["train_step"]
[env]
XLA_FLAGS = "{FLAGS}"
HF_TOKEN = "hunter2"
[config]
jax_enable_x64 = true
"""
NO_VARIABLE = {"JAX_COMPILATION_CACHE_DIR": None}


@pytest.fixture
def project(tmp_path):
    made = Project(tmp_path / "app")
    made.env |= NO_VARIABLE | {"XDG_CACHE_HOME": tmp_path / "xdg"}
    (made.root / "a/b").mkdir(parents=True)
    return made


def in_pyproject(text):
    return "[tool.jaxcache]\n" + text.replace("[env]", "[tool.jaxcache.env]").replace(
        "[config]", "[tool.jaxcache.config]"
    )


def shown(project, *arguments, **options):
    return {
        row["name"]: (row["value"], row["origin"]) for row in project.json("config", *arguments, **options)["settings"]
    }


@pytest.mark.parametrize("name", ["pyproject.toml", "jaxcache.toml"])
def test_config_has_each_value_from_any_subfolder(project, name):
    text = in_pyproject(EVERYTHING) if name == "pyproject.toml" else EVERYTHING + '[[command]]\nrun = ["true"]'
    (project.root / name).write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    project.write("a/pyproject.toml", "[project]\nname = 'no settings here'\nnot even TOML")
    project.write("a/jaxcache.toml", '[[command]]\nrun = ["true"]')
    found = project.json("config", cwd=project.root / "a/b")
    assert {found["file"]} == {row["origin"] for row in found["settings"]} == {str(project.root / name)}
    values = {row["name"]: row["value"] for row in found["settings"]}
    assert values.pop("env.HF_TOKEN").startswith("#") and values == {
        "dir": str(project.root / ".cache/jax"),
        "max_size": 5 * 10**9,
        "remote": str(project.root.parent / "shared"),
        "read_only": True,
        "load_ahead": False,
        "direct": ["train_step"],
        "env.XLA_FLAGS": FLAGS,
        "config.jax_enable_x64": True,
    }
    assert ["max_size", name, "5.0", "GB"] in map(str.split, project.cli("config").printed)


def test_config_hides_a_urls_password(project):
    project.write("jaxcache.toml", '[env]\nINDEX = "https://me:hunter2@example.org/x"')
    assert shown(project)["env.INDEX"][0] == "https://...@example.org/x"


def test_an_option_wins_over_a_variable_that_over_the_file_and_that_over_the_default(project):
    assert {origin for _, origin in shown(project).values()} == {"the default"}
    project.write("jaxcache.toml", EVERYTHING.replace("x/..", "~"))
    assert shown(project, env={"HOME": "/nowhere"})["dir"][0] == "/nowhere/.cache/jax"
    variables = {
        "dir": ("JAX_COMPILATION_CACHE_DIR", "/elsewhere", "/elsewhere"),
        "max_size": ("JAX_COMPILATION_CACHE_MAX_SIZE", "-1", None),
        "remote": ("JAXCACHE_REMOTE", "", None),
        "read_only": ("JAXCACHE_READ_ONLY", "0", False),
        "load_ahead": ("JAXCACHE_LOAD_AHEAD", "1", True),
        "direct": ("JAXCACHE_DIRECT", "", []),
        "env.XLA_FLAGS": ("XLA_FLAGS", "", ""),
        "config.jax_enable_x64": ("JAX_ENABLE_X64", "0", "0"),
    }
    env = {variable: text for variable, text, _ in variables.values()}
    found = shown(project, env=env)
    assert {name: found[name] for name in variables} == {name: (each[2], each[0]) for name, each in variables.items()}
    assert shown(project, "--dir", "/given", env=env)["dir"] == ("/given", "--dir")


def test_jaxcache_toml_wins_and_what_it_hides_is_named(project):
    project.write("jaxcache.toml", 'dir = "own"')
    project.write("pyproject.toml", in_pyproject('dir = "other"\nread_only = true'))
    assert shown(project)["dir"][0] == str(project.root / "own") and not shown(project)["read_only"][0]
    [warning] = project.cli("config").warnings
    assert "pyproject.toml's read_only went unread" in warning


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('max-size = "5G"', "max-size: unknown key. Did you mean max_size?"),
        ('cache_directory = "c"', "cache_directory: unknown key. Did you mean dir?"),
        ("zzz = 1", "Use dir, max_size, remote"),
        ('read_only = "yes"', "read_only: must be true or false, not 'yes'"),
        ("dir = true", "dir: must be a string, not true"),
        ('dir = ""', "dir: the path from this file is empty"),
        ('dir = "$HOME/c"', "dir: $HOME is not expanded here"),
        ("max_size = 5", "max_size: the size 5 has no unit"),
        ('max_size = "lots"', "max_size: 'lots' is not a size"),
        ("max_size = inf", "max_size: inf is not a size"),
        ("direct = [1]", "direct: must be an array of names"),
        ('remote = "s3://id:secret@bucket"', "remote: a URL takes no credentials"),
        ('remote = "ftp://host/x"', "remote: unknown scheme"),
        ('[env]\nA = "1"\nmax_size = "5G"', "[env], max_size: this is a setting of its own"),
        ("[env]\nA = [1]", "[env], A: must be a plain name with"),
        ("dir = \u201cc\u201d", "curly quotes"),
    ],
)
@pytest.mark.parametrize("name", ["pyproject.toml", "jaxcache.toml"])
def test_a_mistake_names_the_file_and_the_key(project, monkeypatch, name, text, words):
    project.write(name, in_pyproject(text) if name == "pyproject.toml" else text)
    monkeypatch.chdir(project.root / "a")
    [mistake] = find_settings().mistakes
    assert mistake.startswith(str(project.root / name)) and words in mistake and "secret@" not in mistake


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("pyproject.toml", '[tool.jaxcache-cli]\ndir = "c"', "write it as the heading [tool.jaxcache]"),
        ("pyproject.toml", '[[tool.jaxcache.function]]\ntarget = "m:f"', "items to warm go in jaxcache.toml"),
        ("jaxcache.toml", '[tool.jaxcache]\ndir = "c"', "Here, leave it out"),
        ("jaxcache.toml", '[[command]]\nrun = ["true"]\ndir = "c"', "Move it above that heading"),
    ],
)
def test_settings_in_the_wrong_place_stop_a_command_before_it_does_anything(project, name, text, words):
    project.write(name, text)
    for command in (["ls"], ["config"], ["run", "--", "touch", "started"]):
        assert words in project.fails(*command)
    assert not (project.root / "started").exists()


@pytest.mark.skipif(os.geteuid() != 0, reason="giving a file away needs root")
@pytest.mark.parametrize("is_link", [False, True])
def test_another_users_file_is_obeyed_only_in_its_own_folder(project, is_link):
    path = project.root / project.write("jaxcache.toml", 'dir = "theirs"\n[[command]]\nrun = ["touch", "ran"]')
    if is_link:
        path.symlink_to(path.rename(project.root / "ours.toml"))
    os.lchown(path, 1234, 1234)
    below = project.cli("config", "--json", cwd=project.root / "a")
    assert below.json["file"] is None and len(below.warnings) == 1 and "another user" in below.stderr
    assert "another user" in project.fails("warm", cwd=project.root / "a") and not (project.root / "ran").exists()
    assert project.json("config")["file"] == str(path)


def test_commands_and_the_library_find_the_files_cache_and_remote(project, monkeypatch):
    assert "no remote is set" in project.fails("push")
    project.write("jaxcache.toml", 'dir = "cache"\nremote = "shared"\nmax_size = "1M"')
    key, below = project.add(), {"cwd": project.root / "a"}
    assert project.cli("ls", "-q", **below).printed == [key]
    assert project.json("push", **below)["copied"] == 1 and project.stored(project.root / "shared") == [key]
    assert project.json("pull", "--dir", "new", "--codec", "zstd", **below)["copied"] == 1
    monkeypatch.chdir(project.root / "a")
    assert repr(Cache()) == f"Cache({str(project.cache)!r}, max_size=1000000, read_only=False)"
    assert "max_size=None" in repr(Cache("other"))


def test_an_advised_command_names_the_cache_if_it_would_not_find_it(project):
    project.add()
    advised = project.fails("explain", "--dir", "cache", "zzz").split("`")[1]
    assert advised == f"jaxcache ls --dir {project.cache}" and "jit_f" in project.cli(*advised.split()[1:], "-q").stdout
    project.write("jaxcache.toml", 'dir = "cache"')
    assert "`jaxcache ls`" in project.fails("explain", "--dir", "cache", "zzz")
    text = "`jaxcache run -- CMD`, `jaxcache why`, `jaxcache verify --fix --dir r`"
    assert for_cache(text, "a b") == text.replace("run --", "run --dir 'a b' --")


REPORTING = """
import json, os, jax
jax.jit(lambda x: x + 1)(1.0)
print(json.dumps([os.environ.get("XLA_FLAGS"), jax.config.jax_enable_x64, jax.config.jax_compilation_cache_dir]))
"""
FOR_PROGRAMS = f'dir = "cache"\n[env]\nXLA_FLAGS = "{FLAGS}"\n[config]\njax_enable_x64 = true\n'


@pytest.mark.jax
@pytest.mark.oldest_and_newest
def test_run_hits_what_warm_compiled_and_a_variable_wins_in_both(project, python):
    project.python, below = python, {"cwd": project.root / "a"}
    project.write("main.py", REPORTING)
    project.write("model.py", "def double(x):\n    return x * 2")
    items = '[[command]]\nrun = ["python", "main.py"]\n[[function]]\ntarget = "model:double"\nargs = ["f64[4]"]'
    project.write("jaxcache.toml", FOR_PROGRAMS + items)
    assert project.json("warm", "--python", python.path, **below)["compiled"] == 2
    # Its child works elsewhere, and on Python 3.10 could not read the file anyway.
    child = f"import subprocess, sys; subprocess.run([sys.executable, {str(project.root / 'main.py')!r}], cwd='/')"
    done = project.hooked("-c", child, flags=["--fail-on-miss"], **below)
    assert json.loads(done.stdout) == [FLAGS, True, str(project.cache)] and len(done.stderr.splitlines()) == 1
    own = {"XLA_FLAGS": "--xla_cpu_enable_fast_math=true", "JAX_ENABLE_X64": 0}
    [warning] = project.json("warm", "--python", python.path, env=own)["warnings"]
    assert "XLA_FLAGS, JAX_ENABLE_X64 are set already" in warning
    done = project.hooked(env=own, flags=["--fail-on-miss"])
    assert json.loads(done.stdout)[:2] == [own["XLA_FLAGS"], False] and f"jaxcache: {warning}" in done.stderr


@pytest.mark.jax
@pytest.mark.real_start
@pytest.mark.oldest_and_newest
def test_install_goes_by_the_file_where_it_can_and_else_warns_once(project, python):
    project.python, env = python, {"PYTHONPATH": ROOT}
    project.write("pyproject.toml", in_pyproject(FOR_PROGRAMS))
    installing = "import jaxcache_cli; jaxcache_cli.install()\n"
    early = project.stock(project.write("early.py", installing + REPORTING), env=env)
    if "python3.10" in os.listdir(python.prefix / "lib"):
        assert len(early.warnings) == 1 and "Python 3.10 cannot read" in early.stderr and not project.cache.exists()
        return
    assert json.loads(early.stdout) == [FLAGS, True, str(project.cache)] and not early.stderr
    late = project.stock(project.write("late.py", "import jax\n" + installing + REPORTING), env=env)
    assert json.loads(late.stdout) == [None, False, str(project.cache)]
    [warning] = late.warnings
    assert "too late to set XLA_FLAGS, jax_enable_x64" in warning


@pytest.mark.jax
@pytest.mark.real_start
def test_in_a_program_mistakes_are_one_warning_and_the_rest_holds(project):
    wrong = 'jax_default_matmul_precision = "best"\njax_enable_x65 = true'
    project.write("jaxcache.toml", "load_ahed = false\n" + FOR_PROGRAMS + wrong)
    done = project.stock(project.write("main.py", "import jaxcache_cli; jaxcache_cli.install()\n" + REPORTING))
    [warning] = done.warnings
    assert all(words in warning for words in ("mean load_ahead?", "mean jax_enable_x64?", "matmul_precision: "))
    assert json.loads(done.stdout) == [FLAGS, True, str(project.cache)]
    project.write("jaxcache.toml", FOR_PROGRAMS + wrong)
    wrapped = project.hooked()  # Only JAX knows its options, so `run` leaves them to the program.
    assert len(wrapped.warnings) == 1 and wrapped.report["hits"] == 1


@pytest.mark.jax
@pytest.mark.real_start
def test_a_quoted_option_and_one_that_jax_defines_later_mean_the_same_to_warm_and_to_a_program(project):
    config = 'jax_enable_x64 = "false"\njax_mosaic_allow_hlo = true\njax_default_prng_impl = "rbg"'
    project.write("a/model.py", "def double(x):\n    return x * 2.5")
    project.write("a/jaxcache.toml", '[[function]]\ntarget = "model:double"\nargs = ["s32[4]"]')
    project.write("jaxcache.toml", f'dir = "cache"\n[config]\n{config}')
    # From outside, the spec's own project still counts.
    assert project.json("warm", project.root / "a/jaxcache.toml", cwd=project.root.parent)["compiled"] == 1
    main = "import jax, model, numpy, os; print(jax.jit(model.double)(numpy.ones(4, 'i4')).dtype)"
    done = project.hooked("-c", main, flags=["--fail-on-miss"], cwd=project.root / "a")
    assert done.printed == ["float32"] and not done.warnings and len(project.stored()) == 1


@pytest.mark.jax
@pytest.mark.real_start
def test_the_plugin_goes_by_the_file(project):
    project.write("pyproject.toml", in_pyproject("load_ahed = false\n" + FOR_PROGRAMS))
    project.write("test_a.py", REPORTING + "def test_a(): pass")
    done = project.execute(
        [OWN_PYTHON.path, "-m", "pytest", "-qs", "--jaxcache", "../test_a.py"], cwd=project.root / "a"
    )
    assert json.loads(done.printed[0]) == [FLAGS, True, str(project.cache)] and len(project.stored()) == 1
    assert done.stdout.count("warning:") == 1 and "load_ahead?" in done.stdout


MANY = """
for size in map(int, sys.argv[1:]):
    jax.jit(lambda x: x + 1)(np.ones(size, "f4"))
"""


@pytest.mark.jax
def test_a_files_cap_without_its_directory_evicts_only_its_own_projects_entries(tmp_path):
    ours, theirs = Project(tmp_path / "ours"), Project(tmp_path / "theirs")
    theirs.env, theirs.cache = ours.env, ours.cache
    ours.program(MANY), theirs.program(MANY)
    theirs.hooked("main.py", *range(1, 9))
    each = footprint(ours.cache) // 8
    ours.add("jit_of_stock_jax")
    others = set(ours.stored())
    ours.hooked("main.py", 1, *range(11, 17))
    ours.write("jaxcache.toml", f'max_size = "{int(each * 3.5)}B"')
    assert "of this project's entries" in ours.cli("config").stdout
    for _ in range(3):
        done = ours.hooked("main.py", 21, 22)
        assert others <= set(ours.stored()) and 2 <= len(set(ours.stored()) - others) <= 3
    assert done.score == (2, 2)
    # Another project's script, started from here, is not this file's to cap.
    before = set(ours.stored())
    ours.hooked(theirs.root / "main.py", 31)
    assert before < set(ours.stored())
    ours.write("jaxcache.toml", f'dir = "cache"\nmax_size = "{int(each * 3.5)}B"')
    ours.hooked("main.py", 21)
    assert footprint(ours.cache) <= each * 3.5 and ours.json("clean")["left"] == []
