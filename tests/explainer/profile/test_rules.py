"""Where each rule draws its line, and what it says a cure would save."""

import pytest

from ...journals import request, write_run


def traced(name, seconds, **more):
    return request(name, seconds, phase="load", spans=[["trace", 0, seconds], ["load", seconds, 0]], **more)


def sizes(number, seconds, name="f", **more):
    return [request(name, seconds, variant=size, **more) for size in range(number)]


def pair(changes, likeness="same"):
    inputs = [["argument", "x", "f32[]"]]
    second = request("f", 2, variant=1, inputs=inputs, changes=changes, likeness=likeness)
    return [request("f", 1, inputs=inputs, likeness="same"), second]


def lengths(*numbers):
    return [request("f", 1, variant=each, inputs=[["argument", "x", f"f32[{each},3]"]]) for each in numbers]


COMMITTED = ["placement", "x", None, "device 0"]

CASES = {
    "nine variants": ([sizes(9, 10)], []),
    "ten variants at any cost": ([sizes(10, 0.001)], [("variants", 10, 0.009)]),
    "each process still needs one": ([sizes(10, 1), sizes(10, 1)], [("variants", 10, 18)]),
    "a key for each rank": ([[request("f", 1, variant=rank, rank=rank)] for rank in range(12)], []),
    "a library's cheap variants": ([sizes(10, 0.01, kind="library")], []),
    "a library's costly variants": ([sizes(10, 1, kind="library")], [("variants", 10, 9)]),
    "ten ragged lengths": ([lengths(*range(100, 110))], [("variants", 10, 9)]),
    "powers of two": ([lengths(*(2**power for power in range(12)))], []),
    "multiples of 64 up to a limit": ([lengths(*range(64, 1000, 64), 1000)], []),
    "a hundred multiples of 8": ([lengths(*range(8, 808, 8))], [("variants", 100, 99)]),
    "a lazy import": ([[traced("f", 2, importing=1.5)]], []),
    "nineteen operations": ([sizes(19, 1, kind="eager")], []),
    "twenty operations": ([sizes(20, 1, kind="eager")], [("eager-operations", 20, 20)]),
    "twenty that cost nothing": ([sizes(20, 0.001, kind="eager")], []),
    "twenty from two lines": ([sizes(10, 1, kind="eager") + sizes(10, 1, "g", kind="eager", line=2)], []),
    "a retrace at any cost": ([[traced("f", 0.001)] * 3], [("retrace", 3, 0.002)]),
    "a library's cheap retrace": ([[traced("f", 0.1, kind="library")] * 3], []),
    "a library's costly retrace": ([[traced("f", 0.3, kind="library")] * 3], [("retrace", 3, 0.6)]),
    "summed retraces": ([[traced("f", 0.1), traced("f", 5, count=500)]], [("retrace", 501, 5)]),
    "once in each process": ([[traced("f", 0.1)]] * 2, []),
    "loaded again but not traced": ([[request("f", 1, phase="load")] * 2], []),
    "a trace under a second": ([[traced("f", 0.9)]], []),
    "a trace that is the start": ([[traced("f", 2)]], [("slow-trace", 1, 2)]),
    "compiling is no part of a warm start": ([[request("g", 100), traced("f", 2)]], [("slow-trace", 1, 2)]),
    "a trace that is little of the start": ([[request("g", 100, phase="load"), traced("f", 2)]], []),
    "committed": ([pair([COMMITTED])], [("double-compile", 2, 2)]),
    "on another device": ([pair([["placement", "x", "device 0", "device 1"]])], []),
    "committed and reshaped": ([pair([COMMITTED], likeness="other")], []),
    "committed in another closure": ([pair([["function", "defined", None, None], COMMITTED])], []),
    "alike with no known difference": ([pair([])], []),
}


@pytest.mark.parametrize(("processes", "expected"), CASES.values(), ids=CASES)
def test_a_rule(project, processes, expected):
    findings = write_run(project, *processes).json("profile")["findings"]
    assert [(finding["kind"], finding["count"], finding["seconds"]) for finding in findings] == expected


@pytest.mark.parametrize(("state", "remedy"), [(None, "jax.export"), ("refused", "jax.export"), ("recording", None)])
def test_a_slow_trace_of_an_unknown_program_is_not_offered_direct_mode(project, state, remedy):
    said = {"event": "direct", "function": "f", "source": None, "state": state, "message": "why"}
    findings = write_run(project, [traced("f", 2, direct_name="f") + [said] * bool(state)]).json("profile")["findings"]
    assert [remedy in each["remedy"] and "--direct" not in each["remedy"] for each in findings] == [True] * bool(remedy)


def test_what_varies_is_unknown_rather_than_guessed(project):
    [finding] = write_run(project, sizes(10, 1, inputs=[])).json("profile")["findings"]
    assert "What varies is unknown." in finding["message"]


def test_a_comparison_with_another_key_is_no_cause_of_a_retrace(project):
    forgotten = traced("f", 0.1, changes=[["argument", "x", "f32[1]", "f32[2]"]])
    [finding] = write_run(project, [traced("f", 0.1), forgotten]).json("profile")["findings"]
    assert "missed is unknown" in finding["message"]


@pytest.mark.parametrize(("kind", "start"), [("argument", "every changed"), ("static", "The static argument every")])
def test_a_name_that_starts_a_sentence_keeps_its_case(project, kind, start):
    again = traced("f", 0.1, changes=[[kind, "every", "1", "2"]])
    del again[1]["inputs"]
    [finding] = write_run(project, [traced("f", 0.1), again]).json("profile")["findings"]
    assert f". {start}" in finding["message"]
