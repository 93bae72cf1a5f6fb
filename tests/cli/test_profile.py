"""`profile` as it is read, and its files."""

import json
import re

import pytest

from ..journals import request, write_run

LONG = "a_function_whose_name_is_far_too_long_to_fit_beside_the_times_of_its_row\x1b[31m"


@pytest.fixture
def profiled(project):
    first = [request("step", 3, variant=8), request("step", 1, variant=16), request(LONG, 0.5, file="/gone/other.py")]
    second = [request("step", 0.5, variant=8, phase="load"), request("<lambda>", 0.25, phase="lower", line=9)]
    return write_run(project, first, second)


def labels(project, *arguments, **options):
    lines = project.cli("profile", *arguments, **options).printed
    header = next(index for index, line in enumerate(lines) if "HITS" in line)
    return [line.split("  ")[0] for line in lines[header + 1 : lines.index("", header)]]


def test_the_split_the_rows_and_their_bars(profiled):
    assert profiled.cli("profile", "--limit", "1", env={"PYTHONIOENCODING": "ascii"}).printed == [
        "Run     run: train.py",
        "Waited  5.2 s for 5 requests, added up over 2 processes: 1 hit, 4 misses",
        "",
        "tracing     0.0 s   0%",
        "lowering   0.25 s   5%  ##",
        "compiling   4.5 s  86%  ##################################",
        "loading    0.50 s  10%  ####",
        "",
        "FUNCTION           HITS  TRACE  LOWER  COMPILE  LOAD",
        "step (model.py:1)   1/3      -      -     4.00  0.50  ########",
        "And 2 more, 0.75 s, which --limit shows.",
        "",
        "No findings.",
    ]


def test_it_fits_80_columns_in_a_log_and_on_a_terminal(project):
    write_run(project, [request(LONG, 1000, variant=LONG * number) for number in range(1, 11)])
    for shown in (project.cli("profile").stdout, project.on_terminal("profile", env={"NO_COLOR": 1})):
        table, findings = shown.split("Findings")
        assert max(map(len, table.splitlines())) <= 80 and "\x1b" not in shown
        # A word stays in one piece, so that it can be copied.
        assert all(len(line) <= 80 or len(line.split()) == 1 for line in findings.splitlines())


def test_a_name_stays_whole_before_its_file_and_a_wide_terminal_is_used(project):
    name, file = "integrate_the_stiff_system", "a_file_with_a_rather_long_name_too.py"
    write_run(project, [request(name, 1, file=f"/gone/{file}")])
    [narrow], [wide] = labels(project), labels(project, env={"COLUMNS": 160})
    assert narrow.startswith(f"{name} (") and narrow.endswith(":1)") and wide == f"{name} ({file}:1)" != narrow


def test_grouping(profiled):
    assert labels(profiled, "--by", "file") == ["/gone/model.py", "/gone/other.py"]
    assert labels(profiled, "--by", "process") == ["1 train.py", "2 train.py"]
    assert "None of it was inside a test" in profiled.cli("profile", "--by", "test").stdout
    profile = profiled.json("profile")
    assert [(row["file"], row["compile_seconds"]) for row in profile["files"]][1] == ("/gone/other.py", 0.5)
    assert (len(profile["functions"]), len(profiled.json("profile", "--limit", "2")["functions"])) == (3, 2)


def test_one_function_with_its_variants(profiled):
    assert re.findall(r"size=\d+", profiled.cli("profile", "step").stdout) == ["size=8", "size=16"]
    assert "0 traces, 3 requests, 2 variants, 0 retraces" in profiled.cli("profile", "step").printed
    for pattern, name in {
        "st*": "step",
        "lambda": "<lambda>",
        "<lambda>": "<lambda>",
        "model.py:9": "<lambda>",
    }.items():
        assert [row["function"] for row in profiled.json("profile", pattern)["functions"]] == [name]
    [row] = profiled.json("profile", "step")["functions"]
    assert profiled.json("profile", f"/gone/{row['source']}")["functions"] == [row]
    assert "has no function 'stop'. It has step, " in profiled.fails("profile", "stop")


def test_bad_usage_writes_nothing(profiled):
    assert "cannot write the trace to gone/t" in profiled.fails("profile", "--html", "page", "--trace", "gone/t")
    assert not (profiled.root / "page").exists()
    assert "there is no run 'other'" in profiled.fails("profile", "--run", "other")
    assert "both name same" in profiled.fails("profile", "--html", "same", "--trace", "./same")
    assert "--limit" in profiled.fails("profile", "--limit", "-1")


def test_the_trace_has_a_complete_event_for_each_step(profiled):
    assert profiled.cli("profile", "--json", "--trace", "trace.json").json["requests"] == 5
    events = json.loads((profiled.root / "trace.json").read_text())["traceEvents"]
    assert [
        (e["name"], e["pid"], e["tid"], e["ts"], e["dur"]) for e in events if e["ph"] == "X" and "step" in e["name"]
    ] == [
        ("compile step", 1, 7, 0, 3_000_000),
        ("compile step", 1, 7, 3_000_000, 1_000_000),
        ("load step", 2, 7, 0, 500_000),
    ]


@pytest.mark.parametrize("junk", ["junk", [["compile", 0, float("nan")]]], ids=["text", "nan"])
def test_a_line_that_does_not_fit_costs_only_its_own_time(project, junk):
    write_run(
        project, [request("sound", 1), request("broken", 2, spans=junk), request("later", 3, spans=[["new", 0, 3]])]
    )
    profile = project.json("profile", "--trace", "trace.json")
    assert (profile["requests"], profile["compile_seconds"]) == (3, 3)
    assert "of 1 request only the compile time is known" in profile["notices"][0]
