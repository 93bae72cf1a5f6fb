"""`profile --against` and `run --baseline`, across edits and checkouts."""

import json
import re
import shutil

import pytest

from ...support import Project

pytestmark = pytest.mark.jax

MODEL = """
x = np.ones(4, "f4")

def layers(v):
    for _ in range(LAYERS):
        v = jnp.tanh(v) * v  # layer
    return v

@jax.jit
def step(v):
    v = layers(v)
    EXTRA
    return jnp.cos(v).sum()

@jax.jit
def score(v):
    return v.max()

step(x)
for length in range(1, LENGTHS + 1):
    score(np.ones(length, "f4"))
"""
LAMBDAS = ["jax.jit(lambda v: v + 1)(x)", "jax.jit(lambda v: jnp.sin(jnp.exp(v)) * v)(x)"]


def write(project, *, layers=10, lengths=2, extra="pass", moved=False, last=""):
    text = MODEL.replace("LAYERS", str(layers)).replace("LENGTHS", str(lengths)).replace("EXTRA", extra)
    project.program("\n" * 7 * moved + text + "\n".join([*LAMBDAS[:: -1 if moved else 1], last]))
    lines = (project.root / "main.py").read_text().splitlines()
    return {found[1]: f"main.py:{n}" for n, line in enumerate(lines, 1) if (found := re.search(r"  # (\w+)$", line))}


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("first"))
    write(project)
    project.hooked()
    project.write("base.json", project.cli("profile", "--json").stdout)
    return project


@pytest.fixture
def checkout(first, project):
    shutil.copy(first.root / "base.json", project.root)
    return project


def test_code_that_has_only_moved_passes_cold_and_warm(checkout):
    write(checkout, moved=True, last="jnp.ones(3) + 1")
    for _ in range(2):
        checkout.hooked(flags=["--baseline", "base.json", "--max-growth", "0"])
    changes = [each for each in checkout.json("profile", "--against", "base.json")["comparison"] if each["before"]]
    assert len(changes) == 4 and all(each["source"] != each["before"]["source"] for each in changes)
    assert all(each["before"]["operations"] == each["after"]["operations"] for each in changes)
    assert not any(each["grown_lines"] for each in changes)


def test_growth_fails_with_its_lines_on_a_warm_cache_too(checkout):
    at = write(checkout, layers=20, lengths=3, extra="v = jnp.log(v)  # extra", moved=True)
    env = {"GITHUB_STEP_SUMMARY": checkout.root / "summary.md"}
    for hits in (0, 6):
        done = checkout.hooked(flags=["--baseline", "base.json"], status=1, env=env)
        assert done.report["hits"] == hits and "2 functions grew by more than 10% since base.json" in done.stderr
        assert f"22 to 43 operations (+95%). Grown: {at['layer']} 20 to 40, {at['extra']} 0 to 1." in done.stderr
        assert "2 to 3 variants (+50%)" in done.stderr
    assert (checkout.root / "summary.md").read_text().replace("&#58;", ":").count(f"{at['layer']} 20 to 40") == 2
    checkout.hooked(flags=["--baseline", "base.json", "--max-growth", "50%", "--allow-module", "step"])
    checkout.hooked(flags=["--baseline", "base.json", "--max-growth", "95.4"], status=1)
    changes = checkout.json("profile", "--against", "base.json")["comparison"]
    saved = json.loads((checkout.root / "base.json").read_text())["functions"]
    assert [each["function"] for each in changes[:2]] == ["step", "score"] and changes[0]["before"] in saved
    assert changes[0]["after"] in checkout.json("profile")["functions"]
    shown = checkout.cli("profile", "--against", "base.json").stdout
    assert re.search(r"step \(main.py:\d+\) +\+21 += ", shown) and f"{at['layer']} 20 to 40" in shown
    assert "Only one of them compiled" in shown


def test_a_run_is_compared_with_an_earlier_one(project):
    write(project, last="@jax.jit\ndef old(v):\n  return v - 2\nold(x)")
    earlier = project.hooked().report["run"]
    write(project, layers=4, last="@jax.jit\ndef young(v):\n  return v / 2\nyoung(x)")
    project.hooked()
    changes = {each["function"]: each for each in project.json("profile", "--against", earlier)["comparison"]}
    assert (changes["old"]["after"], changes["young"]["before"]) == (None, None)
    assert changes["step"]["before"] in project.json("profile", "--run", earlier)["functions"]
    shown = project.cli("profile", "--against", earlier).stdout
    assert re.search(r"step \S+ +-12 ", shown) and "-1 gone" in shown and "+1 new" in shown
    assert [each["function"] for each in project.json("profile", "step", "--against", earlier)["comparison"]] == [
        "step"
    ]
    assert "neither a file nor a run" in project.fails("profile", "--against", "nothing")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_baseline_is_read_as_a_shell_or_an_editor_saved_it(first, encoding):
    text = json.dumps(json.loads((first.root / "base.json").read_text()), indent=2).replace("\n", "\r\n")
    (first.root / "saved.json").write_bytes(text.encode(encoding))
    assert all(each["before"] for each in first.json("profile", "--against", "saved.json")["comparison"])


OLD = '{"functions": [{"function": "step", "source": null, "variants": 1}]}'


@pytest.mark.parametrize(
    ("content", "options", "said"),
    [
        (None, [], "cannot read the profile"),
        ("", [], "is not a whole profile"),
        ('{"functions": [{"function": 1}]}', [], "is not a whole profile"),
        ('{"functions": [], "directories": []}', [], "is not a whole profile"),
        (OLD, [], "Save the profile again"),
        (OLD, ["--max-growth", "-5"], "is not a percentage"),
    ],
)
def test_a_bad_baseline_is_an_error_before_the_program_runs(project, content, options, said):
    if content is not None:
        project.write("base.json", content)
    assert said in project.fails("run", "--baseline", "base.json", *options, "--", "touch", "ran")
    assert "goes with --baseline" in project.fails("run", "--max-growth", "5", "--", "touch", "ran")
    assert not (project.root / "ran").exists()


def test_a_gate_with_nothing_to_compare_does_not_pass(checkout):
    checkout.program("def other(v):\n  return v * 5\njax.jit(other)(1.0)")
    assert "shares no jitted function" in checkout.hooked(flags=["--baseline", "base.json"], status=2).stderr
    write(checkout)
    checkout.stock()
    done = checkout.hooked(flags=["--baseline", "base.json", "--read-only"], status=2)
    assert "no record has the program of" in done.stderr


def test_a_baseline_without_counts_does_not_pass_or_fail_a_run(project):
    write(project)
    project.hooked(env={"JAX_ENABLE_COMPILATION_CACHE": "false"})
    project.write("off.json", project.cli("profile", "--json").stdout)
    project.hooked()
    shutil.rmtree(project.cache)
    project.write("late.json", project.cli("profile", "--json").stdout)
    for name in ("off.json", "late.json"):
        assert f"{name} lacks the operations of" in project.hooked(flags=["--baseline", name], status=2).stderr


def test_a_function_that_has_grown_is_known_in_another_file_and_beside_a_namesake(project):
    def define(name, body, indent=""):
        return f"{indent}@jax.jit\n{indent}def {name}(v):\n{indent}    return {body}\n"

    encoder = "class Encoder:\n" + define("apply", "{}", "    ")
    project.program(
        f"{define('step', 'v + 1')}{encoder.format('v + 2')}step(1.), Encoder.apply(1.), jax.jit(lambda v: -v)(1.)"
    )
    project.hooked()
    project.write("base.json", project.cli("profile", "--json").stdout)
    project.write("moved.py", "import jax\n" + define("step", "v * v / 3 - 1"))
    decoder = "class Decoder:\n" + define("apply", "v + 3", "    ")
    calls = "step(1.), Encoder.apply(1.), Decoder.apply(1.), jax.jit(lambda v: jnp.sin(jnp.cos(v)))(1.)"
    project.program(f"from moved import step\n{decoder}{encoder.format('v * v - 2')}{calls}")
    said = project.hooked(flags=["--baseline", "base.json"], status=1).stderr
    assert re.findall(r"^(\S+) \S+ (\d to \d) operations", said, re.M) == [("step", "1 to 3"), ("apply", "1 to 2")]
