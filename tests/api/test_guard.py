"""`forbid_compiles`, in real programs."""

import json

import pytest

from ..support import ROOT, Project

pytestmark = pytest.mark.jax

IMPORTING = {"PYTHONPATH": ROOT, "JAX_COMPILATION_CACHE_DIR": None}
START = """
import dataclasses, functools, logging
from jaxcache_cli import JaxCacheError, forbid_compiles

def tokens(length, dtype="i4"):
    return np.ones((8, length), dtype)

@jax.jit
def decode(tokens):
    return tokens * 2

def attempt(function, *arguments, **keywords):
    try:
        function(*arguments, **keywords)
    except JaxCacheError as error:
        return str(error)

LOGGED = []
class Collect(logging.Handler):
    def emit(self, record):
        LOGGED.append(record.getMessage())
logging.getLogger("jaxcache").addHandler(Collect())
"""
CALLS = """
@dataclasses.dataclass(frozen=True)
class Config:
    rate: float

@dataclasses.dataclass
class State:
    x: object
    mode: str
jax.tree_util.register_dataclass(State, ["x"], ["mode"])

@functools.partial(jax.jit, static_argnums=1, static_argnames=("k", "config"))
def top(x, k, y, *, config, z):
    return x * k * config.rate + y + z

@jax.jit
def step(state):
    return jax.tree.leaves(state)[0] + 1

def make(factor):
    def scaled(x):
        return x * factor
    return jax.jit(scaled)

class Plain:
    pass

@functools.partial(jax.jit, static_argnums=0)
def method(self, x):
    return x + 1

def plain(x):
    return x + 1

twins = jax.jit(lambda x: x + 1), jax.jit(lambda y: y + 2)

def precisely():
    with jax.default_matmul_precision("float32"):
        decode(tokens(64))

for length in (64, 128, 256):
    decode(tokens(length))
jax.eval_shape(decode, tokens(130)), decode.lower(tokens(132))
top(tokens(2), 2, 1.0, config=Config(0.1), z=1), top(tokens(3), 5, 1.0, config=Config(0.1), z=1)
step(State(tokens(2), "train")), step({"a": tokens(1)}), jnp.sin(tokens(2, "f4"))
ten, first, second = jnp.arange(10), Plain(), Plain()
ten[:3], jnp.zeros(3), step([tokens(1)]), method(first, 1.0), twins[0](1.0), jax.jit(plain)(tokens(1))
elsewhere = jax.device_put(tokens(64), jax.devices()[1])
make(2)(tokens(1))
gc.collect()
before = dict(EVENTS)
with forbid_compiles():
    said = {
        "warm": attempt(decode, tokens(128)),
        "traced": attempt(jax.eval_shape, decode, tokens(9)),
        "length": attempt(decode, tokens(131)),
        "again": attempt(decode, tokens(131)),
        "after a refusal": attempt(decode, tokens(133)),
        "dtype": attempt(decode, tokens(64, "f4")),
        "ahead of time": attempt(decode.lower(tokens(70)).compile),
        "device": attempt(decode, elsewhere),
        "setting": attempt(precisely),
        "static": attempt(top, tokens(2), 3, 1.0, config=Config(0.1), z=1),
        "static again": attempt(top, tokens(2), 4, 1.0, config=Config(0.1), z=1),
        "config": attempt(top, tokens(3), 5, 1.0, z=1, config=Config(0.2)),
        "weak": attempt(top, tokens(2), 2, np.float32(1), config=Config(0.1), z=1),
        "field": attempt(step, State(tokens(2), "eval")),
        "tree": attempt(step, {"a": tokens(1), "b": tokens(2)}),
        "eager": attempt(jnp.sin, tokens(3, "f4")),
        "slice": attempt(lambda: ten[:4]),
        "zeros": attempt(jnp.zeros, 4),
        "structure": attempt(step, (tokens(1),)),
        "instance": attempt(method, second, 1.0),
        "twin": attempt(twins[1], 1.0),
        "options": attempt(jax.jit(plain, donate_argnums=0), tokens(1)),
        "new function": attempt(make(2), tokens(1)),
    }
assert EVENTS["backend_compile_duration"] == before["backend_compile_duration"]
assert decode(tokens(131)).shape == (8, 131)
kept = make(2)
kept(tokens(1))
with forbid_compiles():
    said |= {"closure": attempt(make(3), tokens(1)), "nearer": attempt(decode, tokens(134))}
print(json.dumps(said))
"""
CAUSES = {
    "length": "tokens changed from s32[8,128] to s32[8,131].",
    "again": "tokens changed from s32[8,128] to s32[8,131].",
    "after a refusal": "tokens changed from s32[8,128] to s32[8,133].",
    "nearer": "tokens changed from s32[8,131] to s32[8,134].",
    "dtype": "tokens changed from s32[8,64] to f32[8,64].",
    "ahead of time": "tokens changed from s32[8,64] to s32[8,70].",
    "device": "tokens went from uncommitted to committed (device 1).",
    "static": "the static argument k changed from 2 to 3.",
    "static again": "the static argument k changed from 2 to 4.",
    "config": "the static argument config.rate changed from 0.1 to 0.2.",
    "weak": "y changed from weakly typed f32[] to f32[].",
    "field": "the static field state.mode changed from 'train' to 'eval'.",
    "tree": "state['b'], of type s32[8,2], is new.",
    "eager": "x changed from f32[8,2] to f32[8,3].",
    "slice": "its result changed from s32[3] to s32[4].",
    "zeros": "its result changed from f32[3] to f32[4].",
    "structure": "the structure of its arguments changed, or a static field in them.",
    "instance": "the static argument self is another object, which is not equal to the earlier one.",
    "twin": "it is called with y: weakly typed f32[]. No earlier call of it is known.",
    "options": "it is called with x: s32[8,1]. What differs from its earlier calls is unknown.",
    "closure": "it is a new function object; the closed-over factor changed from 2 to 3.",
}


def line_of(project, text):
    return (project.root / "main.py").read_text().splitlines().index(text) + 1


def test_it_says_what_differs_from_the_nearest_call_that_was_compiled(on_every_release):
    project = on_every_release
    project.program(START + CALLS)
    done = project.stock(env=IMPORTING | {"XLA_FLAGS": "--xla_force_host_platform_device_count=2"})
    said = json.loads(done.printed[0])
    assert (said.pop("warm"), said.pop("traced")) == (None, None) and all(said.values())
    assert said["length"].startswith(f"decode (main.py:{line_of(project, '@jax.jit')}) would compile: ")
    assert said["eager"].startswith("sin (main.py:") and "would compile outside jit: " in said["eager"]
    causes = {name: message.partition(": ")[2] for name, message in said.items()}
    assert causes["new function"] == (
        "it is called with x: s32[8,1]. No earlier call of it is known. Each call of make defines it anew."
    )
    if project.python.at_least("0.6.2"):
        assert {name: causes[name] for name in CAUSES} == CAUSES
        setting = "jax_default_matmul_precision" if project.python.at_least("0.10.2") else "a setting of JAX's"
        assert causes["setting"] == f"{setting} changed from None to float32."
    else:
        assert causes["length"] == "it is called with tokens: s32[8,131]. No earlier call of it is known."
        assert "k=3, config.rate=0.1" in causes["static"]
    assert not (project.root / "xdg").exists()


SCOPES = """
import asyncio, concurrent.futures, itertools, jaxcache_cli

lengths, found = itertools.count(2), {}
def fresh():
    "Whether a new call is refused, logged or let through."
    LOGGED.clear()
    return "refused" if attempt(decode, tokens(next(lengths))) else "logged" if LOGGED else "free"

def jax_as_it_is():
    modules = [module for name, module in sys.modules.items() if name.startswith("jax._src")]
    return {(each.__name__, name): value for each in modules for name, value in vars(each).items() if callable(value)}

decode(tokens(1))
before, pool = jax_as_it_is(), concurrent.futures.ThreadPoolExecutor(1)
pool.submit(int).result()
with forbid_compiles():
    found["another thread"] = pool.submit(fresh).result()
    with forbid_compiles():
        pass
    found["after an inner guard"] = fresh()
    with forbid_compiles(warn=True):
        found["warn inside strict"] = fresh()
    found["a lookup"] = jaxcache_cli.lookup(decode.lower(tokens(99))).cached
    found["after a lookup"] = fresh()
    calls, same = [], tokens(1)
    sys.setprofile(lambda frame, event, _: calls.append(frame.f_code.co_name) if event == "call" else None)
    decode(same)
    sys.setprofile(None)
    found["calls on the fast path"] = calls
with forbid_compiles(warn=True):
    with forbid_compiles():
        found["strict inside warn"] = fresh()
    found["warn"], found["its message"] = fresh(), LOGGED[0].partition(") ")[2]
    LOGGED.clear()
    for factor in (2, 2, 3, 2):
        jax.jit(lambda x: x * factor)(1.0)
    found["lines for two programs"] = len(LOGGED)

@forbid_compiles()
def plain():
    "Its own text."
    raise KeyError(fresh())
try:
    plain()
except KeyError as error:
    found["a function"] = [error.args[0], plain.__doc__]

@forbid_compiles()
def generator():
    try:
        yield (yield fresh())
    except KeyError:
        yield fresh()
items = generator()
found["a generator"] = [next(items), fresh(), items.send("sent"), items.throw(KeyError()), list(items)]

@forbid_compiles()
async def coroutine():
    return await asyncio.to_thread(fresh)
@forbid_compiles()
async def stream():
    await asyncio.sleep(0)
    yield fresh()
async def serve():
    return [await coroutine(), *[[item, fresh()] async for item in stream()]]
found["asyncio"] = asyncio.run(serve())
async def overlapping(warn):
    "The first compiles while the second, which entered later, is inside its own guard."
    async def handle(warn, turns):
        with forbid_compiles(warn=warn):
            for _ in range(turns):
                await asyncio.sleep(0)
            return fresh()
    return await asyncio.gather(handle(warn, 1), handle(not warn, 2))
found["tasks"] = [asyncio.run(overlapping(warn)) for warn in (False, True)]
found["afterwards"], now = fresh(), jax_as_it_is()
found["left changed"] = [name for name in before if now[name] is not before[name]]

with forbid_compiles():
    jaxcache_cli.install("cache")
    found["hooks turned on inside"] = fresh()
found["hooks alone"] = [fresh(), jaxcache_cli.why().requests]
with forbid_compiles():
    jaxcache_cli.uninstall()
    found["hooks turned off inside"] = fresh()
found["neither"] = fresh()
print(json.dumps(found))
"""
IN_SCOPE = {
    "another thread": "refused",
    "after an inner guard": "refused",
    "warn inside strict": "logged",
    "a lookup": False,
    "after a lookup": "refused",
    "calls on the fast path": [],
    "strict inside warn": "refused",
    "warn": "logged",
    "its message": "compiles: tokens changed from s32[8,4] to s32[8,7].",
    "lines for two programs": 2,
    "a function": ["refused", "Its own text."],
    "a generator": ["refused", "free", "sent", "refused", []],
    "asyncio": ["refused", ["refused", "free"]],
    "tasks": [["refused", "logged"], ["logged", "refused"]],
    "afterwards": "free",
    "left changed": [],
    "hooks turned on inside": "refused",
    "hooks alone": ["free", 1],
    "hooks turned off inside": "refused",
    "neither": "free",
}


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("scopes"))
    return json.loads(project.stock(project.program(START + SCOPES)).printed[0])


@pytest.mark.parametrize("case", IN_SCOPE)
def test_where_it_holds(found, case):
    assert found[case] == IN_SCOPE[case]


def test_under_the_hooks_a_hit_is_refused_too_and_a_logged_miss_keeps_its_names(on_release):
    body = """
        decode(tokens(1))
        with forbid_compiles(warn=len(sys.argv) > 1):
            print(attempt(decode, tokens(2)))
    """
    on_release.program(START + body.replace("\n        ", "\n"))
    cold = on_release.hooked("main.py", "warn", env=IMPORTING | {"JAX_COMPILATION_CACHE_DIR": on_release.cache})
    assert "tokens changed from s32[8,1] to s32[8,2]" in {miss["cause"] for miss in cold.report["misses"]}
    warm = on_release.hooked(env=IMPORTING | {"JAX_COMPILATION_CACHE_DIR": on_release.cache})
    assert "would compile" in warm.printed[0] and (warm.report["hits"], warm.report["requests"]) == warm.score == (1, 1)


def test_equinox_and_nnx_calls_have_the_users_names(on_release):
    body = """
import equinox as eqx
from flax import nnx
@eqx.filter_jit
def filtered(x, times=1):
    return x * times
@nnx.jit
def apply(model, x):
    return model(x)
model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
filtered(tokens(3)), filtered(tokens(1), 2), apply(model, np.ones((3, 2), "f4"))
with forbid_compiles():
    for call in ((filtered, tokens(2), 2), (filtered, tokens(1), 3), (apply, model, np.ones((4, 2), "f4"))):
        name, _, cause = attempt(*call).partition(" ")
        print(name, cause.partition(": ")[2])
    model.out_features = 3
    print(attempt(apply, model, np.ones((4, 2), "f4")).partition("; ")[2])
"""
    models = on_release.python.with_package("models/site-packages")["PYTHONPATH"]
    done = on_release.stock(on_release.program(START + body), env=IMPORTING | {"PYTHONPATH": f"{ROOT}:{models}"})
    assert done.printed == [
        "filtered x changed from s32[8,1] to s32[8,2].",
        "filtered a static value changed from 2 to 3.",
        "apply x changed from f32[3,2] to f32[4,2].",
        "the structure of its arguments changed, or a static field in them.",
    ]


CROWD = """
import jaxcache_cli
from jaxcache_cli.hooks.jax import memory_cache
others = [jax.jit(getattr(jax.lax, name)) for name in "sin cos tan exp log tanh sqrt ceil floor neg".split()]
@jax.jit
def step(v):
    return v * 2
[each(np.ones(2, "f4")) for each in (*others, step)]
read = []
memory_cache.CachedLowering = lambda *given, real=memory_cache.CachedLowering: read.append(1) or real(*given)
try:
    with jaxcache_cli.forbid_compiles():
        step(np.ones(3, "f4"))
except jaxcache_cli.JaxCacheError as error:
    print(len(read), error)
"""


def test_only_the_functions_own_programs_are_read(project):
    [printed] = project.stock(project.program(CROWD)).printed
    assert printed.startswith("2 step") and "v changed from f32[2] to f32[3]" in printed
