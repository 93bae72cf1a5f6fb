"""What the docs and the examples show is run."""

import os
import re
import shutil
import subprocess
import sys
from typing import get_args

import pytest
import yaml

from jaxcache_cli.explainer.profile.findings import Kind
from jaxcache_cli.explainer.reasons import REASONS
from jaxcache_cli.ops.warm.spec import read_spec
from jaxcache_cli.settings_file import SettingsFile, find_settings
from tools.command_reference import reference

from .servers import moto_server, s3_client
from .support import DATA, OWN_PYTHON, QUICK_COMPILER, ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
# What differs between two runs or two machines. Counts and shapes do not, so they are compared.
MASKS = {
    r"\b[0-9a-f]{8,64}\b": "KEY",
    r"(?<![^\s(])/\S*\w": "PATH",
    r"just now|<?\b[\d.]+ (s|min|B|kB|MB)\b( ago)?|\b\d+\.\d+\b|(?<=debug: )\[\d+\]": "NUMBER",
    r"(?<=x cpu )\(.*\)": "MODEL",
    r" *█+": "",
    # These come in order of their compile times.
    r"\(repeats, train_step\)": "(train_step, repeats)",
    # On a busy machine any trace is slow.
    r"(?m)^jaxcache: .* slow to trace and lower.*\n": "",
}
NEXT_COMMAND = "<next command>"


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def masked(text):
    for pattern, mask in MASKS.items():
        text = re.sub(pattern, mask, text)
    return text


def matches(shown, printed):
    """Whether a page shows what was printed. A line `...` stands for any lines, and a long line may be wrapped."""
    passages = [r"\s+".join(map(re.escape, part.split())) for part in re.split(r"(?m)^\.\.\.$", masked(shown))]
    pattern = r"(?s:.*?)".join(rf"\s*^ *{passage} *$\s*" if passage else r"\s*" for passage in passages)
    return re.fullmatch(pattern, masked(printed), re.MULTILINE) is not None


def check_transcripts(project, text, env=None):
    """Run a page's commands in one shell. Each must succeed, and print what the page shows."""
    steps = re.findall(r"^\$ (.*(?:\n> .*)*)\n((?:(?!\$ ).*\n)*)", "".join(blocks(text, "console")), re.MULTILINE)
    steps = [(command.replace("\n> ", "\n"), shown) for command, shown in steps]
    script = "exec 2>&1\n" + f"\necho '{NEXT_COMMAND}'\n".join(command for command, _ in steps)
    # Unbuffered, the two streams interleave as on a terminal. XLA's own log lines depend on the machine.
    env = {"JAX_COMPILATION_CACHE_DIR": None, "PYTHONUNBUFFERED": 1, "TF_CPP_MIN_LOG_LEVEL": 3, **(env or {})}
    outputs = project.execute(["sh", "-ec", script], env=env).stdout.split(f"{NEXT_COMMAND}\n")
    wrong = [
        f"$ {command}\n--- The page shows:\n{shown}--- It printed:\n{printed}"
        for (command, shown), printed in zip(steps, outputs, strict=True)
        if not matches(shown, printed)
    ]
    assert not wrong, "\n".join(wrong)


@pytest.fixture
def checkout(project):
    shutil.copytree(ROOT / "examples", project.root / "examples")
    # The pages compile the model some thirty times, and one layer shows all that four do.
    model = project.root / "examples/model.py"
    model.write_text(model.read_text().replace("range(LAYERS)", "range(1)"))
    project.env |= QUICK_COMPILER
    return project


@pytest.mark.jax
@pytest.mark.parametrize("page", [page for page in PAGES if "```console" in page.read_text()], ids=lambda p: p.name)
def test_the_transcripts_on_a_page(checkout, page):
    text = page.read_text()
    if page.name == "direct.md" and not (sys.version_info >= (3, 12) and OWN_PYTHON.at_least("0.12.1")):
        pytest.skip("direct mode needs Python 3.12 and JAX 0.12.1")
    if page.name == "README.md":
        bin_folder = OWN_PYTHON.bare(checkout.root / ".venv").parent
        checkout.env["PATH"] = f"{bin_folder}:{os.environ['PATH']}"
    if "s3://" not in "".join(blocks(text, "console")):
        check_transcripts(checkout, text)
        return
    with moto_server() as (endpoint, _):
        s3_client(endpoint).create_bucket(Bucket="team")
        check_transcripts(checkout, text, {"AWS_ENDPOINT_URL": endpoint})


def test_a_wrong_transcript_fails(project):
    project.add()
    page = "```console\n$ jaxcache pin --dir cache jit_f\n{}\n```"
    check_transcripts(project, page.format("Pinned 1 entry."))
    with pytest.raises(AssertionError, match="It printed:"):
        check_transcripts(project, page.format("Protected 1 entry."))


@pytest.mark.parametrize(
    ("shown", "is_right"),
    [
        ("2 hits in 9.9 s\ncache /home/me/cache\nDone.", True),
        ("2 hits in\n  1.5 min\n...", True),
        ("...\ncache /other\n...", True),
        ("3 hits in 0.25 s\n...", False),
        ("2 misses in 0.25 s\n...", False),
        ("2 hits\n...", False),
        ("...\nhits in 0.25 s\n...", False),
        ("2 hits in 0.25 s\nDone.", False),
        ("...\ncache /tmp/cache", False),
        ("...\nDone.\n...\ncache /tmp/cache\n...", False),
        ("...\nDone.\nAnd more.", False),
        ("", False),
    ],
)
def test_only_measurements_may_differ(shown, is_right):
    assert matches(shown, "2 hits in 0.25 s\ncache /tmp/cache\nDone.\n") == is_right


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_transcript_escapes_the_check(page):
    assert not re.search(r"^\$ ", re.sub(r"(?ms)^```console\n.*?^```", "", page.read_text()), re.MULTILINE)


@pytest.mark.jax
def test_the_librarys_examples(project):
    text = (ROOT / "docs/library.md").read_text()
    for code, shown in zip(blocks(text, "python"), blocks(text, "text"), strict=True):
        assert project.execute([sys.executable, project.write("example.py", code)]).stdout == shown


def test_each_option_in_a_command_line_exists():
    surface = (DATA / "surface.txt").read_text().splitlines()
    for page in PAGES:
        for command, rest in re.findall(r"\bjaxcache ([a-z]+)([^`\n]*)", page.read_text()):
            for option in re.findall(r"(?<= )--?[a-z][\w-]*", rest.partition(" -- ")[0]):
                assert f"command {command} {option}" in surface, page.name


def test_the_spec_on_the_ci_page_is_valid(project):
    shutil.copy(DATA / "exported/0.6.2.bin", project.root / "model.bin")
    [text] = blocks((ROOT / "docs/ci.md").read_text(), "toml")
    spec = read_spec(str(project.root / project.write("spec.toml", text)))
    assert [len(item.cases) for item in spec.items] == [3, 1, 2, 1]


def test_the_settings_on_their_page_are_all_that_there_are(project, monkeypatch):
    project.write("pyproject.toml", *blocks((ROOT / "docs/settings.md").read_text(), "toml"))
    monkeypatch.chdir(project.root)
    file, mistakes, _ = find_settings()
    assert not mistakes and file.keys() == SettingsFile.__annotations__.keys()


def test_the_command_reference_is_current():
    assert (ROOT / "docs/commands.md").read_text() == reference(), "run `make docs`"


def test_each_reason_has_a_section():
    assert sorted(re.findall(r"^### (.*)", (ROOT / "docs/misses.md").read_text(), re.MULTILINE)) == sorted(REASONS)


def test_each_kind_of_finding_has_a_section():
    assert re.findall(r"^### (.*)", (ROOT / "docs/profile.md").read_text(), re.MULTILINE) == list(get_args(Kind))


def anchors_of(page):
    """As GitHub makes them from the headings."""
    titles = re.findall(r"^#+ (.*)", re.sub(r"(?ms)^```.*?^```", "", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors_of(target)), f"{path}#{anchor}"


def test_the_readme_lists_each_page():
    listed = re.findall(r"^\| \[.*?\]\(docs/([\w.-]+)", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert set(listed) == {page.name for page in ROOT.glob("docs/*.md")}


def steps_of(workflow):
    return yaml.safe_load((ROOT / "examples" / workflow).read_text())["jobs"]["test"]["steps"]


def script_of(workflow):
    return "\n".join(step["run"] for step in steps_of(workflow) if "run" in step and step["name"] != "Install")


@pytest.mark.jax
def test_the_recipe_for_pytest(project):
    project.write("test_a.py", "import jax\ndef test_a(): jax.jit(lambda x: x + 1)(1.0)")
    stale = project.add("jit_stale")
    shown = project.execute(["bash", "-ec", script_of("github-pytest.yml")], env={"GITHUB_OUTPUT": "output"}).stdout
    assert "1 miss" in shown and len(project.stored()) == 1 and stale not in project.stored()


@pytest.mark.jax
def test_the_workflows_steps(checkout):
    script = script_of("github-workflow.yml")
    for attempt in ("push", "pull_request"):
        env = {
            "GITHUB_EVENT_NAME": attempt,
            "GITHUB_STEP_SUMMARY": "summary",
            "JAXCACHE_RUN_ID": attempt,
            "JAX_COMPILATION_CACHE_DIR": checkout.root / attempt,
            "GITHUB_OUTPUT": "output",
        }
        shown = checkout.execute(["bash", "-ec", script], env=env).stdout
    assert (checkout.root / "summary").read_text().count("None of 2 functions grew") == 1
    assert "0 compiled in 0.0 s, 4 cached" in shown and "Packed 4 entries" in shown
    assert len(set((checkout.root / "output").read_text().split())) == 1


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint")
def test_the_workflows_pass_actionlint():
    subprocess.run(["actionlint", *ROOT.glob("examples/*.yml")], check=True)


@pytest.mark.jax
def test_the_dockerfiles_steps(checkout):
    text = (ROOT / "examples/Dockerfile").read_text()
    for theirs, ours in {
        "/opt/venv": OWN_PYTHON.prefix,
        "/opt/tool": OWN_PYTHON.prefix,
        "/app": checkout.root / "examples",
    }.items():
        text = text.replace(theirs, str(ours))
    [(name, value)], [folder] = (
        re.findall(r"^ENV (\w+)=(.*)", text, re.MULTILINE),
        re.findall(r"^WORKDIR (.*)", text, re.MULTILINE),
    )
    [warm] = [command for command in re.findall(r"^RUN (.*)", text, re.MULTILINE) if "pip install" not in command]
    checkout.execute(["sh", "-ec", warm], env={name: value}, cwd=folder)
    command = yaml.safe_load(re.findall(r"^CMD (.*)", text, re.MULTILINE)[0])
    logged = checkout.execute(command, env={name: value, "JAX_LOG_COMPILES": 1}, cwd=folder).stderr
    assert logged.count("Persistent compilation cache hit") == logged.count("Finished XLA compilation") == 2


def modules_and_data(site):
    files = (path for path in (site / "jaxcache_cli").rglob("*") if path.is_file())
    return {path.relative_to(site): path.read_bytes() for path in files}


@pytest.mark.jax
def test_the_demo_runs_outside_the_checkout_when_installed(checkout):
    copy, pip = checkout.root / "source", [sys.executable, "-m", "pip", "--quiet"]
    shutil.copytree(ROOT / "jaxcache_cli", copy / "jaxcache_cli", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    checkout.execute([*pip, "wheel", *offline, copy])
    [wheel] = checkout.root.glob("*.whl")
    commit = "git init -q && git add . && git -c user.name=test -c user.email=test@localhost commit -qm test"
    checkout.execute(["sh", "-ec", commit], cwd=copy)
    for site, requirement in {"site": wheel, "from-git": f"git+file://{copy}"}.items():
        checkout.execute([*pip, "install", *offline, "--no-compile", "--target", site, requirement])
    assert modules_and_data(checkout.root / "from-git") == modules_and_data(checkout.root / "site")
    shutil.rmtree(copy)
    env = {"PYTHONPATH": checkout.root / "site", "PATH": f"{checkout.root / 'site/bin'}:{os.environ['PATH']}"}
    assert checkout.execute(
        [sys.executable, "-c", "import jaxcache_cli; print(jaxcache_cli.__file__)"], env=env
    ).stdout.startswith(str(checkout.root))
    shown = checkout.execute(["sh", "examples/demo.sh"], env=env).stdout
    assert (
        "batch['tokens'] changed from s32[32,16] to s32[48,16]" in shown
        and "Verified" in shown
        and "no problems" in shown
    )
    assert (checkout.root / "site/jaxcache_cli/py.typed").exists()
