"""Runs the cases of tests/data/direct three times in one state, and once in another."""

import json
import os
import re
import shutil
from typing import NamedTuple

import numpy as np

from ...support import DATA, QUICK_COMPILER

PROGRAM = DATA / "direct"


def cases_of(*kinds):
    sources = [(PROGRAM / "traps" / f"{kind}.py").read_text() for kind in kinds]
    return [name for source in sources for name in re.findall(r"^@.*\)\ndef (\w+)\(\):", source, re.MULTILINE)]


class Run(NamedTuple):
    cases: dict
    direct: list

    def said(self, case):
        return [(each["state"], each["message"]) for each in self.direct if each["function"] == f"case_{case}"]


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


def run_traps(project, kinds, packages=()):
    """Stock JAX's runs by state, and the four under direct mode."""
    shutil.copytree(PROGRAM, project.root, dirs_exist_ok=True)
    paths = os.pathsep.join([str(project.root / "site-packages"), *packages])
    common = {**QUICK_COMPILER, "PYTHONPATH": paths, "JAX_NUM_CPU_DEVICES": 2}
    stock, hooked = {}, []
    for state, times in [("A", 3), ("B", 1)]:
        env = common | _set_outside(project, state)
        for _ in range(times):
            done = project.hooked("main.py", state, *kinds, flags=["--direct", "case_*"], env=env)
            hooked.append(Run(json.loads(done.stdout), done.report["direct"]))
        stock[state] = json.loads(project.stock("main.py", state, *kinds, env=env).stdout)
    return stock, hooked
