"""`why` for one function, and the colours of a change."""

import re

import pytest

from ..explainer.notes import evidence_of, miss_of, note_of
from ..journals import request, write_run

RED, GREEN, PLAIN = "\x1b[31m", "\x1b[32m", "\x1b[0m"


@pytest.fixture
def ran(project):
    steps = [request("step", 1, variant=size) for size in range(5)] + [request("step", 0.5, phase="load", variant=9)]
    return write_run(
        project, [*steps, request("other", 2, line=9), request("other", 1, phase="load", line=9, variant=1)]
    )


def test_one_function_with_its_hits(ran):
    report = ran.json("why", "step")
    assert (report["hits"], len(report["misses"]), report["compile_seconds"]) == (1, 5, 5)
    assert [(row["function"], row["hits"]) for row in report["functions"]] == [("step", 1)]
    assert ran.json("why", "model.py:9")["requests"] == 2 and ran.json("why")["functions"] == []
    heading, hit = ran.cli("why", "step").printed[-2:]
    assert heading == "Hits of step (model.py:1)" and hit.endswith(" 1 hit for size=9, loaded in 0.50 s.")


def test_a_function_that_the_run_lacks(ran):
    assert "has no function 'stop'. It has step, other." in ran.fails("why", "stop")
    assert "takes no function" in ran.fails("why", "step", "--list")


@pytest.fixture
def edited(project):
    """A run that missed as the stored notes did."""
    functions = ("reshaped", "grown", "edited")
    before, after = ([note_of(f"edits/{run}", name) for name in functions] for run in ("before", "after"))
    evidence_of(project.cache, before, after)
    project.keys = before[0].key, after[0].key
    return write_run(project, [[miss_of(note)] for note in after], program="[bold]x :smile:")


def test_a_terminal_has_what_went_in_red_and_what_came_in_green(edited):
    batch = rf"from\s+{re.escape(f'{RED}f32[32,8]{PLAIN}')}\s+to\s+{re.escape(f'{GREEN}f32[48,8]{PLAIN}')}"
    for command in (["why"], ["why", "--all"], ["explain", edited.keys[1]], ["diff", *edited.keys]):
        assert re.search(batch, edited.on_terminal(*command)), command
    shown = edited.on_terminal("why")
    assert f"{GREEN}tree['c']{PLAIN}" in shown and f"{RED}tree['b']{PLAIN}" in shown and f"{RED}`sine" in shown
    plain = edited.on_terminal("why", env={"NO_COLOR": 1})
    assert re.sub(r"\x1b\[\d+m", "", shown) == plain and "[bold]x :smile:" in plain
    assert "\x1b" not in edited.cli("why").stdout
