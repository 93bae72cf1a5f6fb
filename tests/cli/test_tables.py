import re

from ..support import DATA, sample

RULE = "─"


def visible(shown):
    return [line.rstrip() for line in re.sub(r"\x1b\[[0-9;]*m", "", shown).splitlines()]


def test_a_short_table_is_the_plain_one_with_a_rule_and_no_markup(project):
    for name in ("[bold]x", ":smile:", "[red]" + "very_long_name_" * 10):
        project.add(f"jit_{name}")
    for command in (["ls"], ["ls", "-l"], ["ls", "--by", "function"], ["prune", "-n", "--all"]):
        plain, shown = project.on_terminal(*command, env={"NO_COLOR": 1}), visible(project.on_terminal(*command))
        assert set(shown.pop(1)) == {RULE} and shown == plain.splitlines() and max(map(len, shown)) <= 80
        assert all(name in plain for name in ("[bold]x", ":smile:", "[red]")) and "\x1b" not in plain


def test_a_pipe_a_dumb_terminal_and_a_long_listing_stay_plain(project):
    project.add()
    assert RULE not in project.cli("ls", env={"FORCE_COLOR": 1}).stdout + project.on_terminal(
        "ls", env={"TERM": "dumb"}
    )
    for _ in range(50):
        project.add()
    assert RULE not in project.on_terminal("ls") and RULE in project.on_terminal("ls", "--limit", "50")


def test_wide_characters_and_wide_columns_fit(project):
    project.add("jit_" + "函数" * 20)
    assert max(len(line) + len(re.findall("[函数]", line)) for line in visible(project.on_terminal("ls"))) <= 80
    for command in (["inspect", sample("cpu-0.12.1", "sharded_step")], ["profile", "-d", DATA / "format-1-work/cache"]):
        shown = project.on_terminal(*command)
        assert RULE in shown and max(map(len, visible(shown))) <= 80


def test_an_ascii_terminal_gets_an_ascii_table(project):
    project.add()
    shown = project.on_terminal("ls", env={"PYTHONIOENCODING": "ascii"})
    assert shown.isascii() and "\\u" not in shown and "jit_f" in shown and max(map(len, visible(shown))) <= 80
