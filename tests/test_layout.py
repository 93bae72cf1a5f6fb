"""The rules of docs/architecture.md that `make lint` cannot check."""

import re
import sys
from collections import Counter

import pytest

from jaxcache_cli.cli.app import COMMANDS
from jaxcache_cli.hooks.jax import names

from .support import ROOT

SOURCE = ROOT / "jaxcache_cli"
MODULES = sorted(SOURCE.rglob("*.py"))
NAMED = [name.path for name in vars(names).values() if isinstance(name, names.Name) and name.path.count("_") > 1]
PRIVATE_TO_JAX = re.compile(
    "|".join(
        [
            r"(?<!mjx\.)(?<!haiku\.)\b_src\b",
            r"jaxlib\.(?!version)\w",
            "cache_miss",
            "backend_compile",
            "CustomSPMD",
            *NAMED,
        ]
    )
)


def folders_of(root):
    return {path.parent.relative_to(root) for path in root.rglob("*.py") if "data" not in path.relative_to(root).parts}


def test_jaxs_private_names_are_only_in_the_folders_named_jax():
    knowing = {
        path.parent.relative_to(SOURCE).as_posix() for path in MODULES if PRIVATE_TO_JAX.search(path.read_text())
    }
    assert knowing == {"hooks/jax", "hooks/direct/jax"}


def test_a_classes_name_means_one_thing():
    defined = Counter(name for path in MODULES for name in re.findall(r"(?m)^class (\w+)", path.read_text()))
    assert defined and [name for name, times in defined.items() if times > 1] == []


def test_each_folder_of_tests_mirrors_one_of_the_source():
    assert folders_of(ROOT / "tests") <= folders_of(SOURCE)


@pytest.mark.parametrize("command", sorted({*COMMANDS} - {"unpin"}))
def test_a_commands_work_is_found_by_its_name(command):
    assert [path for path in MODULES if re.match(rf"ops/(.*[/_])?{command}[/_.]", str(path.relative_to(SOURCE)))]


def test_the_architecture_page_names_only_files_that_exist():
    named = re.findall(r"`((?:\w+/)+(?:\w+\.\w+)?)`", (ROOT / "docs/architecture.md").read_text())
    assert named and [name for name in named if not (SOURCE / name).exists() and not (ROOT / name).exists()] == []


def test_run_needs_neither_typer_nor_the_explainer_to_start_its_program(project):
    listing = "import os, sys; os.fork = lambda: sys.exit(print(*sys.modules))"
    running = f"{listing}\nfrom jaxcache_cli.cli.main import main\nmain()"
    imported = project.execute([sys.executable, "-c", running, "run", "--read-only", "--", "true"]).stdout
    assert "supervise" in imported and not re.search("typer|explainer|dataclasses", imported)


def test_only_the_command_line_reads_the_clock_that_a_program_can_script():
    importing = [
        path.relative_to(SOURCE) for path in MODULES if re.search(r"(?m)^(import|from) time\b", path.read_text())
    ]
    assert {path.parts[0] for path in importing if path.name != "site_hook.py"} == {"cli"}
