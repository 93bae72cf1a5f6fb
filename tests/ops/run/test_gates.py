"""`--fail-on-retrace` and `--max-variants`, and the profile in the summaries."""

import re

import pytest

pytestmark = pytest.mark.jax

PROGRAM = """
for size in range(1, 4):
    def again(v):
        return v + 1
    jax.jit(again)(1.0)

@jax.jit
def ragged(v):
    return v * 2
for size in range(1, 4):
    ragged(np.ones(size))
jax.tree.map(jnp.zeros, [2, 3, 4, 5])
"""


def test_each_gate_prints_its_finding_and_takes_exceptions(project):
    project.program(PROGRAM)
    flags, summary = ["--fail-on-retrace", "--max-variants", "2"], project.root / "summary.md"
    done = project.hooked(flags=flags, status=1, env={"GITHUB_STEP_SUMMARY": summary})
    [finding] = done.report["findings"]
    _, waited, _, costliest, retraced, retrace, varied, variants = [
        line for line in done.stderr.splitlines() if "`jaxcache why`" not in line
    ]
    assert re.fullmatch(r"jaxcache: waited \S+ s tracing, \S+ s lowering, \S+ s compiling, \S+ s loading", waited)
    assert (costliest, retrace) == (f"jaxcache: {finding['message']}", f"[retrace] {finding['message']}")
    assert retraced == "jaxcache: --fail-on-retrace: 1 function traced again to the same program"
    assert varied == "jaxcache: --max-variants: 1 function with more than 2 variants"
    assert re.match(r"\[variants\] ragged \(main.py:\d+\): 3 variants, .* v was f32\[1\] to f32\[3\]", variants)
    assert re.search(
        r"### jaxcache profile(.|\n)*\| again \(main.py&#58;\d+\) \| 2/3 \|(.|\n)*\| retrace \| again",
        summary.read_text(),
    )
    assert project.json("profile")["tests"] == []

    assert "--max-variants" not in project.hooked(flags=[*flags, "--allow-module", "rag*"], status=1).stderr
    project.hooked(flags=["--fail-on-miss", "--fail-on-retrace", "--allow-module", "again", "--max-variants", "3"])


SHAPES = """
@jax.jit
def forward(v):
    return v * float(sys.argv[1])
for size in sys.argv[2:]:
    forward(np.ones(int(size), "f4"))
"""


def test_an_allowed_reason_lets_no_other_change_through(project):
    flags = ["--fail-on-miss", "--allow-reason", "signature"]
    project.hooked(project.program(SHAPES), 0.5, 10, 20)
    project.hooked("main.py", 0.5, 10, 20, 30, flags=flags)
    assert "3 compilations missed" in project.hooked("main.py", 0.7, 10, 20, 30, flags=flags, status=1).stderr
    project.hooked("main.py", 0.9, 40, flags=flags, status=1)


def test_a_gate_that_saw_nothing_does_not_pass(project):
    for flag in (["--fail-on-retrace"], ["--max-variants", "5"]):
        assert f"{flag[0]} has nothing to judge by" in project.fails("run", *flag, "--", "true")
        project.cli("run", *flag, "--", "sh", "-c", "exit 7", status=7)
    assert "--max-variants" in project.fails("run", "--max-variants", "0", "--", "true")
