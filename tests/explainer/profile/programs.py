"""Programs with the faults that `profile` finds. Each line that a finding names ends in a comment, to find it by."""

TWO_DEVICES = """
import os
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"
"""

# With the argument `cured`, each remedy is applied.
EVERY_KIND = """
import contextlib, dataclasses, functools, time
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

CURED, x = "cured" in sys.argv, np.ones(4, "f4")

def analysis():
    time.sleep(0 if CURED else 1.1)

@jax.jit  # solve
def solve(v):
    analysis()
    return jnp.sin(v)
solve(x)

def hoisted(v):
    return v * 2 + 1
def sample(v):  # sample
    def chain(v):  # chain
        return v * 2 + 1
    return jax.jit(hoisted if CURED else chain)(v)
for _ in range(3):
    sample(x)

once = jax.jit(lambda w: w + 2)
for _ in range(4):  # loop
    (once if CURED else
     jax.jit(lambda w: w + 2))(x)  # lambda

def body(carry, item):
    return carry + item, carry
for _ in range(3):
    jax.lax.scan(body if CURED else lambda carry, item: (carry + item, carry), np.float32(0), x)  # scan

@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Trainer:
    w: jax.Array
    rate: int = dataclasses.field(metadata={"static": True})
    rule: object = dataclasses.field(metadata={"static": True})
@jax.jit  # epoch
def epoch(trainer):
    return trainer.rule(trainer.w)
for _ in range(3):
    epoch(Trainer(x, 1, hoisted if CURED else lambda w: w - 3))

mesh = Mesh(np.array(jax.devices()), ("d",))
in_mesh = getattr(jax, "set_mesh", None) or getattr(jax.sharding, "use_mesh", lambda mesh: mesh)
blocks = jax.device_put(np.ones((4, 4), "f4"), NamedSharding(mesh, P("d")))
@jax.jit  # swap
def swap(b):
    return b + 4
with in_mesh(mesh) if CURED else contextlib.nullcontext():
    swap(blocks)
with in_mesh(mesh):
    swap(blocks)

@jax.jit  # score
def score(w, tokens):
    return tokens + w[0]
for length in (9, 5, 14, 6, 7, 8, 10, 11, 12, 13):
    score(x, np.zeros((8, -(-length // 8) * 8 if CURED else length), "i4"))

@functools.partial(jax.jit, static_argnames=() if CURED else "lr")  # update
def update(w, lr):
    return w - lr
for step in range(10):
    update(x, lr=step + 0.5)

@jax.jit  # advance
def advance(world, dt):
    return {"pos": world["pos"] + dt, "clock": world["clock"] + dt}
world = {"pos": x, "clock": np.float32(0) if CURED else 0.0}
for _ in range(3):
    world = advance(world, np.float32(0.5))

@jax.jit  # relax
def relax(state, force):
    return state * 0.5 + force
force, state = jax.device_put(x, jax.devices()[0]), jax.device_put(x, jax.devices()[0]) if CURED else x
for _ in range(3):
    state = relax(state, force)

table = np.arange(8_000_000, dtype="f4").reshape(4000, 2000)
@jax.jit  # shift
def shift(y, given):
    return (table if given is None else given) + y
shift(np.float32(1), table if CURED else None)

@jax.jit  # simulate
def simulate(v):
    if CURED:
        return jax.lax.fori_loop(0, 130, lambda _, v: jnp.tanh(v @ v.T) @ v, v)
    for _ in range(130):
        v = jnp.tanh(v @ v.T) @ v  # turn
        time.sleep(0.001)  # So that it costs enough to be told of, however quick the machine is.
    return v
for _ in range(12):
    simulate(np.ones((4, 4), "f4"))

def initialize():
    return jax.tree.map(lambda leaf: jnp.cos(leaf), [np.ones(size, "f4") for size in range(2, 62)])
(jax.jit(initialize) if CURED else initialize)()
"""

OTHER_CAUSES = """
import dataclasses, functools
x = np.ones(4, "f4")

def partly(v, by):
    return v * by
class Model:
    def bound(self, v):
        return v + 1
    @functools.partial(jax.jit, static_argnums=0)
    def method(self, v):
        return v + 2
@dataclasses.dataclass(frozen=True)
class Config:
    act: object
@functools.partial(jax.jit, static_argnames="config")
def configured(v, config):
    return config.act(v)
model = Model()
for _ in range(2):
    jax.jit(functools.partial(partly, by=2))(x), jax.jit(model.bound)(x), Model().method(x)
    configured(x, config=Config(functools.partial(jnp.add, 3)))
    jax.lax.cond(True, lambda v: v + 4, lambda v: v, x)
    def ahead(v):
        return v + 5
    jax.jit(ahead).lower(x).compile()

@jax.jit
def strict(v):
    return v + 6
strict(x)
with jax.numpy_rank_promotion("raise"):
    strict(x)

@jax.jit
def ignoring(v, unused):
    return v + 7
ignoring(x, x), ignoring(x, x[:2])

@jax.jit
def named(v):
    return v + 8
named(x), named(v=x)

jax.jit(lambda v: v + 9)(x)
jax.jit(lambda v: v + 9)(x)

def scaled(step):
    def closing(v):
        return v * (step + 2)
    return closing
for step in range(10):
    jax.jit(scaled(step))(x)

def decorated(inner):
    def wrapper(v):
        return inner(v)
    return jax.jit(wrapper)
for name in "sin cos tan exp log tanh sqrt ceil floor neg".split():
    decorated(getattr(jax.lax, name))(x)

@functools.partial(jax.jit, static_argnames=("mode", "huge"))
def moded(v, mode, huge):
    return v + len(mode)
for length in range(10):
    moded(x, mode="m" * length, huge=10**5000)

@jax.jit
def pulled(v):
    return jnp.sin(v).sum()
jax.grad(pulled)(x), jax.vjp(pulled, x)[1](1.0)

def counted():
    traces = 0
    @jax.jit
    def cleared(v):
        nonlocal traces
        traces += 1
        return v + 10
    return cleared
cleared = counted()
cleared(x), jax.clear_caches(), cleared(x)
"""

TRANSFORMED = """
x = np.ones(4, "f4")

def body(carry, item):
    return carry * item, None
for _ in range(3):
    jax.grad(lambda w: jax.lax.scan(body, w, x)[0])(np.float32(1))

@jax.pmap
def spread(v):
    return v + 1
spread(spread(np.ones((2, 4), "f4")))

def unrolling(v, _):
    for _ in range(130):
        v = jnp.sin(v @ v.T) @ v
    return v, None
@jax.jit
def scanning(v):
    return jax.lax.scan(unrolling, v, None, length=2)[0]
scanning(np.ones((4, 4), "f4"))

@jax.jit
def ragged(parts):
    total = 0.0
    for part in parts:
        total += jnp.sin(jnp.cos(jnp.tanh(jnp.exp(-part * part)))).T[0]
    return total
ragged.lower([np.ones(size, "f4") for size in range(2, 70)]).compile({"xla_backend_optimization_level": 0})
"""

REPACKED = """
import equinox as eqx
from flax import nnx
x = jax.device_put(np.ones(4, "f4"))

def sample(v):
    @eqx.filter_jit
    def chain(v):
        return v * 2
    return chain(v)
sample(x), sample(x)

@eqx.filter_jit
def update(w, lr):
    return w * lr
@eqx.filter_jit
def score(lr, batch):
    return batch["tokens"] * lr
@nnx.jit
def apply(model):
    return model[...].sum()
for step in range(10):
    longer = np.ones(step + 2, "f4")
    update(x, step + 0.5), score(2.0, {"tokens": longer}), apply(nnx.Param(longer))
"""

HEALTHY = """
x = np.ones(4, "f4")

@jax.jit
def placed(v):
    return v + 1
for device in jax.devices():
    placed(jax.device_put(x, device))

@jax.jit
def inner(v):
    return jnp.sin(v).sum()
def body(carry, _):
    return carry + 2, None
def mapped(v):
    return v + 3
spread = jax.pmap(mapped)
for _ in range(3):
    inner(x), inner(x[:2]), jax.grad(inner)(x), jax.vmap(inner)(np.ones((2, 4), "f4")), jax.eval_shape(inner, x)
    jax.lax.scan(body, x, None, length=3), spread(np.ones((2, 4), "f4"))

@jax.jit
def ahead(v):
    return v + 4
ahead.lower(jax.ShapeDtypeStruct((4,), "f4")).compile(), ahead(x)

jax.jit(lambda v: v * 11)(x)
jax.jit(lambda v, unused: v * 11)(x, x[:2])

# It repeats an operation for each leaf, inside a loop of two turns, and is called from a loop of twelve.
@jax.jit
def descend(params):
    for _ in range(2):
        params = jax.tree.map(lambda leaf: jnp.tanh(leaf) - leaf * leaf, params)
    return params
params = [x] * 90
for _ in range(12):
    params = descend(params)
"""
