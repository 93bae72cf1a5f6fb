"""A new length is blamed for all that follows from it, and hides nothing else."""

import re

import pytest

from ..support import Project

pytestmark = [pytest.mark.jax, pytest.mark.oldest_and_newest]

PROGRAM = """
import dataclasses
LATER = len(sys.argv) > 1
x = np.ones((48 if LATER else 32, 8), "f4")
def run(function, *more, **options):
    jax.jit(function, **options)(x, *more)
def option(first, later):
    "Reaches the program with no variable that could be named."
    return later if LATER else first

@run
def contracted(v):
    return jnp.einsum("ab,cb,cd->ad", v, v, v)
@run
def scanned(v):
    return jax.lax.associative_scan(jnp.add, v)
@run
def batched(v):
    return jax.lax.map(jnp.sin, v, batch_size=5)
@run
def scaled(v):
    return v.sum() / np.log(len(v)) + v.mean() / len(v) ** 0.5
@run
def halved(v):
    return v[: len(v) // 2].sum() + v[1:].sum()
SEED = int(LATER)
@run
def printing(v):
    print("seed", SEED)
    return v + 1

@run
def top(v):
    return jax.lax.top_k(v, option(2, 5))[0]
@run
def sliced(v):
    return v[:, : option(3, 6)]
@run
def precise(v):
    return jnp.dot(v, v.T, precision=option("default", "highest"))
@run
def joined(v):
    return jnp.concatenate([v, v], axis=option(0, 1))
@run
def turned(v):
    return jnp.sin(v.T if option(False, True) else v)
@run
def cast(v):
    return v.astype(option("f4", "i4")) * 2
@run
def faster(v):
    return v.sum(0) * option(0.002, 0.003)

def narrow(v):
    return v.max(option(0, 1))
jax.jit(narrow)(np.ones((7, option(3, 6)), "f4"))

def longer(v, factors):
    for factor in factors:
        v = v * factor
    return option(jnp.max, jnp.min)(v, 1)
run(longer, [np.float32(2)] * option(1, 2))

@dataclasses.dataclass
class Layer:
    w: object
    slope: float
jax.tree_util.register_dataclass(Layer, ["w"], ["slope"])
def sloped(v, layer):
    return v * layer.w * layer.slope
run(sloped, Layer(np.float32(1), option(0.25, 0.5)))

def helper(v):
    return jnp.sin(v)
def steered(v, mode):
    return helper(v) if mode else v
jax.jit(steered, static_argnums=1)(np.ones(3, "f4"), option("a", "b"))
"""
RESIZED = "v changed from f32[32,8] to f32[48,8]"


@pytest.fixture(scope="module")
def later(python, tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("lengths"), python)
    project.hooked(project.program(PROGRAM))
    return project.hooked(project.program(PROGRAM.replace("return jnp.sin(v)\n", "return jnp.cos(v)\n")), "later")


@pytest.mark.parametrize("function", ["contracted", "scanned", "batched", "scaled", "halved", "printing"])
def test_what_follows_from_a_length_is_no_other_change(later, function):
    assert later.miss(function)["cause"] == RESIZED


@pytest.mark.parametrize(
    ("function", "change"),
    [
        ("top", r"the program changed at .*k = 2.*k = 5"),
        ("sliced", r"the program changed at .*0:3.*0:6"),
        ("precise", r"the program changed at .*dot_general"),
        ("joined", r"the program changed at .*dim = 0.*dim = 1"),
        ("turned", r"the program changed at .*transpose"),
        ("cast", r"the program changed at .*convert"),
        ("faster", r"a constant .* changed from 0.002 to 0.003"),
        ("sloped", r"layer.slope .*changed from 0.25 to 0.5"),
    ],
)
def test_a_length_hides_no_other_change(later, function, change):
    resized, other = later.miss(function)["cause"].split("; ", 1)
    assert resized == RESIZED and re.search(change, other), other


def test_an_axis_never_follows_from_a_length(later):
    assert re.search(r"f32.7,6.; the program changed at .*reduce", later.miss("narrow")["cause"])


def test_a_line_that_a_new_argument_brings_is_not_blamed_for_its_neighbours_edit(later):
    cause = later.miss("longer")["cause"]
    assert re.search(r"maximum.*` became `.*minimum", cause) and "multiply" not in cause


def test_a_static_argument_hides_no_edit_of_a_helper(later):
    static, edit = later.miss("steered")["cause"].split("; ")
    assert "static argument mode" in static and re.search("`sine.* became `cosine", edit)
