"""On a real NVIDIA GPU, with JAX's CUDA plugin installed: JAXCACHE_TEST_GPU=1 pytest tests/test_gpu.py"""

import os
import shutil

import pytest

from .support import ROOT, snapshot

pytestmark = [
    pytest.mark.jax,
    pytest.mark.real_start,
    pytest.mark.skipif("JAXCACHE_TEST_GPU" not in os.environ, reason="needs a GPU and JAXCACHE_TEST_GPU=1"),
]

TRAINING = """
import model
size = int(sys.argv[1]) if sys.argv[1:] else 32
print(float(model.train_step(model.initial_params(), model.make_batch(size), 0.1)[1]))
"""
# Recent releases hash the cache's path only with this.
ALL_XLA_CACHES = {"JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES": "all"}


@pytest.fixture
def gpu(project):
    project.env |= {"JAX_PLATFORMS": "cuda,cpu", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    shutil.copytree(ROOT / "examples", project.root, dirs_exist_ok=True)
    project.program(TRAINING)
    return project


def test_the_hooks_and_stock_jax_share_entries_and_results(gpu):
    cold, warm, stock = gpu.hooked(), gpu.hooked(), gpu.stock()
    assert (cold.score, warm.score, stock.score) == ((0, 1), (1, 1), (1, 1))
    assert cold.printed == warm.printed == stock.printed and cold.warnings == warm.warnings == []
    assert gpu.json("explain", "train_step")["key_verified"] and gpu.json("inspect", "train_step")["platform"] == "cuda"


def test_why(gpu):
    gpu.hooked()
    runs = {
        "signature": gpu.hooked("main.py", 48),
        "xla-flags": gpu.hooked(env={"XLA_FLAGS": "--xla_gpu_autotune_level=0"}),
        "devices": gpu.hooked(env={"JAX_PLATFORMS": "cpu"}),
    }
    assert [done.miss("train_step")["reason"] for done in runs.values()] == list(runs)


def test_an_entry_of_stock_jax_is_explained_and_loads_with_nothing_but_jax(gpu):
    gpu.stock()
    summaries = {row["name"]: row["summary"] for row in gpu.json("explain", "train_step")["components"]}
    assert summaries["compile_options"].startswith("the defaults") and "capability" in summaries["accelerator_config"]
    paths = [gpu.without("cramjam")["PYTHONPATH"], os.environ.get("PYTHONPATH", "")]
    python = gpu.python_with({"PYTHONPATH": os.pathsep.join(paths)})
    result = gpu.json("verify", "--deep", "--load", "--python", python)
    assert (result["not_loaded"], result["loaded"], result["problems"]) == ({}, 1, [])


def test_warming_and_replaying(gpu):
    assert gpu.json("warm", "--require-platform", "gpu", "-j", 2)["compiled"] == 4 and gpu.stock().score == (1, 1)
    gpu.cli("pack", "--recipes-only", "-o", "recipes.tar")
    shutil.rmtree(gpu.cache)
    assert gpu.json("warm", "--from", "recipes.tar")["compiled"] == 4 and gpu.stock().score == (1, 1)


def test_relocating(gpu):
    gpu.env |= ALL_XLA_CACHES
    gpu.hooked(env={"JAX_COMPILATION_CACHE_DIR": "old"})
    (gpu.root / "old").rename(gpu.cache)
    assert gpu.json("relocate")["rekeyed"] == 1 and gpu.stock().score == (1, 1)


def test_read_only_keeps_xla_from_writing(gpu):
    gpu.env |= ALL_XLA_CACHES
    gpu.hooked()
    before = snapshot(gpu.cache)
    assert gpu.hooked("main.py", 48, flags=["--read-only"]).score == (0, 1) and snapshot(gpu.cache) == before
