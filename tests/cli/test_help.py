import re

import pytest
import typer.main
from typer.testing import CliRunner

from jaxcache_cli.cli.app import ALIASES, COMMANDS, TASKS, build_app

from ..support import snapshot


def test_the_commands_are_grouped_by_task_and_none_is_cut_short(project):
    shown, commands = project.on_terminal("--help"), typer.main.get_command(build_app()).commands
    assert max(map(len, shown.splitlines())) <= 80
    sections = dict(re.findall(r"^(\S.*):\n((?:  .*\n)+)", shown, re.MULTILINE))
    for task, paths in TASKS.items():
        expected = " ".join(f"{name} {commands[name].help}" for name in (path.split(".")[1] for path in paths))
        assert sections[task].split() == expected.split()


def test_each_commands_help_fits_80_columns():
    app = build_app()
    for name in [*COMMANDS, *ALIASES]:
        shown = CliRunner().invoke(app, [name, "--help"], prog_name="jaxcache", terminal_width=78).output
        usage, *lines = shown.splitlines()
        assert name in usage and max(map(len, [usage, *lines])) <= 80
        assert [line for line in lines if line.endswith("...")] == []


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (["clear"], "`jaxcache prune --all`"),
        (["-dcache", "clear", "--all", "--help"], "`jaxcache clean`"),
        (["--dir", "cache", "rm", "-rf", "f"], "`jaxcache prune KEY`"),
        (["du", "-sh"], "`jaxcache stats`"),
    ],
)
def test_another_tools_word_points_to_our_command_and_does_nothing(project, words, advice):
    project.add()
    before = snapshot(project.cache)
    assert advice in project.fails(*words) and snapshot(project.cache) == before
