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
from tools.command_reference import reference

from .servers import moto_server, s3_client
from .support import DATA, OWN_PYTHON, QUICK_COMPILER, ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.fixture
def checkout(project):
    shutil.copytree(ROOT / "examples", project.root / "examples")
    # The pages compile the model some forty times, and one layer shows all that four do.
    model = project.root / "examples/model.py"
    model.write_text(model.read_text().replace("range(LAYERS)", "range(1)"))
    project.env |= QUICK_COMPILER
    return project


@pytest.mark.jax
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "console")], ids=lambda page: page.name)
def test_the_commands_on_a_page(checkout, page):
    commands = "\n".join(
        line[2:] for block in blocks(page, "console") for line in block.splitlines() if line.startswith("$ ")
    )
    if "s3://" not in commands:
        checkout.execute(["sh", "-ec", commands])
        return
    with moto_server() as (endpoint, _):
        s3_client(endpoint).create_bucket(Bucket="team")
        checkout.execute(["sh", "-ec", commands], env={"AWS_ENDPOINT_URL": endpoint})


@pytest.mark.jax
def test_the_librarys_examples(project):
    page = ROOT / "docs/library.md"
    printed = [
        project.execute([sys.executable, project.write("serve.py", code)]).stdout for code in blocks(page, "python")
    ]
    assert "not seen before" in printed[0] and re.match(r"jit__lambda_? \d+ True", printed[2])
    assert printed[1] in blocks(page, "text")


def test_the_spec_on_the_ci_page_is_valid(project):
    shutil.copy(DATA / "exported/0.6.2.bin", project.root / "model.bin")
    spec = read_spec(str(project.root / project.write("spec.toml", blocks(ROOT / "docs/ci.md", "toml")[0])))
    assert [len(item.cases) for item in spec.items] == [3, 1, 2, 1]


def test_the_command_reference_is_current():
    assert (ROOT / "docs/commands.md").read_text() == reference(), "run `make docs`"


def test_each_reason_has_a_section():
    assert sorted(re.findall(r"^### (.*)", (ROOT / "docs/misses.md").read_text(), re.MULTILINE)) == sorted(REASONS)


def test_each_kind_of_finding_has_a_section():
    assert re.findall(r"^### (.*)", (ROOT / "docs/profile.md").read_text(), re.MULTILINE) == list(get_args(Kind))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = (page.parent / path if path else page).read_text()
        assert not anchor or anchor in [
            title.lower().replace(" ", "-") for title in re.findall(r"^#+ (.*)", target, re.MULTILINE)
        ]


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
    assert yaml.safe_load(blocks(ROOT / "docs/testing.md", "yaml")[0]) == steps_of("github-pytest.yml")[3:]


@pytest.mark.jax
def test_the_workflows_steps(checkout):
    script = script_of("github-workflow.yml")
    for attempt in ("first", "second"):
        env = {
            "JAXCACHE_RUN_ID": attempt,
            "JAX_COMPILATION_CACHE_DIR": checkout.root / attempt,
            "GITHUB_OUTPUT": "output",
        }
        shown = checkout.execute(["bash", "-ec", script], env=env).stdout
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
    [warm] = [command for command in re.findall(r"^RUN (.*)", text, re.MULTILINE) if "pip" not in command]
    checkout.execute(["sh", "-ec", warm], env={name: value}, cwd=folder)
    command = yaml.safe_load(re.findall(r"^CMD (.*)", text, re.MULTILINE)[0])
    logged = checkout.execute(command, env={name: value, "JAX_LOG_COMPILES": 1}, cwd=folder).stderr
    assert logged.count("Persistent compilation cache hit") == logged.count("Finished XLA compilation") == 2


@pytest.mark.jax
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_outside_the_checkout_when_installed(checkout, source):
    copy, pip = checkout.root / "source", [sys.executable, "-m", "pip", "--quiet"]
    shutil.copytree(ROOT / "jaxcache_cli", copy / "jaxcache_cli", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    if source == "wheel":
        checkout.execute([*pip, "wheel", *offline, copy])
        [requirement] = checkout.root.glob("*.whl")
    else:
        commit = "git init -q && git add . && git -c user.name=test -c user.email=test@localhost commit -qm test"
        checkout.execute(["sh", "-ec", commit], cwd=copy)
        requirement = f"git+file://{copy}"
    checkout.execute([*pip, "install", *offline, "--target", "site", requirement])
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
