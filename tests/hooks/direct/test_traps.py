"""Only run-time state differs between the runs of a trap, and each run must give what stock JAX does."""

import pytest

from .traps import cases_of, check, traps_of

pytestmark = pytest.mark.jax

OF_JAX = ("values", "arguments", "patches", "history", "results", "staged")
OF_PYTHON = ("loading", "names", "outside", "libraries", "effects", "impurity", "sets", "reads", "fills", "output")


class TestWhatJaxIsGiven:
    runs = traps_of(OF_JAX)

    @pytest.mark.parametrize("case", cases_of(*OF_JAX))
    def test_trap(self, runs, case):
        check(case, *runs)


class TestWhatPythonDoes:
    runs = traps_of(OF_PYTHON)

    @pytest.mark.parametrize("case", cases_of(*OF_PYTHON))
    def test_trap(self, runs, case):
        check(case, *runs)
