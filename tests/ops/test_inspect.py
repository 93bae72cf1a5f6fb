import json
import os
import pickle
import re
import shutil

import pytest

from jaxcache_cli.formats import entry, wire

from ..support import DATA, sample

EXPECTED = json.loads((DATA / "expected.json").read_text())
RELEASES = sorted(path.stem for path in (DATA / "exported").iterdir())
DEVICE_MEMORY_SIZE = wire.encode_field(3, wire.encode_varint(15 << 3) + wire.encode_varint(80 << 30))
WITH_EFFECTS = """
import dataclasses
from jax import export
from jax._src import core, effects
from jax.interpreters import mlir
@dataclasses.dataclass(frozen=True)
class InOrder(effects.Effect): pass
@dataclasses.dataclass(frozen=True)
class AnyOrder(effects.Effect): pass
effects.ordered_effects.add_type(InOrder)
for kind in (InOrder, AnyOrder):
    effects.lowerable_effects.add_type(kind)
def lower(context, x):
    context.set_tokens_out(context.tokens_in)
    return [x]
log = core.Primitive("log")
log.def_effectful_abstract_eval(lambda x: (x, {InOrder(), AnyOrder()}))
mlir.register_lowering(log, lower)
open("logged.bin", "wb").write(export.export(jax.jit(lambda x: log.bind(x)))(1.0).serialize())
"""
MEMORY_KINDS = ["pinned_host", "device", "unpinned_host"]
# The samples in exported-on-host are its `placed.bin`.
IN_EACH_MEMORY = f"""
from jax import export
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
mesh = Mesh(np.array(jax.devices()[:1]), ("d",))
shardings = tuple(NamedSharding(mesh, P(), memory_kind=kind) for kind in {MEMORY_KINDS})
arguments = [jax.ShapeDtypeStruct((4,), "f4", sharding=sharding) for sharding in shardings]
def placed(a, b, c):
    return a, b, c
placed = jax.jit(placed, in_shardings=shardings, out_shardings=shardings)
open("placed.bin", "wb").write(export.export(placed)(*arguments).serialize())
"""
COMPILED_TOO = """
from jax.experimental.serialize_executable import serialize
open("placed.pkl", "wb").write(serialize(placed.lower(*arguments).compile())[0])
"""


def memory_kinds(found):
    return [array["memory_kind"] for array in found["parameters"] + found["results"]]


def signature(arrays):
    return [(array["dtype"], array["shape"]) for array in arrays]


@pytest.mark.parametrize("path", EXPECTED, ids=lambda path: path[7:30])
def test_every_sample_entry(project, path):
    found, expected = project.json("inspect", DATA / path), EXPECTED[path]
    assert (found["kind"], found["unread"]) == ("entry", [])
    assert all(found[name] == expected[name] for name in ("platform", "module", "devices"))
    assert [{name: row[name] for name in ("name", "dtype", "shape")} for row in found["parameters"]] == expected[
        "parameters"
    ]
    if expected["memory"]:
        # A TPU executable does not state its temporary size.
        assert found["memory"] == expected["memory"] | ({"temp_bytes": None} if found["platform"] == "tpu" else {})
    if found["devices"] == 4:
        assert [row["sharding"] for row in found["parameters"]] in (
            ["tiled 1x2", "tiled 2x1"],
            ["P(None, 'model')", "P('data', None)"],
        )
        assert [row["donated"] for row in found["parameters"]] == [False, True]
        assert signature(found["results"]) == [("f32", [8]), ("f32", [32, 16])]
    else:
        assert [row["donated"] for row in found["parameters"]] == [True, True, False]
        explained = {row["name"]: row for row in project.json("explain", DATA / path)["components"]}
        assert (
            expected["jaxlib"] in explained["jaxlib_version"]["summary"]
            and "estimate" in explained["jaxlib_version"]["summary"]
        )
        assert "params['w']: f32[16,8] donated" in explained["computation"]["summary"]
        assert explained["compile_options"]["summary"].endswith(
            "the defaults" if expected["jaxlib"] == "0.4.30" else " cache"
        )
        assert ("xla_gpu_autotune_level=0" in explained["compile_options"]["summary"]) == (found["platform"] == "cuda")
        assert explained["xla_flags"] == {"name": "xla_flags", "source": "unknown", "digest": None, "summary": None}
        assert explained["computation"]["source"] == "executable"


def test_targets(project):
    def target(release):
        return project.json("inspect", sample(release))["target"]

    assert target("cuda-0.8.3") == target("cuda-0.10.2") == {"compute_capability": "9.0"}
    assert "H100" in target("cuda-0.12.1")["device"]
    assert target("tpu-0.10.2")["chip"] == target("tpu-0.12.1")["chip"] == "v5e"
    assert "avx2" in target("cpu-0.12.1")["features"].split(",") and target("cpu-0.6.2") is None


def test_a_rocm_target_and_the_memory_size_that_a_real_gpu_adds(project):
    """XLA's schema says where these go. No sample has them, so a CUDA sample is edited."""
    plain = entry.decompress(sample("cuda-0.8.3").read_bytes())
    architecture = wire.encode_field(6, wire.encode_field(2, wire.encode_field(1, b"gfx942")))
    without_code = wire.replace(wire.Message(plain[4:]).blob(1), (), {3: b"", 4: b""})
    rocm = wire.replace(plain[4:], (), {1: without_code + architecture})
    found = project.json("inspect", project.add("jit_amd", entry.compress(plain[:4] + rocm, "zlib")))
    assert (found["platform"], found["target"]) == ("rocm", {"architecture": "gfx942"})
    assert project.cli("ls", "-q", "--platform", "gpu").printed == [found["key"]]
    with_memory = plain + wire.encode_field(2, bytes(wire.Message(plain[4:]).blob(2)) + DEVICE_MEMORY_SIZE)
    keys = [project.add("jit_f", entry.compress(data, "zlib")) for data in (plain, with_memory)]
    assert [change["reason"] for change in project.json("diff", *keys)["changes"]] == ["unknown"]


@pytest.mark.jax
def test_an_exported_with_effects(project):
    project.program(WITH_EFFECTS)
    project.stock()
    found = project.json("inspect", "logged.bin")
    assert [name.rpartition(".")[2] for name in found["ordered_effects"] + found["unordered_effects"]] == [
        "InOrder'>",
        "AnyOrder'>",
    ]


@pytest.mark.parametrize("release", RELEASES)
def test_every_exported_and_pickle_is_told_by_content(project, release):
    shutil.copy(DATA / f"exported/{release}.bin", project.root / "a.pkl")
    shutil.copy(DATA / f"aot/{release}.pkl", project.root / "b.bin")
    found = project.json("inspect", "a.pkl")
    assert (found["kind"], found["name"], found["platforms"]) == ("exported", "train_step", ["cpu", "cuda", "tpu"])
    assert signature(found["parameters"]) == [("f32", [8]), ("f32", [16, 8]), ("f32", ["b", 16])]
    assert (found["in_tree"], found["vjp_order"]) == ("(({'b': *, 'w': *}, {'x': *}), {})", 1)
    assert found["calling_convention"] in (9, 10) and found["stablehlo_version"]
    found = project.json("inspect", "b.bin")
    assert (found["kind"], found["platform"], found["parameters"][2]["name"]) == ("aot", "cpu", "batch['x']")


@pytest.mark.jax
def test_memory_kinds_of_an_exported_a_pickle_and_an_entry(project):
    project.program(IN_EACH_MEMORY + COMPILED_TOO)
    project.stock()
    for subject in ("placed.bin", "placed.pkl", "placed"):
        assert memory_kinds(project.json("inspect", subject)) == MEMORY_KINDS * 2
        assert re.findall(r"f32\[4\] +(\w+)", project.cli("inspect", subject).stdout) == MEMORY_KINDS * 2
    assert "a: f32[4] in pinned_host memory, b: f32[4], c" in project.json("ls", "-l")["entries"][0]["signature"]


@pytest.mark.parametrize(
    ("path", "kinds"),
    [
        (DATA / "exported-on-host/0.7.2.bin", [None] * 6),
        (DATA / "exported-on-host/0.8.3.bin", ["pinned_host", None, None] * 2),
        (DATA / "exported-on-host/0.9.2.bin", MEMORY_KINDS * 2),
        (DATA / "exported/0.8.3.bin", ["device"] * 6),
        (sample("cpu-0.6.2"), [None] * 6),
        (sample("cpu-0.9.2"), ["device"] * 6),
        (sample("cuda-0.8.3"), ["device"] * 6),
        (sample("tpu-0.12.1"), ["device"] * 6),
    ],
)
def test_a_memory_kind_is_unknown_where_the_bytes_do_not_say(project, path, kinds):
    assert memory_kinds(project.json("inspect", path)) == kinds
    assert re.findall(r" b?f\d+\[\S*\] +(\w+)", project.cli("inspect", path).stdout) == [
        kind or "unknown" for kind in kinds
    ]


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def test_a_pickle_is_never_unpickled(project):
    genuine = (DATA / "aot/0.10.2.pkl").read_bytes()
    (project.root / "both.pkl").write_bytes(pickle.dumps((Trap(), genuine, Trap())))
    (project.root / "trap.pkl").write_bytes(pickle.dumps(Trap()))
    assert project.json("inspect", "both.pkl")["module"] == "jit_train_step"
    project.cli("extract", "both.pkl", "--as", "executable", "-o", "out")
    assert "is not a cache entry" in project.fails("inspect", "trap.pkl")
    assert not (project.root / "sprung").exists()


@pytest.mark.parametrize(("release", "reason"), [("cpu-0.10.2", "cache-path"), ("cpu-0.12.1", "unknown")])
def test_diff_blames_the_path_only_where_the_release_hashed_it(project, release, reason):
    plain = entry.decompress(sample(release).read_bytes())
    moved = plain.replace(b"cache/xla_gpu", b"other/xla_gpu")
    keys = [project.add("jit_f", entry.compress(data, "zlib")) for data in (plain, moved)]
    assert [change["reason"] for change in project.json("diff", *keys)["changes"]] == [reason]


@pytest.mark.jax
def test_extract_reads_each_releases_module_with_its_own_jaxlib(on_release):
    on_release.program()
    on_release.hooked()
    path = {"PATH": f"{os.path.dirname(on_release.python.path)}:{os.environ['PATH']}"}
    assert "stablehlo.tanh" in on_release.cli("extract", "step", "--as", "stablehlo", env=path).stdout
    assert "HloModule" in on_release.cli("extract", "step", "--as", "hlo", "--python", on_release.python.path).stdout


def test_extract(project):
    path = sample("cpu-0.4.30")
    project.cli("extract", path, "--as", "executable", "-o", "out")
    piped = project.cli("extract", path, "--as", "executable", text=False).stdout
    assert (project.root / "out").read_bytes() == piped == entry.decompress(path.read_bytes())[4:]
    assert "stdout is a terminal" in project.on_terminal("extract", path, "--as", "executable")
    for release in ("cpu-0.4.30", "cuda-0.10.2", "tpu-0.10.2"):
        assert project.cli("extract", sample(release), "--as", "hlo").stdout.startswith("HloModule jit_train_step")
    assert "stablehlo.tanh" in project.cli("extract", DATA / "exported/0.6.2.bin", "--as", "stablehlo").stdout
    assert "no record" in project.fails("extract", path, "--as", "stablehlo")
    assert "not been compiled" in project.fails("extract", DATA / "exported/0.6.2.bin", "--as", "hlo")
    assert "No space left" in project.fails("extract", path, "--as", "executable", "-o", "/dev/full")
    data = (DATA / "exported/0.6.2.bin").read_bytes()
    (project.root / "future.bin").write_bytes(data.replace(b"vhlo", b"whlo"))
    assert "cannot read this module" in project.fails("extract", "future.bin", "--as", "stablehlo")


def test_a_future_format_is_null_and_damage_is_an_error(project):
    future = project.json("inspect", project.add(data=entry.compress(b"\0\0\0\x09" + b"XLA9" * 50, "zstd")))
    assert (future["compile_seconds"], future["uncompressed_bytes"], future["checksummed"]) == (9, 204, True)
    assert future["platform"] is future["parameters"] is future["memory"]["temp_bytes"] is None
    assert "is damaged: it is cut short" in project.fails("inspect", project.add(data=sample().read_bytes()[:900]))


LIVE = """
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
mesh = Mesh(np.array(jax.devices()).reshape(2, 2), ("data", "model"))
table = np.random.RandomState(0).rand(60, 4).astype("f4")
def fresh(x, flags, m):
    return (x @ x.T).astype(jnp.bfloat16), flags.sum(), jnp.linalg.cholesky(m) + (m[0, 0] * table).sum()
x = jax.device_put(np.ones((8, 6), "f4"), NamedSharding(mesh, P("data", "model")))
compiled = jax.jit(fresh).lower(x, np.ones(5, "i1"), np.eye(3, dtype="f4")).compile()
memory = compiled.memory_analysis()
print(json.dumps([memory.argument_size_in_bytes, memory.output_size_in_bytes, memory.temp_size_in_bytes]))
def wide(layers):
    return sum(layers)
jax.jit(wide)([np.ones(3, "f4")] * 500)
"""


@pytest.mark.jax
def test_inspect_agrees_with_jax_itself(on_release):
    on_release.program(LIVE)
    done = on_release.stock(env={"XLA_FLAGS": "--xla_force_host_platform_device_count=4"})
    found = on_release.json("inspect", "fresh")
    assert list(found["memory"].values()) == json.loads(done.printed[0])
    assert (found["platform"], found["devices"]) == ("cpu", 4)
    assert signature(found["parameters"]) == [("f32", [8, 6]), ("s8", [5]), ("f32", [3, 3])]
    assert [row["name"] for row in found["parameters"]] == ["x", "flags", "m"]
    assert signature(found["results"]) == [("bf16", [8, 8]), ("s32", []), ("f32", [3, 3])]
    assert any("potrf" in call for call in found["custom_calls"]) and found["operations"]["all-reduce"] >= 1
    assert any(row["file"].endswith("main.py") for row in found["sources"])
    assert sum(found["bytes_by_part"].values()) == found["uncompressed_bytes"] - 4
    short, whole = (on_release.cli("inspect", "wide", *flags).stdout for flags in ([], ["--all"]))
    assert len(short.splitlines()) < 30 and "494 x f32[3]" in short and "layers[499]" in whole


EXPORTING = """
from jax import export
from jax.experimental import serialize_executable
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
sharding = NamedSharding(Mesh(np.array(jax.devices()), ("data",)), P("data"))
def serve(x, *, key):
    return {"y": x * 2}
checks = [export.DisabledSafetyCheck.platform(), export.DisabledSafetyCheck.custom_call("mine")]
x = jax.ShapeDtypeStruct((8, 3), "i4", sharding=sharding)
exported = export.export(jax.jit(serve), disabled_checks=checks)(x, key=1.0)
open("serve.bin", "wb").write(exported.serialize())
weights = np.random.RandomState(0).rand(100, 100).astype("f4")
open("bare.pkl", "wb").write(serialize_executable.serialize(jax.jit(lambda x: x @ weights).lower(weights).compile())[0])
"""


@pytest.mark.jax
def test_a_sharded_exported_and_a_bare_pickle_with_a_large_constant(project):
    project.program(EXPORTING)
    project.stock(env={"XLA_FLAGS": "--xla_force_host_platform_device_count=2"})
    found = project.json("inspect", "serve.bin")
    assert (found["devices"], found["disabled_checks"], found["vjp_order"]) == (2, ["platform", "custom_call mine"], 0)
    assert [(row["name"], row["sharding"]) for row in found["parameters"]] == [
        ("args[0]", "P('data')"),
        ("kwargs['key']", None),
    ]
    assert "{'y': *}" in project.cli("inspect", "serve.bin").stdout
    found = project.json("inspect", "bare.pkl")
    embedded = [row["type"] for row in found["constants"]] + [
        f"f32[{p['shape'][0]},100]" for p in found["parameters"][1:]
    ]
    assert found["kind"] == "aot" and embedded == ["f32[100,100]"]


def test_a_gpu_entry_with_no_kernel_is_a_gpus_of_unknown_vendor(project):
    """No sample is a bare copy or reshape, so one has its code taken out."""
    plain = entry.decompress(sample("cuda-0.8.3").read_bytes())
    without_code = wire.replace(wire.Message(plain[4:]).blob(1), (), {3: b"", 4: b""})
    key = project.add("jit_copy", entry.compress(plain[:4] + wire.replace(plain[4:], (), {1: without_code}), "zlib"))
    assert project.cli("ls", "-q", "--platform", "gpu").printed == [key]
    assert project.json("inspect", key)["platform"] == "gpu"
    by_vendor = project.json("ls", "--platform", "cuda")
    assert (by_vendor["entries"], by_vendor["unjudged"]) == ([], 1)
