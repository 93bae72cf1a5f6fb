import shutil

import pytest

from jaxcache_cli import JaxCacheError
from jaxcache_cli.keys.record import Record
from jaxcache_cli.ops.warm.jobs import WarmJob, run_jobs
from jaxcache_cli.ops.warm.spec import read_spec
from jaxcache_cli.store.local import LocalEntryStore
from jaxcache_cli.store.parallel import no_progress

from ...support import Project, make_key

MODEL = """
import functools, os
import jax, jax.numpy as jnp, numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

def train_step(params, batch, rate, key, *, mode, scale):
    noise = jax.random.normal(key, ()) if mode == "train" else 0
    return {"w": params["w"] - rate * batch.sum() * scale + noise, "b": params["b"]}

@functools.partial(jax.jit, static_argnames=["axes", "name"])
def reduce(x, axes, name):
    return x.sum(axes) + len(name)

def serve(x):
    return x @ x.T

def serve_inputs():
    sharding = NamedSharding(Mesh(np.array(jax.devices()).reshape(2, 2), ("data", "model")), P("data", "model"))
    yield (jax.ShapeDtypeStruct((4, 4), "f4", sharding=sharding),), {}

class Layer:
    @functools.partial(jax.jit, static_argnums=(0, 2))
    def apply(self, x, mode):
        return x * len(mode)

layer, summed = Layer(), functools.partial(reduce, name="bound")

def raises(x):
    raise ValueError("no such layer")

def crashes(x):
    os.abort()

def chatty(x):
    jax.debug.print("{}", x)
    return x + 1
"""
SPEC = """
[env]
XLA_FLAGS = "--xla_force_host_platform_device_count=4"
[config]
jax_enable_x64 = true

[[function]]
target = "model:train_step"
donate_argnums = [0]
static_argnames = ["mode"]
args = [{ w = "float32[16, 8]", b = "F32[8]" }, "f32[{batch},16]", 0.1, "key[]"]
kwargs = { mode = "train", scale = 2 }
matrix = { batch = [8, 16] }

[[function]]
target = "model:reduce"
args = ["f64[2,3]", [0, 1], "f32[not a shape]"]

[[function]]
target = "model:serve"
inputs = "model:serve_inputs"

[[function]]
target = "model:layer.apply"
args = ["f32[2]", "eval"]

[[function]]
target = "model:summed"
args = ["f32[2]", 0]

[[command]]
run = ["python", "-c", "import jax; jax.random.key(0)"]
"""
REAL_CALLS = """
import model
key = jax.random.key(0)
step = jax.jit(model.train_step, donate_argnums=0, static_argnames="mode")
for batch in (8, 16):
    params = {"b": np.ones(8, "f4"), "w": np.ones((16, 8), "f4")}
    step(params, np.ones((batch, 16), "f4"), 0.5, key, mode="train", scale=3)
model.reduce(np.ones((2, 3)), (0, 1), "f32[not a shape]")
model.layer.apply(np.ones(2, "f4"), "eval"), model.summed(np.ones(2, "f4"), 0)
[(abstract,), _], = model.serve_inputs()
jax.jit(model.serve)(jax.device_put(np.ones((4, 4), "f4"), abstract.sharding))
"""
REAL_ENV = {"XLA_FLAGS": "--xla_force_host_platform_device_count=4", "JAX_ENABLE_X64": 1}


@pytest.fixture(scope="module")
def warmed(python, tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("warmed"), python)
    project.write("model.py", MODEL)
    project.write("jaxcache.toml", SPEC)
    project.result = project.json("warm", "-j2", "--python", python.path, env={"GITHUB_STEP_SUMMARY": "summary.md"})
    project.cli("pack", "-o", "full.tar")
    project.cli("pack", "-o", "recipes.tar", "--recipes-only")
    return project


def elsewhere(tmp_path, python):
    project = Project(tmp_path, python)
    project.write("model.py", MODEL)
    project.program(REAL_CALLS)
    return project


def all_hit(project, env=None):
    hits, requests = project.stock(env=REAL_ENV | (env or {})).score
    return hits == requests == len(project.stored()) >= 5


@pytest.mark.jax
def test_a_warmed_key_is_the_key_of_the_real_call(warmed):
    assert (warmed.result["compiled"], warmed.result["failed"]) == (len(warmed.stored()), [])
    assert "4 x cpu" in warmed.result["devices"] and "compiled in" in (warmed.root / "summary.md").read_text()
    warmed.program(REAL_CALLS)
    assert all_hit(warmed)


@pytest.mark.jax
@pytest.mark.parametrize("codec", ["zstd", "zlib"])
@pytest.mark.parametrize(
    "command", [["unpack", "full.tar"], ["warm", "--from", "recipes.tar"]], ids=["unpack", "replay"]
)
def test_a_bundle_gives_stock_jax_every_hit_at_another_path(warmed, tmp_path, command, codec):
    project = elsewhere(tmp_path, warmed.python)
    shutil.copy(warmed.root / command[-1], project.root)
    env = project.python.with_package("zstandard") if codec == "zstd" else project.without("zstandard")
    python = project.python_with(env)
    result = project.json(*command, "--python", python)
    assert not result["skipped"] and result["python"] == python
    assert {row["codec"] for row in project.json("ls")["entries"]} == {codec} and all_hit(project, env)
    explained = project.json("explain", "reduce")
    assert explained["key_verified"] and "reduce (model.py:" in explained["components"][0]["summary"]


@pytest.mark.jax
def test_check_compiles_nothing_and_failures_do_not_stop_the_rest(project):
    project.write("model.py", MODEL)
    items = "".join(
        f'[[function]]\ntarget = "model:{name}"\nargs = ["f32[2,2]"]\n'
        for name in ("raises", "crashes", "serve", "chatty")
    )
    project.write("good.toml", items[items.index('[[function]]\ntarget = "model:serve"') :])
    project.write(
        "bad.toml", items + '[[command]]\nrun = ["sh", "-c", "echo sorry; exit 3"]\n[[command]]\nrun=["nope"]'
    )
    stores_callbacks = project.python.at_least("0.11.0")
    assert len(project.json("warm", "good.toml", "--check", status=1)["missing"]) == 1 + stores_callbacks
    assert "has only cpu" in project.fails("warm", "good.toml", "--require-platform", "gpu")
    assert not project.cache.exists()
    result = project.json("warm", "bad.toml", "--require-platform", "cpu", status=2)
    assert (result["compiled"], len(result["skipped"])) == (1 + stores_callbacks, 1 - stores_callbacks)
    for failure, words in zip(
        result["failed"], ["no such layer", "crashed", "status 3: sorry", "cannot run nope"], strict=True
    ):
        assert words in failure["reason"]
    assert project.json("warm", "good.toml", "--check")["cached"] == result["compiled"]


@pytest.mark.jax
def test_exported_artifacts_with_fixed_and_symbolic_shapes(project):
    exporting = """
        from jax import export
        for name, shape in (("fixed", (3, 16)), ("symbolic", export.symbolic_shape("b, 16"))):
            exported = export.export(jax.jit(jnp.tanh))(jax.ShapeDtypeStruct(shape, "f4"))
            open(f"{name}.bin", "wb").write(exported.serialize())
    """
    project.stock(project.program(exporting, "exporting.py"))
    spec = '[[exported]]\npath = "fixed.bin"\n[[exported]]\npath = "symbolic.bin"\n'
    assert "exported 2 (symbolic.bin), args: needed" in project.fails("warm", project.write("bad.toml", spec))
    project.write("jaxcache.toml", spec + 'args = ["f32[{batch},16]"]\nmatrix = { batch = [1, 8] }')
    project.write("given.py", "import numpy\ndef inputs(): yield (numpy.ones((5, 16), 'f4'),), {}")
    with (project.root / "jaxcache.toml").open("a") as file:
        file.write('\n[[exported]]\npath = "symbolic.bin"\ninputs = "given:inputs"')
    assert project.json("warm")["compiled"] == 4
    calling = """
        from jax import export
        for name, batch in (("fixed", 3), ("symbolic", 1), ("symbolic", 5), ("symbolic", 8)):
            jax.jit(export.deserialize(bytearray(open(f"{name}.bin", "rb").read())).call)(np.ones((batch, 16), "f4"))
    """
    assert project.stock(project.program(calling)).score == (4, 4)


SHARDED = """
import jax, numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
rows = NamedSharding(Mesh(np.array(jax.devices()), "data"), PartitionSpec("data"))
x = jax.device_put(np.ones((4, 16), "f4"), rows)
def inputs():
    yield (x,), {}
"""


@pytest.mark.jax
def test_a_sharded_exported_is_warmed_through_inputs(project):
    project.env["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"
    project.write("sharded.py", SHARDED)
    before = "from sharded import x\nfrom jax import export\n"
    project.program(before + "open('f.bin', 'wb').write(export.export(jax.jit(jnp.tanh))(x).serialize())")
    project.stock()
    spec = '[[exported]]\npath = "f.bin"\n'
    assert "inputs: needed to give shardings" in project.fails("warm", project.write("bad.toml", spec))
    assert project.json("warm", project.write("good.toml", spec + 'inputs = "sharded:inputs"'))["compiled"] == 1
    project.program(before + "jax.jit(export.deserialize(bytearray(open('f.bin', 'rb').read())).call)(x)")
    assert project.stock().score == (1, 1)


@pytest.mark.jax
def test_mistakes_that_take_jax_to_find_come_before_any_compiling(project):
    project.write("model.py", MODEL)
    mistakes = {
        'target = "model:serv"': "target: model has no 'serv'",
        'target = "model:os"': "not a function",
        'target = "model:serve"\nargs = ["f33[2]"]': "args[0]: 'f33[2]' has the unknown dtype",
        'target = "model:serve"\nargs = [{ w = "f32[{n}]" }]': "args[0].w: 'f32[{n}]' has the dimension",
        'target = "model:serve"\nargs = ["f32[-1]"]': "the dimension '-1'",
        'target = "model:serve"\nargs = ["train"]': "only as a static argument",
        'target = "model:serve"\nargs = []': "args: missing a required argument: 'x'",
        'target = "model:serve"\nkwargs = { y = 1 }': "kwargs: got an unexpected keyword argument 'y'",
        'target = "model:serve"\nstatic_argnames = ["mode"]': "static_argnames: ",
        'target = "model:reduce"\ndonate_argnums = 0': "donate_argnums: the target is jitted already",
        'target = "modle:serve"': "there is no module 'modle'",
    }
    good = 'target = "model:serve"\nargs = ["f32[2,2]"]'
    project.write("jaxcache.toml", "".join(f"[[function]]\n{item}\n" for item in [good, *mistakes]))
    message = project.fails("warm")
    for number, words in enumerate(mistakes.values(), 2):
        assert words in message.partition(f"function {number} (")[2].partition(f"function {number + 1} (")[0]
    project.write("jaxcache.toml", f"[config]\njax_enable_x65 = true\n[[function]]\n{good}")
    assert "[config], jax_enable_x65" in project.fails("warm") and not project.cache.exists()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[[function]\n", "not valid TOML"),
        ("[env]\nA =\xa01", "a no-break space"),
        ("[[functions]]\n", "functions: unknown key. Did you mean function?"),
        ("[function]\ntarget = 'm:f'", "two brackets"),
        ("[[function]]\nargs = []", "function 1, target: missing"),
        ("[[function]]\ntarget = 'model.f'", 'not like "module:function"'),
        ("[[function]]\ntarget = 'm:f'\nkwarg = {}", "function 1 (m:f), kwarg: unknown key. Did you mean kwargs?"),
        ("[[function]]\ntarget = 'm:f'\nargs = 'f32[2]'", "args: must be an array"),
        ("[[function]]\ntarget = 'm:f'\nargs = [2026-01-01]", "args[0]: a date"),
        ("[[function]]\ntarget = 'm:f'\nstatic_argnums = ['a']", "static_argnums: must be an array of numbers"),
        ("[[function]]\ntarget = 'm:f'\ninputs = 'm:g'\nargs = []", "args: cannot be given together"),
        ("[[function]]\ntarget = 'm:f'\nmatrix = { n = [] }", "matrix.n: must be an array"),
        (
            "[[function]]\ntarget = 'm:f'\nargs = ['f32[{m}]']\nmatrix = { n = [1] }",
            "{n} is in no argument, though {m} is",
        ),
        ("[[exported]]\npath = 'missing.bin'", "exported 1 (missing.bin), path: cannot read"),
        ("[[exported]]\npath = 'spec.toml'", "is not a serialized"),
        ("[[command]]\nrun = 'python x.py'", "run: must be an array of strings"),
        ("[env]\nXLA_FLAGS = ['a']", "[env], XLA_FLAGS"),
        ("[env]\n'A B' = 1", "[env], A B: must be a plain name"),
        ('[env]\nA = "\\u0000"', "[env], A: must be a plain name"),
        ("env = 1", "env: must be a table, not 1"),
        ("[[command]]\nrun = []", "run: must be an array of strings"),
        ("[[command]]", "command 1, run: missing"),
        ("[[function]]\ntarget = 1", "target: must be a string, not 1"),
        ("[[function]]\ntarget = 'm:f'\ndonate_argnums = [true]", "donate_argnums: must be an array of numbers"),
    ],
)
def test_mistakes_name_the_item_and_the_field(project, text, words):
    with pytest.raises(JaxCacheError) as raised:
        read_spec(str(project.root / project.write("spec.toml", text)))
    assert words in str(raised.value)


def test_a_spec_saved_on_windows(project):
    path = project.root / project.write("spec.toml", SPEC)
    plain = read_spec(str(path))
    path.write_bytes(SPEC.replace("\n", "\r\n").encode("utf-8-sig"))
    assert read_spec(str(path)) == plain and [case["label"] for case in plain.items[0].cases] == ["batch=8", "batch=16"]


@pytest.mark.parametrize(
    ("encoding", "words"),
    [("utf-16", "not UTF-8 at line 1"), ("utf-16-le", "UTF-16"), ("cp1252", "not UTF-8 at line 2")],
)
def test_a_spec_in_another_encoding_is_refused(tmp_path, encoding, words):
    path = tmp_path / "spec.toml"
    path.write_text('[env]\nCITY = "Zürich"' if encoding == "cp1252" else SPEC, encoding=encoding)
    with pytest.raises(JaxCacheError, match=f"{words}.* Save it as UTF-8"):
        read_spec(str(path))


@pytest.mark.parametrize("processes", [1, 2])
def test_a_jobs_index_error_is_raised(processes):
    jobs = [WarmJob("good", None, {}, lambda _: [1]), WarmJob("bad", None, {}, lambda _: [][0])] * 3
    with pytest.raises(IndexError):
        run_jobs(jobs, "python", None, processes, no_progress)


def test_jobs_share_a_worker_only_within_a_group_and_come_back_in_order():
    jobs = [WarmJob("", group, {}, lambda worker, group=group: [group, worker]) for group in "aba"]
    first, second, third = (done.results for done in run_jobs(jobs, "python", None, 1, no_progress))
    assert first == third and (first[0], second[0]) == ("a", "b") and first[1] is not second[1]


WITH_CALLBACK = """
import model
print(jax.jit(model.chatty)(1.0), jax.jit(jnp.linalg.cholesky)(np.eye(2, dtype="f4") * 4)[0, 0])
"""


@pytest.mark.jax
def test_a_replayed_cache_never_breaks_a_program_with_callbacks(on_release):
    on_release.write("model.py", MODEL)
    on_release.program(WITH_CALLBACK)
    first = on_release.hooked(env={"JAX_COMPILATION_CACHE_DIR": "first"})
    result = on_release.json("warm", "--from", "first", "--python", on_release.python.path)
    assert result["failed"] == [] and result["compiled"] + len(result["skipped"]) == len(
        on_release.stored(on_release.root / "first")
    )
    assert on_release.stock().printed == first.printed


@pytest.mark.jax
def test_what_cannot_be_replayed_is_skipped_with_its_reason(project):
    capture = """
        from jaxcache_cli.hooks.capture import record as capture
        from jaxcache_cli.hooks.jax import executables, patches
        def partitioned(x):
            return jax.ffi.ffi_call("CustomSPMDPartitioning", x)(x)
        def foreign(x):
            return jax.ffi.ffi_call("not_registered", x)(x)
        def describe(call, key):
            return capture.begin_record(call, key, dict(time=0, first=0, run=None, process=None, rank=0))()
        for function in (partitioned, foreign, jnp.sin):
            ask = executables.compile_afresh(jax.jit(function).lower(1.0))
            record = patches.patches.preview(ask, describe)
            open(function.__name__ + ".record", "wb").write(record.encode())
    """
    project.stock(project.program(capture))
    records = {path.stem: Record.decode(path.read_bytes()) for path in project.root.glob("*.record")}
    sine = records["sin"]
    with_callback = sine.with_components(sine.key, sine.components)
    with_callback.facts["callbacks"] = 1
    cases = {
        "custom partitioning": records["partitioned"],
        "FFI target": records["foreign"],
        "from jaxlib 0.0.1": sine.with_header(jaxlib="0.0.1"),
        "platform tpu": sine.with_header(platform="tpu"),
        "lacks the module": sine.without("module"),
        "no record": None,
    }
    if not project.python.at_least("0.11.2"):
        cases["crashes the program"] = with_callback.with_components(sine.key, sine.components)
    source = LocalEntryStore(str(project.root / "source"))
    for words, record in cases.items():
        source.put(key := make_key("jit_f", words), b"", record and record.with_header(key=key))
    result = project.json("warm", "--from", "source")
    reasons = {row["key"]: row["reason"] for row in result["skipped"]}
    assert all(words in reasons[make_key("jit_f", words)] for words in cases) and project.stored() == []


@pytest.mark.jax
def test_the_fingerprint_follows_the_environments_part_of_the_key(project):
    def fingerprint(*arguments, **env):
        return project.cli("fingerprint", *arguments, env=env).stdout

    plain = fingerprint()
    assert plain == fingerprint(
        "-d", "other", JAX_ENABLE_X64=1, PYTHONHASHSEED=5, JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS=9
    )
    project.write("spec.toml", '[env]\nXLA_FLAGS = "--xla_cpu_enable_fast_math=true"')
    flagged = fingerprint("spec.toml")
    assert flagged == fingerprint(XLA_FLAGS="--xla_cpu_enable_fast_math=true")
    lacking = project.python_with(project.without("zstandard"))
    others = [fingerprint(XLA_FLAGS="--xla_force_host_platform_device_count=2"), fingerprint("--python", lacking)]
    assert len({plain, flagged, *others}) == 4 and len(plain) < 50
    assert "has no JAX" in project.fails("fingerprint", "--python", "false")


@pytest.mark.jax
def test_a_check_that_could_check_nothing_is_an_error(project):
    project.write("jaxcache.toml", '[[command]]\nrun = ["true"]')
    assert "has only commands" in project.fails("warm", "--check")
    project.add()
    assert "nothing to check" in project.fails("warm", "--from", "cache", "--dir", "other", "--check")


@pytest.mark.jax
def test_a_specs_config_holds_when_its_folder_is_already_on_the_path(project):
    project.write("model.py", "def double(x):\n    return x * 2")
    spec = '[config]\njax_enable_x64 = true\n[[function]]\ntarget = "model:double"\nargs = ["f64[4]"]'
    project.cli("warm", project.write("jaxcache.toml", spec), env={"PYTHONPATH": project.root})
    assert project.json("inspect", "double")["parameters"][0]["dtype"] in ("f64", "float64")


@pytest.mark.jax
def test_replay_keeps_repeated_flags_and_later_devices(on_release):
    project = on_release
    flags = "--xla_cpu_enable_fast_math=true --xla_force_host_platform_device_count=3 --xla_cpu_enable_fast_math=false"
    project.program("print(jax.jit(lambda x: x * 3)(jax.device_put(np.ones(2), jax.devices()[2])).devices())")
    first = project.hooked(env={"XLA_FLAGS": flags}, flags=["--dir", "first"])
    assert project.json("warm", "--from", "first", "--python", project.python.path)["compiled"] == 1
    stock = project.stock(env={"XLA_FLAGS": flags})
    assert (stock.score, stock.printed) == ((1, 1), first.printed)


@pytest.mark.parametrize(
    ("text", "field"),
    [('[env]\nCITY = "Zürich"', "[env], CITY"), ('[config]\njax_a = "ü"', "[config], jax_a"), ("", "run")],
)
def test_text_that_the_locale_cannot_pass_to_a_program_is_named(project, text, field):
    spec = f'{text}\n[[command]]\nrun = ["echo", "{"" if text else "ü"}"]'
    (project.root / "jaxcache.toml").write_text(spec, encoding="utf-8")
    message = project.fails("warm", env={"LC_ALL": "C", "PYTHONUTF8": 0, "PYTHONCOERCECLOCALE": 0})
    assert f"{field}: this locale is ascii, and cannot pass U+00FC" in message


WRAPPED = """
import equinox as eqx, jax, numpy as np
from flax import nnx

@nnx.jit(static_argnames="axes")
def plain_nnx(x, axes):
    return x.sum(axes)

@nnx.jit
def update(model, x):
    model.bias[...] += 1
    return model(x)

def update_inputs():
    yield (nnx.eval_shape(lambda: nnx.Linear(2, 2, rngs=nnx.Rngs(0))), jax.ShapeDtypeStruct((3, 2), "f4")), {}

@eqx.filter_jit(donate="all-except-first")
def noisy(key, x, mode, times):
    return x * times + jax.random.normal(key, x.shape, x.dtype)

class Scale(eqx.Module):
    w: jax.Array

    @eqx.filter_jit
    def apply(self, x):
        return self.w * x

    @eqx.filter_jit
    def __call__(self, x):
        return self.w + x

scale = Scale(np.ones(3, "f4"))

@eqx.filter_jit
def forward(model, x):
    return model(x)

def forward_inputs():
    yield (eqx.filter_eval_shape(eqx.nn.MLP, 2, 2, 4, 1, key=jax.random.key(0)), jax.ShapeDtypeStruct((2,), "f4")), {}
"""
WRAPPED_SPEC = """
function = [
    { target = "model:plain_nnx", args = ["f32[3,2]"], kwargs = { axes = [0, 1] } },
    { target = "model:update", inputs = "model:update_inputs" },
    { target = "model:noisy", args = ["key[]", "bf16[3]", "train", 2] },
    { target = "model:scale.apply", args = ["f32[3]"] },
    { target = "model:scale", args = ["f32[3]"] },
    { target = "model:forward", inputs = "model:forward_inputs" },
]
"""
WRAPPED_CALLS = """
import jaxcache_cli
from model import *
linear, mlp = nnx.Linear(2, 2, rngs=nnx.Rngs(1)), eqx.nn.MLP(2, 2, 4, 1, key=jax.random.key(1))
lowered = update.lower(linear, jnp.ones((3, 2))), forward.lower(mlp, jnp.ones(2))
print([jaxcache_cli.lookup(each).cached for each in lowered])
plain_nnx(jnp.ones((3, 2)), axes=(0, 1)), update(linear, jnp.ones((3, 2))), forward(mlp, jnp.ones(2))
noisy(jax.random.key(2), jnp.ones(3, "bfloat16"), "train", 2), scale.apply(jnp.ones(3)), scale(jnp.ones(3))
"""


@pytest.mark.jax
def test_functions_of_nnx_and_equinox_are_warmed_and_looked_up(with_models):
    project = with_models
    project.write("model.py", WRAPPED), project.write("jaxcache.toml", WRAPPED_SPEC), project.program(WRAPPED_CALLS)
    python = project.python_with({"PYTHONPATH": project.env["PYTHONPATH"]})
    assert project.json("warm", "--python", python, env={"PYTHONPATH": None})["compiled"] == 6
    sources = {miss["function"]: miss["source"] for miss in project.json("why")["misses"]}
    assert all(sources[name].startswith("model.py:") for name in ("update", "noisy", "forward"))
    done = project.hooked()
    missed = {miss["module"].removeprefix("jit_") for miss in done.report["misses"]}
    assert done.printed == ["[True, True]"]
    assert not missed & {"plain_nnx", "update", "noisy", "apply", "__call__", "forward"}
