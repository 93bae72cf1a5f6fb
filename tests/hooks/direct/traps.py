"""Runs the cases of tests/data/direct three times in one state, and once in another."""

import json
import os
import re
import shutil
from typing import NamedTuple

import numpy as np
import pytest

from ...support import DATA, QUICK_COMPILER, REAL_START, Project

PROGRAM = DATA / "direct"
STATES = "AAAB"


def cases_of(*kinds):
    sources = [(PROGRAM / "traps" / f"{kind}.py").read_text() for kind in kinds]
    return [name for source in sources for name in re.findall(r"^@.*\)\ndef (\w+)\(\):", source, re.MULTILINE)]


class Run(NamedTuple):
    cases: dict
    direct: list

    def said(self, case):
        [found] = [each for each in self.direct if each["function"] == f"case_{case}"]
        return found["state"], found["message"]


def _set_outside(project, state):
    """What the cases of `outside` read."""
    number = 1 + "AB".index(state)
    project.write("value.txt", str(number))
    np.save(project.root / "table.npy", np.full(3, number, "f4"))
    for name in ("value.txt", "table.npy"):
        os.utime(project.root / name, (5, 5))
    os.utime(project.root / project.write("shards/1", ""), (number, number))
    project.write("sized/file", "x" * number)
    (project.root / "link").unlink(missing_ok=True)
    (project.root / "link").symlink_to(f"shards/{number}")
    for name in ["shards/2", "optional.py", "optional_too.py"] if state == "B" else []:
        project.write(name, "")
    return {"TRAP_VALUE": number}


def run_traps(project, kinds, env=None, prepare=lambda state: None):
    """Stock JAX's runs by state, and the four under direct mode."""
    shutil.copytree(PROGRAM, project.root, dirs_exist_ok=True)
    # Each run needs a hash seed and addresses of its own.
    common = {**QUICK_COMPILER, **REAL_START, "JAX_NUM_CPU_DEVICES": 2, **(env or {})}
    common["PYTHONPATH"] = os.pathsep.join(
        filter(None, [str(project.root / "site-packages"), common.get("PYTHONPATH")])
    )
    stock, hooked = {}, []
    for state in "AB":
        env = common | _set_outside(project, state)
        prepare(state)
        for _ in range(STATES.count(state)):
            done = project.hooked("main.py", state, *kinds, flags=["--direct", "case_*"], env=env)
            hooked.append(Run(json.loads(done.stdout), done.report["direct"]))
        stock[state] = json.loads(project.stock("main.py", state, *kinds, env=env).stdout)
    return stock, hooked


def traps_of(kinds, package=None):
    """A fixture for a class."""

    @pytest.fixture(scope="class")
    @staticmethod
    def runs(tmp_path_factory, direct_python):
        env = direct_python.with_package(package) if package else {}
        return run_traps(Project(tmp_path_factory.mktemp("traps"), direct_python), kinds, env)

    return runs


def check(case, stock, hooked):
    for number, (state, run) in enumerate(zip(STATES, hooked, strict=True), 1):
        assert run.cases[case]["seen"] == stock[state][case]["seen"], f"run {number} differs from stock JAX's"
    expected, (third, _), (fourth, message) = stock["A"][case], hooked[2].said(case), hooked[3].said(case)
    assert third == expected["third"], hooked[2].said(case)
    assert fourth != "hit" if expected["fourth"] == "not hit" else fourth == expected["fourth"], message
    assert expected.get("message", "") in message
    if third == "hit" != fourth:
        assert stock["A"][case]["seen"] != stock["B"][case]["seen"], "the case shows no difference, so it cannot fail"
    if "at" in expected:
        file, number = message.rpartition(", at ")[2].split(":")
        lines = (PROGRAM / file).read_text().splitlines()[: int(number)]
        assert expected["at"] in lines[-1]
        within = next(line for line in reversed(lines) if line.startswith("def "))
        assert within == f"def {case}():" or not file.startswith("traps/")
