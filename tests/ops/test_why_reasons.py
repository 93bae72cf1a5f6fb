"""Each reason, provoked on real JAX. A first run is shared by the tests of a release, which each change something."""

import shutil

import pytest

from ..support import DAY, RELEASES, Project, backdate

pytestmark = [pytest.mark.jax, pytest.mark.oldest_and_newest]

FOUR_DEVICES = "--xla_force_host_platform_device_count=4"
PROGRAM = """
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
LATER = len(sys.argv) > 1
mesh, x = Mesh(np.array(jax.devices()).reshape(2, 2), ("data", "model")), np.ones((4, 4), "f4")

def reshaped(params, batch, unused):
    return batch["x"].mean() + params
jax.jit(reshaped)(1.0, {"x": np.ones((48 if LATER else 32, 8), "f4")}, np.ones(1 + LATER))

def weakened(x, rate):
    return x * rate
jax.jit(weakened)(x.astype("f2"), np.float32(2) if LATER else 2.0)

def resharded(w, x):
    return w @ x
jax.jit(resharded)(x, jax.device_put(x, NamedSharding(mesh, P(None, "model") if LATER else P("data"))))

def donating(state, x):
    return state + x
jax.jit(donating, donate_argnums=[0] * LATER)(x, x)

def closing(x):
    return x * (0.2 if LATER else 0.1) + 1
jax.jit(closing)(x)

def embedding(x):
    return x.sum() * np.arange(100, dtype="f4") + x[0, 0] * np.arange(120, dtype="f4").clip(LATER)[:, None]
jax.jit(embedding)(x)

def moded(x, mode):
    return jnp.sin(x) if mode == "train" else x
jax.jit(moded, static_argnames="mode")(x, mode="eval" if LATER else "train")

class Config:
    def __init__(self, depth):
        self.depth = depth
    __hash__, __eq__ = lambda self: self.depth, lambda self, other: self.depth == other.depth
def configured(x, activation, config):
    return activation(x) ** config.depth
jax.jit(configured, static_argnums=(1, 2))(x, jax.nn.silu if LATER else jnp.sin, Config(2 + LATER))

def both(batch):
    return batch.mean() * (0.2 if LATER else 0.1)
jax.jit(both)(np.ones(3 + LATER, "f4"))

def renamed(x):
    return {"cost" if LATER else "loss": x + x}
jax.jit(renamed)(x)

def precise(x):
    return x @ x
with jax.default_matmul_precision("highest" if LATER else "bfloat16"):
    jax.jit(precise)(x)

def edited(x):
    y = x + x
    return jax.lax.sin(y)  # EDIT
jax.jit(edited)(x)

def unordered(tree):
    total = 0.0
    for name in set(tree):
        total = total * total + tree[name]
    return total
jax.jit(unordered)({name: x for name in "abcdefgh"})

def twice(state, batch):
    return state + batch.sum()
jax.jit(twice, donate_argnums=[0] * LATER)(x, np.ones(3 + LATER, "f4"))

def simulate(x):
    jax.debug.print("{}", x[0, 0])  # CALLBACK
    return x
jax.jit(simulate)(x)

@custom_partitioning
def negate(x):
    return -x
rule = {"sharding_rule": "i j -> i j"} if jax.__version_info__ >= (0, 6) else {}
negate.def_partition(
    partition=lambda mesh, args, result: (mesh, lambda x: -x, args[0].sharding, (args[0].sharding,)),
    infer_sharding_from_operands=lambda mesh, args, result: args[0].sharding,
    **rule,
)
def partitioned(x):
    return negate(x)
jax.jit(partitioned)(jax.device_put(x, NamedSharding(mesh, P("data"))))

def make_first():
    def fn(x):
        return x + 1
    return fn
def make_second():
    def fn(x):
        return x - 2
    return fn
jax.jit(make_second() if LATER else make_first())(x)
jax.jit([lambda x: x * 5, lambda x: x / 7][LATER])(x)

def steady(x):
    return x @ x
jax.jit(steady)(x)
"""
SMALL = """
def f(x):
    return x * 2
for size in (2, 3):
    jax.jit(f, **OPTIONS)(np.ones(size + GROWTH, "f4"))
"""


def line_of(project, mark):
    return next(n for n, text in enumerate((project.root / "main.py").read_text().splitlines(), 1) if mark in text)


@pytest.fixture(scope="module")
def changed(python, tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("changed"), python)
    project.env["XLA_FLAGS"] = FOUR_DEVICES
    project.program(PROGRAM)
    first = project.hooked(env={"PYTHONHASHSEED": 1})
    assert {miss["reason"] for miss in first.report["misses"]} == {"new"}
    project.program(PROGRAM.replace("lax.sin(y)", "lax.cos(y)"))
    project.done = project.hooked("main.py", "later", env={"PYTHONHASHSEED": 2})
    return project


@pytest.mark.parametrize(
    ("function", "reason", "words"),
    [
        ("reshaped", "signature", "s: batch['x'] changed from f32[32,8] to f32[48,8]."),
        ("weakened", "signature", "rate changed from weakly typed f32[] to f32[]"),
        ("resharded", "sharding", "the sharding of x changed from "),
        ("donating", "donation", "state is now donated"),
        ("closing", "constant", "changed from 0.1 to 0.2"),
        ("embedding", "constant", "the values of a constant f32[120] "),
        ("moded", "constant", "the static argument mode changed from 'train' to 'eval'"),
        ("configured", "constant", "from sin to silu; the static argument config.depth changed from 2 to 3."),
        ("both", "signature", "f32[3] to f32[4]; the closed-over LATER changed from False to True; a constant f32[]"),
        ("both", "signature", "changed from 0.1 to 0.2."),
        ("renamed", "signature", "['loss'] is now returned as "),
        ("precise", "program", "s: jax_default_matmul_precision changed from bfloat16 to highest."),
        ("unordered", "program", "tree['"),
        ("twice", "signature", "batch changed from f32[3] to f32[4]; state is now donated"),
        ("partitioned", "unstable-pointer", "jax_remove_custom_partitioning_ptr_from_cache_key"),
        ("fn", "new", "not seen before"),
        ("<lambda>", "new", "not seen before"),
    ],
)
def test_a_changed_program(changed, function, reason, words):
    miss = changed.done.miss(function)
    assert (miss["reason"], words in miss["message"]) == (reason, True), miss["message"]
    assert (miss["nearest"] is None) == (reason == "new")
    assert reason == "new" or miss["changes"][0]["reason"] == reason


def test_an_edit_shows_its_operation_and_line(changed):
    miss = changed.done.miss("edited")
    assert miss["reason"] == "program" and miss["message"].startswith(
        f"edited (main.py:{line_of(changed, 'def edited')}), "
    )
    assert f"at main.py:{line_of(changed, 'EDIT')}: `sine` became `cosine`" in miss["message"]
    assert "source did not change" not in miss["message"]
    assert changed.json("diff", miss["nearest"], miss["key"])["changes"] == miss["changes"]
    explained = changed.json("explain", miss["key"])
    assert (explained["nearest"], explained["changes"]) == (miss["nearest"], miss["changes"])


def test_set_order_gets_a_hint_and_a_callback_its_line(changed):
    again = changed.hooked("main.py", "later", env={"PYTHONHASHSEED": 3})
    assert "source did not change" in again.miss("unordered")["message"]
    if changed.python.at_least("0.11.0"):
        assert again.score[1] - again.score[0] == 2
        return
    miss = again.miss("simulate")
    assert (miss["reason"], miss["not_stored"], miss["stored"]) == ("host-callback", "host-callback", False)
    assert "jax.debug.print" in miss["message"] and f"(main.py:{line_of(changed, 'CALLBACK')})" in miss["message"]


def small(project, setup="", growth=0, options=None, **how):
    project.program(f"GROWTH, OPTIONS = {growth}, {options or {}}; {setup}" + SMALL)
    return project.hooked(**how)


@pytest.fixture(scope="module")
def first_run(python, tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("small"), python)
    small(project)
    shutil.copytree(project.cache, project.root / "pristine")
    return project


@pytest.fixture
def ran_once(first_run):
    for name in ("cache", "moved", "xdg"):
        shutil.rmtree(first_run.root / name, ignore_errors=True)
    shutil.copytree(first_run.root / "pristine", first_run.cache)
    return first_run


def verdict(done):
    """The one reason and the one cause that both misses share."""
    [(reason, cause)] = {(miss["reason"], miss["cause"]) for miss in done.report["misses"]}
    return reason, cause


@pytest.mark.parametrize(
    ("reason", "words", "change"),
    [
        (
            "xla-flags",
            "--xla_cpu_enable_fast_math changed from unset to true",
            {"env": {"XLA_FLAGS": "--xla_cpu_enable_fast_math=true"}},
        ),
        ("devices", ") to 4 x cpu", {"env": {"XLA_FLAGS": FOUR_DEVICES}}),
        (
            "compile-options",
            "xla_embed_ir_in_executable changed from",
            {"options": {"compiler_options": {"xla_embed_ir_in_executable": True}}},
        ),
        ("custom-hook", "from '' to 'v2'", {"setup": "jax._src.cache_key.custom_hook = lambda: 'v2'"}),
        ("source-locations", "was turned on", {"env": {"JAX_COMPILATION_CACHE_INCLUDE_METADATA_IN_KEY": 1}}),
        (
            "backend-version",
            "cuda 13",
            {"setup": "jax._src.cache_key._hash_platform = lambda h, _: h.update(b'cuda 13')"},
        ),
    ],
    ids=lambda value: value if isinstance(value, str) and " " not in value else "",
)
def test_a_changed_environment(ran_once, reason, words, change):
    if reason == "backend-version" and not ran_once.python.at_least("0.6.0"):
        pytest.skip("this JAX does not hash the backend's version")
    found = verdict(small(ran_once, **change))
    assert (found[0], words in found[1], ";" in found[1]) == (reason, True, False), found
    assert ran_once.cli("why").printed[-1].startswith("2 misses (f), ")


def test_a_repeated_flag_reads_as_a_flag_and_its_order_is_named(ran_once):
    flags = ["--xla_cpu_enable_fast_math=true", "--xla_cpu_enable_fast_math=false"]
    first = small(ran_once, env={"XLA_FLAGS": " ".join(flags)})
    assert verdict(first)[0] == "xla-flags" and "\\x00" not in verdict(first)[1]
    [summary] = [row["summary"] for row in ran_once.json("explain", "f")["components"] if row["name"] == "xla_flags"]
    assert sorted(summary.split()) == sorted(flags)
    reason, cause = verdict(small(ran_once, env={"XLA_FLAGS": " ".join(reversed(flags))}))
    if ran_once.python.at_least("0.12.2"):
        assert reason == "xla-flags" and "it was true then false, and is now false then true" in cause
    else:
        assert reason == "compile-options" and "xla_cpu_enable_fast_math" in cause


def test_two_changes_give_the_cause_first_and_list_both(ran_once):
    done = small(ran_once, growth=10, env={"XLA_FLAGS": "--xla_cpu_enable_fast_math=true"})
    miss = next(miss for miss in done.report["misses"] if "to f32[12]" in miss["message"])
    assert miss["reason"] == "xla-flags" and "from f32[2] to f32[12]" in miss["message"]
    assert [change["reason"] for change in miss["changes"]][:3] == ["xla-flags", "signature", "compile-options"]


def test_moved_source_where_locations_are_hashed(on_release):
    env = {"JAX_COMPILATION_CACHE_INCLUDE_METADATA_IN_KEY": 1}
    small(on_release, env=env)
    reason, cause = verdict(small(on_release, "\n\n", env=env))
    assert reason == "source-locations" and "moved to main.py:" in cause


def test_another_jaxlib(ran_once):
    other = RELEASES[RELEASES.index(ran_once.python) - 1]
    if other is ran_once.python:
        pytest.skip("needs a second release")
    found = verdict(small(Project(ran_once.root, other)))
    assert found == ("jaxlib-version", f"jaxlib changed from {ran_once.python.version} to {other.version}")


def test_another_path_once_the_old_entries_are_gone(ran_once):
    if not ran_once.python.hashes_path:
        pytest.skip("this JAX does not hash the path")
    ran_once.cli("prune", "--all")
    ran_once.cache.rename(ran_once.root / "moved")
    reason, cause = verdict(small(ran_once, env={"JAX_COMPILATION_CACHE_DIR": "moved"}))
    assert reason == "cache-path" and f"from {ran_once.cache} to moved" in cause


def test_evicted_and_corrupt_are_remembered_after_the_entry_is_gone(ran_once):
    pruned, damaged = ran_once.stored()
    ran_once.cli("prune", pruned)
    (ran_once.cache / f"{damaged}-cache").write_bytes(b"")
    backdate(ran_once.cache / f"{damaged}-cache", DAY)
    ran_once.cli("verify", "--fix")
    assert not ran_once.json("explain", pruned)["key_verified"]
    assert {miss["key"]: miss["reason"] for miss in small(ran_once).report["misses"]} == {
        pruned: "evicted",
        damaged: "corrupt",
    }


def test_entries_with_no_record_give_unknown_and_diff_says_what_it_can(ran_once):
    shutil.rmtree(ran_once.cache / ".jaxcache")
    old = ran_once.stored()[0]
    miss = next(miss for miss in small(ran_once, growth=10).report["misses"] if not miss["nearest"])
    assert miss["reason"] == "unknown"
    found = ran_once.json("diff", f"pristine/../cache/{old}-cache", miss["key"])
    assert found["recorded"] == [False, True] and [change["reason"] for change in found["changes"]] == ["signature"]


@pytest.mark.parametrize(
    ("reason", "how"),
    [
        ("below-threshold", {"env": {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 100}}),
        ("read-only", {"flags": ["--read-only"]}),
        ("too-large", {"flags": ["--max-size", "1k"]}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_never_stored(on_release, reason, how):
    first, second = small(on_release, **how), small(on_release, **how)
    assert [(miss["not_stored"], miss["stored"]) for miss in first.report["misses"]] == [(reason, False)] * 2
    assert {miss["reason"] for miss in second.report["misses"]} == {reason} and on_release.stored() == []
    assert ("kept out 2 compilations" in second.stderr) == (reason == "below-threshold")
