"""Direct mode with the libraries that people build models in."""

import re

import pytest

from ...support import ROOT
from .traps import cases_of, check, traps_of

pytestmark = pytest.mark.jax

MODELS = "models/site-packages"
KINDS = ("nnx", "models", "bookkeeping")


class TestExceptionsForLibraries:
    runs = traps_of(KINDS, MODELS)

    @pytest.mark.parametrize("case", cases_of(*KINDS))
    def test_trap(self, runs, case):
        check(case, *runs)


@pytest.mark.parametrize(
    ("function", "program"),
    [
        ("solve", ["benchmarks/workloads/diffrax_solve.py"]),
        ("step", ["benchmarks/workloads/mjx_step.py"]),
        ("_fori_collect_loop", ["benchmarks/workloads/nuts.py"]),
        ("train_step", ["examples/flax_transformer.py", "--layers=2"]),
    ],
)
def test_a_real_program_hits_on_its_third_run(direct, function, program):
    direct.env |= direct.python.with_package(MODELS) | {"EQX_ON_ERROR": "nan"}
    command = ROOT / program[0], *program[1:]
    *earlier, third = (direct.hooked(*command, flags=["--direct", function]) for _ in range(3))
    assert [each["message"] for each in third.report["direct"]] == ["its trace was skipped"]
    assert not third.report["misses"]
    assert len({re.sub(r", [\d.]+ s$", "", done.stdout) for done in (*earlier, third, direct.stock(*command))}) == 1
