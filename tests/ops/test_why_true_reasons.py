"""Where a likely reason would be a false one, and where a cure has been applied."""

import json
import re

import pytest

from ..support import Project
from .test_why_reasons import FOUR_DEVICES, line_of

pytestmark = [pytest.mark.jax, pytest.mark.oldest_and_newest]

PROGRAM = """
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
LATER = len(sys.argv) > 1
x, devices = np.ones(4, "f4"), jax.devices()
spread = NamedSharding(Mesh(np.array(devices), ("d",)), P("d"))

def summed(axis):
    def closing(v):
        return v.sum(axis)
    jax.jit(closing)(np.ones((2, 3), "f4"))
summed(0), summed(1)

class Options:
    order = [2.0, 3.0]
for _ in range(2):
    def reading(v):
        return (v * Options.order[0] + v) * Options.order[1]
    jax.jit(reading)(x)
    Options.order.reverse()

tree = {"w": np.ones(3, "f4"), "s": np.ones((), "f4"), "diverging": np.ones((), bool)}
jax.tree.map(lambda leaf: jnp.zeros((300 if LATER else 200, *leaf.shape), leaf.dtype), tree)  # TREE
for shape, dtype in [((5, 5, 5), "u1"), ((3,), "f2")] if LATER else [((3,), "f4"), ((2, 2), "i4")]:
    jnp.ones(shape, dtype)  # UNRELATED

@jax.jit
def evaluate(v):
    return v.mean()
evaluate(np.ones(48 if LATER else 32, "f4"))
evaluate(np.ones(23 if LATER else 15, "f4"))

@jax.jit
def bucketed(w, v):
    return v @ w
RATE = 0.2 if LATER else 0.1
@jax.jit
def rescaled(v):
    return v * RATE
for length in (10, 20, 30, 40):
    bucketed(np.ones((3, 16 if LATER else 8), "f4"), np.ones((length, 3), "f4"))
    rescaled(np.ones(length, "f4"))

@jax.jit
def scattered(v, places):
    return v.at[places].set(0.0) * RATE
(lambda: scattered(x, np.arange(2)))() if LATER else scattered(x, np.arange(2))

@jax.jit
def accumulated(v, places):
    return v.at[places].add(v[:2]) if LATER else v.at[places].max(v[:2])
accumulated(x, np.arange(2))

@jax.jit
def first_to_select(v):
    return jnp.where(v > 0, v, 0.5)
@jax.jit
def selecting(v):
    return jnp.where(v > 0, v, RATE)  # SELECTING
first_to_select(x), selecting(x)

def own_body(carry, item):
    return carry * RATE + item, None
jax.lax.scan(own_body, np.float32(0), x)  # SCAN

generated = {"RATE": RATE}
exec(compile("def made(v):\\n    return v * RATE", "<generated>", "exec"), generated)
def through_generated(v):
    return generated["made"](v)  # GENERATED
jax.jit(through_generated)(x)

def layered(weights, v):
    for weight in weights:
        v = jnp.tanh(v @ weight)
    return v[0]
jax.jit(layered)([np.ones(shape, "f4") for shape in [(4, 4), (4, 5), (5, 6), (6, 7)][LATER:]], x)

def looping(v):
    total = 0.0
    for index in range(len(v)):
        total = total * 0.5 + v[index]
    return total
jax.jit(looping)(np.ones(7 if LATER else 4, "f4"))

def widened(v):
    return jnp.var(v) + jax.nn.softmax(v)
jax.jit(widened)(np.ones(7 if LATER else 1, "f4"))

def recast(v):
    return (v // 2 + v % 3).mean()
jax.jit(recast)(x.astype("i4") if LATER else x)

Options.accept = 0.9 if LATER else 0.8
def sampling(v, steps):
    return v / steps + Options.accept
jax.jit(sampling, static_argnums=1)(x, 250 if LATER else 400)

small, data = np.arange(4, dtype="f4") + LATER, {"large": np.arange(8.0) + LATER}
def fitting(v):
    return (v * small).sum() + (v[0] * data["large"]).sum()  # FITTING
jax.jit(fitting)(x)

def make_helper():
    @jax.jit
    def helper(v):
        return jnp.sin(v)
    return helper
helpers = [make_helper(), make_helper()]
def numbered(v):
    return helpers[0](v) + helpers[LATER](v)
jax.jit(numbered)(x)

@jax.jit
def relax(state):
    return state * 0.5
relax(x), relax(jax.device_put(x, spread))

def moved(v):
    return v * 2
jax.jit(moved)(jax.device_put(x, devices[1 + LATER]))

def told(v):
    return v * 6
jax.jit(told, **({"in_shardings": spread} if LATER else {}))(x)

def placed(v):
    return v * 5
jax.jit(placed)(jax.device_put(x, spread) if LATER else x)

def descend(v, rate):
    return v * rate
jax.jit(descend, static_argnums=() if LATER else 1)(x, 0.1)

jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", LATER)
@custom_partitioning
def negate(v):
    return -v
negate.def_partition(
    partition=lambda mesh, args, result: (mesh, lambda v: -v, args[0].sharding, (args[0].sharding,)),
    infer_sharding_from_operands=lambda mesh, args, result: args[0].sharding,
    **({"sharding_rule": "i -> i"} if jax.__version_info__ >= (0, 6) else {}),
)
def partitioned(v):
    return negate(v)
jax.jit(partitioned)(jax.device_put(x, spread))
"""

MODELS = """
from flax import nnx
from numpyro.util import fori_collect
LATER = len(sys.argv) > 1

class Model(nnx.Module):
    def __init__(self, depth):
        self.blocks = nnx.List([nnx.Param(np.ones((8, 8), "f4")) for _ in range(depth)])
        self.head = nnx.Param(np.ones((8, 100), "f4"))
@nnx.jit
def step(model, x):
    for block in model.blocks:
        x = x @ block[...]
    return x @ model.head[...]
step(Model(2 if LATER else 3), np.ones((4, 8), "f4"))

X, y = np.arange(600, dtype="f4").reshape(200, 3) + LATER, np.arange(200, dtype="f4") + LATER
def advance(w):
    return w + (X @ w - y).sum()  # DATA
fori_collect(0, 2, advance, np.ones(3, "f4"), progbar=False)
"""

NOTEBOOK = """
from IPython.core.interactiveshell import InteractiveShell
import jaxcache_cli
jaxcache_cli.install()
shell = InteractiveShell.instance(user_ns=dict(jax=jax, np=np))
def cell(text):
    shell.run_cell(text, store_history=True).raise_error()
for operation in ("tanh", "sin"):
    cell(f"@jax.jit\\ndef step(x):\\n    return jax.lax.{operation}(x)\\ny = step(np.ones(4, 'f4'))")
first = jaxcache_cli.why()
cell("y = step(np.ones(6, 'f4')), jax.jit(lambda x: x + 1)(np.ones(6, 'f4'))")
reports = [first, jaxcache_cli.why("step", new=True), *(jaxcache_cli.why(new=new) for new in (True, True, False))]
print(json.dumps([list(map(repr, reports)), [row.source for row in jaxcache_cli.profile().functions]]))
"""


@pytest.fixture(scope="module")
def twice(python, tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("twice"), python)
    project.env["XLA_FLAGS"] = FOUR_DEVICES
    project.program(PROGRAM)
    project.first, project.later = project.hooked(), project.hooked("main.py", "later")
    return project


def causes_at(project, done, mark):
    source = f"main.py:{line_of(project, mark)}"
    return sorted(miss["cause"] for miss in done.report["misses"] if miss["source"] == source)


def changed(done, function):
    return [miss for miss in done.report["misses"] if miss["function"] == function and miss["nearest"]]


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        ("layered", "weights has 3 arrays, not 4; it no longer takes what was weights[0]"),
        ("looping", "v changed from f32[4] to f32[7]"),
        ("widened", "v changed from f32[1] to f32[7]"),
        ("recast", "v changed from f32[4] to s32[4]"),
    ],
)
def test_what_only_follows_is_no_cause(twice, function, cause):
    assert twice.later.miss(function)["cause"] == cause


def test_a_static_count_hides_no_constant_and_its_own_is_no_other_change(twice):
    static, constant = twice.later.miss("sampling")["cause"].split("; ")
    assert static == "the static argument steps changed from 400 to 250" and constant.endswith("from 0.8 to 0.9")


def test_each_call_is_compared_with_its_own_past(twice):
    causes = sorted(miss["cause"] for miss in changed(twice.later, "evaluate"))
    assert causes == ["v changed from f32[15] to f32[23]", "v changed from f32[32] to f32[48]"]


def test_one_change_explains_every_shapes_miss_and_no_cached_shape_is_blamed(twice):
    assert [miss["cause"] for miss in changed(twice.later, "bucketed")] == ["w changed from f32[3,8] to f32[3,16]"] * 4
    assert [miss["reason"] for miss in changed(twice.later, "rescaled")] == ["constant"] * 4


def test_locations_are_no_change_and_operations_go_by_their_names(twice):
    assert f"used at main.py:{line_of(twice, 'SELECTING')} changed" in twice.later.miss("selecting")["cause"]
    assert re.fullmatch(r"the constant RATE .* changed from 0.1 to 0.2", twice.later.miss("scattered")["cause"])
    assert twice.later.miss("accumulated")["cause"].endswith(": `maximum` became `add`")
    messages = [change["message"] for miss in twice.later.report["misses"] for change in miss["changes"]]
    assert [message for message in messages if re.search(r"#loc|%\w|tensor<|stablehlo", message)] == []


def test_the_users_own_value_is_no_librarys_and_generated_code_gives_way(twice):
    [scan] = [miss for miss in twice.later.report["misses"] if miss["source"] == f"main.py:{line_of(twice, 'SCAN')}"]
    assert "library" not in scan["message"] and "jit the caller and pass it" in scan["remedy"]
    assert f"used at main.py:{line_of(twice, 'GENERATED')} changed" in twice.later.miss("through_generated")["cause"]


def test_the_operations_of_one_line_are_paired_by_what_stayed(twice):
    assert set(causes_at(twice, twice.first, "TREE")) == {"not seen before"}
    assert causes_at(twice, twice.later, "TREE") == [
        "its result changed from f32[200,3] to f32[300,3]",
        "its result changed from f32[200] to f32[300]",
        "its result changed from pred[200] to pred[300]",
    ]
    causes = causes_at(twice, twice.later, "UNRELATED")
    assert [cause for cause in causes if "changed from" in cause] == ["its result changed from f32[3] to f16[3]"]
    assert any("nothing like u8[5,5,5], so what changed cannot be said" in cause for cause in causes)


def test_a_closed_over_value_is_named_and_one_process_has_one_hash_seed(twice):
    [miss] = changed(twice.first, "closing")
    assert miss["cause"].startswith("the closed-over axis changed from 0 to 1; the program changed at")
    [miss] = changed(twice.first, "reading")
    assert "source did not change" in miss["message"] and "PYTHONHASHSEED" not in miss["message"]


def test_each_constant_is_named_with_its_line(twice):
    if twice.python.at_least("0.12.1") and not changed(twice.later, "fitting"):
        pytest.skip("this JAX passes closed-over arrays as arguments")
    cause, line = twice.later.miss("fitting")["cause"], line_of(twice, "FITTING")
    assert f"the constant small (f32[4]) used at main.py:{line} changed" in cause
    assert f"the constant data['large'] (f32[8]) used at main.py:{line} changed" in cause


def test_helpers_that_differ_only_in_their_numbers(twice):
    assert "differ only in the numbering of their helper functions" in twice.later.miss("numbered")["cause"]


def test_a_committed_argument_is_told_from_a_sharding_that_jit_was_given(twice):
    [miss] = changed(twice.first, "relax")
    assert miss["cause"].startswith("state went from uncommitted to committed") and "device_put" in miss["remedy"]
    assert twice.later.miss("told")["cause"].startswith("the sharding of v changed from unspecified to ")


def test_a_function_that_moved(twice):
    if twice.python.at_least("0.12.2"):
        assert changed(twice.later, "moved") == [], "this JAX has one key for every device"
        return
    miss = twice.later.miss("moved")
    assert miss["cause"] == "it moved from device 1 to device 2" and "jax.device_put" in miss["remedy"]


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        ("placed", "v went from uncommitted to committed"),
        ("descend", "rate is no longer static"),
        ("partitioned", "jax_remove_custom_partitioning_ptr_from_cache_key was turned on"),
    ],
)
def test_a_cure_that_was_applied_is_not_advised(twice, function, cause):
    miss = twice.later.miss(function)
    assert miss["cause"].startswith(cause) and miss["remedy"] == "The next run will hit."
    assert [change["remedy"] for change in miss["changes"] if not change["side_effect"]] == [None]


def test_the_next_run_does_hit(twice):
    assert twice.hooked("main.py", "later").report["misses"] == []


def test_nnxs_paths_and_numpyros_data(with_models):
    with_models.hooked(with_models.program(MODELS))
    done = with_models.hooked("main.py", "later")
    assert done.miss("step")["cause"] == "it no longer takes model.blocks[2]"
    [miss] = [miss for miss in done.report["misses"] if miss["reason"] == "constant"]
    line = line_of(with_models, "DATA")
    assert re.findall(rf"the constant (\w) \S+ used at main.py:{line} changed", miss["cause"]) == ["X", "y"]
    assert "MCMC" not in miss["remedy"], "this program has none"


KERNELS = """
import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu
from jaxlib.cpu import _lapack
# Each is lowered for its device, and never runs. A stand-in lets the CPU compile it.
for name, version in [("mosaic_gpu_v2", 1), ("tpu_custom_call", 0)]:
    jax.ffi.register_ffi_target(name, _lapack.registrations()["lapack_sgetrf_ffi"], "cpu", version)
def kernel(x, out):
    out[...] = x[...] + 1.0
def on_gpu(x):
    return mosaic_gpu.kernel(kernel, out_type=x)(x)
def on_tpu(x):
    return pl.pallas_call(kernel, out_shape=jax.ShapeDtypeStruct(x.shape, x.dtype))(x)
for step, platform in [(on_gpu, "cuda"), (on_tpu, "tpu")]:
    jax.jit(step).trace(jax.ShapeDtypeStruct((128, 128), "float32")).lower(lowering_platforms=(platform,)).compile()
"""


def test_a_kernel_that_moved_is_told_from_one_that_changed(on_release):
    if not on_release.python.at_least("0.12.2"):
        pytest.skip("the kernels are written for a later Pallas")
    found = []
    for text in (KERNELS, "# moved" + KERNELS.replace("\n", "\n\n"), KERNELS.replace("+ 1.0", "* 3.0")):
        misses = on_release.hooked(on_release.write("main.py", text)).report["misses"]
        found.append({miss["function"]: (miss["reason"], re.sub(r"\d+", "N", miss["cause"])) for miss in misses})
    moved = "only the source locations inside the Pallas kernel at main.py:N moved, and JAX hashes those"
    assert found[1]["on_gpu"] == ("kernel-location", moved) == found[1].get("on_tpu", found[1]["on_gpu"])
    assert set(found[2].values()) == {("program", "the code of the Pallas kernel at main.py:N changed")}
    assert found[2].keys() == {"on_gpu", "on_tpu"}


def test_a_notebook_has_cells_and_can_see_only_what_is_new(project):
    (first, one, new, none, again), sources = json.loads(project.stock(project.program(NOTEBOOK)).printed[-1])
    assert re.search(r"step \(In\[2\], line 1\), .*: the program changed at In\[2\], line 3: `tanh", first)
    assert "1 miss" in one and "2 misses" in new and "x changed from f32[4] to f32[6]" in new and "tanh" not in new
    assert "0 hits, 0 misses" in none and "4 misses" in again
    assert ("why(new=True)" in first, "why(new=True)" in again) == (False, True)
    assert sorted(sources) == ["In[1], line 1", "In[2], line 1", "In[3], line 1"]
