"""Take in a release of JAX: build an environment, add it to the table of options, and run the hook tests there.

    make release JAX=0.12.3 PYTHON=python3.13

Only if they pass does it join the list of tested releases, which `doctor`, the manual and CI follow.
"""

import argparse
import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

from jaxcache_cli.units import version_tuple

ROOT = Path(__file__).resolve().parent.parent
LIST, MANUAL = "jaxcache_cli/tested_releases.txt", "docs/releases.md"
HOOK_TESTS = [
    *("tests/hooks", "tests/api/test_lookup.py"),
    *(f"tests/ops/{command}" for command in ("run", "why", "warm", "verify", "doctor")),
]


def run(step, *command):
    print(f"{step}.", flush=True)
    if subprocess.call(command, cwd=ROOT):
        sys.exit(f"{step} failed.")


def sentence(versions):
    return f"The tested releases of JAX are {', '.join(versions[:-1])} and {versions[-1]}."


def add_to_list(root, version, python_version):
    """List a release as tested. The newest gets every test, in place of the one that was newest."""
    lines = (root / LIST).read_text().splitlines()
    rows = {line.split()[0]: line.split()[1:] for line in lines if not line.startswith("#")}
    newest = max(rows, key=version_tuple)
    rows.setdefault(version, [python_version])
    if version_tuple(version) > version_tuple(newest):
        rows[newest], rows[version] = rows[newest][:1], [python_version, "all"]
    versions = sorted(rows, key=version_tuple)
    listed = [line for line in lines if line.startswith("#")] + [" ".join([each, *rows[each]]) for each in versions]
    (root / LIST).write_text("\n".join(listed) + "\n")
    manual = (root / MANUAL).read_text()
    (root / MANUAL).write_text(re.sub(r"(?m)^The tested releases of JAX are .*", sentence(versions), manual))


def failures(report):
    for case in ElementTree.parse(report).iter("testcase"):
        for problem in (*case.iter("failure"), *case.iter("error")):
            yield f"{case.get('classname')}::{case.get('name')}: {problem.get('message', '').splitlines()[0][:200]}"


@contextlib.contextmanager
def listed_on_trial(root, version, python):
    """List a release for a while. Direct mode is off for one that is not listed, so its tests could not pass."""
    before = {root / name: (root / name).read_text() for name in (LIST, MANUAL)}
    try:
        add_to_list(root, version, python)
        yield
    finally:
        for path, text in before.items():
            path.write_text(text)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("version", help="like 0.12.3")
    parser.add_argument("--python", default="python3", help="an interpreter that this release supports")
    given = parser.parse_args()
    if not re.fullmatch(r"\d+\.\d+\.\d+(\.\w+)?", given.version):
        parser.error(f"{given.version!r} is not a version. Write it like `make release JAX=0.12.3`.")
    folder = ROOT / ".envs" / f"candidate-{given.version}"
    python, report = str(folder / "bin" / "python"), folder / "report.xml"
    run("Making the environment", given.python, "-m", "venv", "--clear", folder)
    run("Installing", python, "-m", "pip", "install", "--quiet", "--editable", ".[dev]", f"jax=={given.version}")
    run("Reading its compile options", python, "tools/release_table.py", python)
    # These would point the tests at other releases, and slow them down.
    unwanted = ("JAXCACHE_TEST_", "PYTHONDONTWRITEBYTECODE")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(unwanted)}
    command = [python, "-m", "pytest", "-q", "-n", "auto", "--tb=short", f"--junitxml={report}", *HOOK_TESTS]
    python_version = subprocess.check_output([python, "-c", "import sys; print(*sys.version_info[:2], sep='.')"])
    with listed_on_trial(ROOT, given.version, python_version.decode().strip()):
        has_failed = subprocess.call(command, cwd=ROOT, env=environment)
    if has_failed:
        print(f"\nJAX {given.version} is not listed as tested. What failed:")
        print(*(failures(report) if report.exists() else ["pytest itself"]), sep="\n")
        sys.exit(1)
    add_to_list(ROOT, given.version, python_version.decode().strip())
    print(f"JAX {given.version} passes, and is now in {LIST} and {MANUAL}. Commit those, and the table.")


if __name__ == "__main__":
    main()
