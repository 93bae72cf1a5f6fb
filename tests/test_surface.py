"""A script written against a release keeps working. Lines may be added to `data/surface.txt`, but never removed."""

import dataclasses
import inspect
import re
import shutil

import pytest
import typer.main

import jaxcache_cli
from jaxcache_cli.api.program import Lookup
from jaxcache_cli.cli.app import build_app
from jaxcache_cli.cli.stats import _group_data
from jaxcache_cli.formats.hlo import Constant
from jaxcache_cli.ops.stats import Group
from tools.command_reference import help_of

from .support import DATA, DAY, OWN_PYTHON, ROOT, Project

PROMISED = set((DATA / "surface.txt").read_text().splitlines())
STEPS = DATA / "format-1-steps/cache"
# These are keyed by what was found, not by field names.
# A comparison's sides are rows of `functions[]`, and `under_way[]` is as `interrupted[]`.
TABLES = {"not_checked", "not_loaded", "operations", "bytes_by_part", "before", "after"}
SPEC = """
[[function]]
target = "jax.numpy:sin"
args = ["f32[2]"]
[[function]]
target = "jax.numpy:matmul"
args = ["f32[2]", "f32[3]"]
[[command]]
run = ["true"]
"""


def commands():
    root = typer.main.get_command(build_app())
    for name, command in {"jaxcache": root, **root.commands}.items():
        for parameter in command.params:
            spellings = [word for word in (*parameter.opts, *parameter.secondary_opts) if word.startswith("-")]
            yield from (f"command {name} {word}" for word in spellings)
        shown = "" if command is root else help_of(name)
        for option, choices in re.findall(r"(--[\w-]+) <([\w-]+\|[\w|-]+|function)>", shown):
            yield from (f"command {name} {option} {choice}" for choice in choices.split("|"))


def plugin(config):
    """It is loaded in this very session."""
    yield from (f"pytest --{name.replace('_', '-')}" for name in vars(config.option) if name.startswith("jaxcache"))
    yield from ["pytest ini jaxcache"] * (config.getini("jaxcache") is False)


def library():
    yield from (f"library lookup() {field.name}" for field in dataclasses.fields(Lookup))
    functions = {name: getattr(jaxcache_cli, name) for name in jaxcache_cli.__all__ if name != "JaxCacheError"}
    functions |= {f"Cache.{name}": value for name, value in vars(jaxcache_cli.Cache).items() if name[0] != "_"}
    for name, function in functions.items():
        yield f"library {name}"
        for position, parameter in enumerate(inspect.signature(function).parameters.values()):
            place = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else position
            yield f"library {name} {place} {parameter.replace(annotation=parameter.empty)}"


def fields(value, prefix=""):
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.repr}
    if isinstance(value, list):
        for item in value:
            yield from fields(item, f"{prefix[:-1]}[]." if prefix else "")
    elif isinstance(value, dict):
        for name, item in value.items():
            yield prefix + name
            yield from () if name in TABLES else fields(item, f"{prefix}{name}.")


def outputs(project):
    shutil.copytree(DATA / "format-1/cache", project.cache)
    first, second = project.stored()
    project.add("jit_damaged", b"junk", age=DAY)
    project.write("jaxcache.toml", SPEC)
    cache, python = jaxcache_cli.Cache(project.cache), OWN_PYTHON.bare(project.root / "venv")
    yield "Cache.entries", cache.entries()
    yield "Cache.explain", [cache.explain(first), cache.explain(second)]
    yield "Cache.prune", cache.prune(0, dry_run=True)
    yield "Cache.verify", cache.verify()
    # Whether a program's array becomes a constant depends on the release.
    yield "inspect", {"constants": [Constant("f32[256]", 1024)]}
    # What is reclaimable depends on the machine.
    yield "stats", {"reclaimable": [_group_data(Group("edited", 1, 1, 1, 1), "kind")]}
    for command in (
        *(["ls"], ["stats"], ["doctor"], ["verify"], ["fingerprint"], ["prune", "--all", "--dry-run"]),
        *(["ls", "--long"], ["ls", "--by", "function"], ["ls", "--by", "project"], ["clean", "--force", "--dry-run"]),
        *(["inspect", first], ["inspect", DATA / "exported/0.6.2.bin"]),
        *(["explain", first], ["explain", second], ["diff", first, second]),
        *(["why", "-d", "cache", "--run", "second"], ["why", "-d", "cache", "--list"]),
        *(["pin", first], ["unpin", first], ["pack", "-o", "bundle"], ["unpack", "bundle", "--codec", "zlib"]),
        *(["push", "shared"], ["pull", "shared", "--codec", "zlib"], ["relocate", "--codec", "zlib", "--dry-run"]),
        ["why", "-d", DATA / "format-1-direct/cache"],
        *(["config"], *([switch, "--python", python] for switch in ("enable", "disable"))),
        *(["warm", "--check"], ["warm"]),
        *(["why", "*", "-d", DATA / "format-1-work/cache"], ["profile", "-d", DATA / "format-1-work/cache"]),
        *(["why", "*", "-d", STEPS], ["inspect", "step", "--lines", "-d", STEPS]),
        *(
            ["profile", "-d", STEPS, "--run", "grown", "--against", STEPS.with_name("profile.json")],
            ["profile", "-d", STEPS],
        ),
    ):
        done = project.cli(*command, "--json", status=None)
        assert done.stdout, done.stderr
        yield command[0], done.json


@pytest.fixture(scope="module")
def surface(tmp_path_factory, pytestconfig):
    results = outputs(Project(tmp_path_factory.mktemp("surface")))
    return {
        *commands(),
        *plugin(pytestconfig),
        *library(),
        *(f"field {name} {field}" for name, value in results for field in fields(value)),
    }


@pytest.mark.jax
def test_all_that_was_promised_is_there(surface):
    assert sorted(PROMISED - surface) == []


@pytest.mark.jax
def test_nothing_is_public_by_accident(surface):
    assert sorted(surface - PROMISED) == []


def test_each_json_field_is_in_the_manual():
    documented = set(re.findall(r"`(\w+)(?:\[\])?`", (ROOT / "docs/json.md").read_text()))
    promised = {re.split(r"[ .]", line)[-1] for line in PROMISED if line.startswith("field")}
    assert sorted(promised - documented) == []
