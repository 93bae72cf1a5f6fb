"""Whether a definition is followed through an edit of its file. `@` marks the line that JAX would name."""

import textwrap

import pytest

from jaxcache_cli.explainer.function_identity import same_function
from jaxcache_cli.hooks.capture.origin import describe_function

STEP = "def step(x):  # @\n    return x * 2\n"
EDITED = STEP.replace("2", "30")
LAMBDA = "loss = jit(lambda x: x * 2)  # @\n"


def unmarked(text):
    return text.replace("  # @", "")


def within(function, text):
    return f"def {function}():\n{textwrap.indent(text, '    ')}"


def described(path, text):
    """A header for the marked definition, and its siblings."""
    path.parent.mkdir(exist_ok=True)
    path.write_text(unmarked(text))
    [(number, line)] = [(number, line) for number, line in enumerate(text.splitlines(), 1) if "# @" in line]
    name = "<lambda>" if "lambda" in line else "step"
    origin, siblings = describe_function(f"{name} at {path}:{number}", name, None, None)
    return {"digests": {"computation": text + str(path)}, "function": origin}, siblings


@pytest.mark.parametrize(
    ("before", "after", "is_same"),
    [
        pytest.param(STEP, EDITED, True, id="its body is edited"),
        pytest.param(STEP, "import os\n\n" + STEP, True, id="it moves down"),
        pytest.param(STEP, "import os\n\n" + EDITED, True, id="it moves and is edited"),
        pytest.param(STEP, "@jit  # @\n" + unmarked(EDITED), True, id="it gains a decorator"),
        pytest.param(STEP, unmarked(STEP) + EDITED, False, id="a namesake is added after it"),
        pytest.param(STEP, EDITED + unmarked(STEP), False, id="a namesake is added before it"),
        pytest.param(STEP + unmarked(EDITED), unmarked(STEP) + EDITED, False, id="the other of two"),
        pytest.param(within("sgd", STEP), within("sgd", EDITED), True, id="edited inside a function"),
        pytest.param(within("sgd", STEP), within("adam", STEP), False, id="inside another function"),
        pytest.param(LAMBDA, "import os\n" + LAMBDA.replace("2", "30"), True, id="a lambda keeps its variable"),
        pytest.param(LAMBDA, LAMBDA.replace("2", "30").replace("loss", "cost"), False, id="a lambda has another"),
    ],
)
def test_one_file(tmp_path, before, after, is_same):
    earlier, _ = described(tmp_path / "main.py", before)
    assert same_function(*described(tmp_path / "main.py", after), earlier) == is_same


@pytest.mark.parametrize(
    ("name", "text", "is_same"),
    [("checkout/main.py", STEP, True), ("checkout/main.py", EDITED, False), ("other.py", STEP, False)],
)
def test_in_another_file_only_the_same_text_under_the_same_name_counts(tmp_path, name, text, is_same):
    earlier, _ = described(tmp_path / "main.py", STEP)
    assert same_function(*described(tmp_path / name, text), earlier) == is_same


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("step at <ipython-input-3-abc>:1", {"kind": "cell", "name": "step"}),
        ("step at /tmp/ipykernel_12/345.py:1", {"kind": "cell", "name": "step"}),
        ("step at <string>:4", {"kind": "no-source", "line": 4}),
        (
            "update at /venv/site-packages/optax/base.py:7",
            {"kind": "library", "package": "optax", "file": "optax/base.py"},
        ),
        ("<lambda> at /venv/site-packages/optax/base.py:7", {"kind": "library", "name": "fallback"}),
        (None, {"kind": "library", "package": "jax", "name": "fallback"}),
    ],
)
def test_the_kind_of_place(source, expected):
    origin, _ = describe_function(source, "fallback", None, None)
    assert origin.items() >= expected.items()
