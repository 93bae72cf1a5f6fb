"""The extension, in a real kernel."""

import pytest
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import KernelManager

from ..support import OWN_PYTHON, PATIENCE

pytestmark = [pytest.mark.jax, pytest.mark.real_start]

# Each compilation takes as long as the cell says, on any machine.
START = """
import os, time, jax, numpy as np
from jax._src import compiler
name = "backend_compile_and_load" if hasattr(compiler, "backend_compile_and_load") else "backend_compile"
def slowly(*args, compile=getattr(compiler, name), **kwargs):
    time.sleep(DELAY)
    return compile(*args, **kwargs)
setattr(compiler, name, slowly)
@jax.jit
def step(x):
    return x + 1
"""


@pytest.fixture
def cell(project):
    """Runs a cell, and returns its outputs by stream or MIME type."""
    manager = KernelManager(transport="ipc", ip="kernel", connection_file=str(project.root / "kernel.json"))
    manager._kernel_spec = KernelSpec(argv=[OWN_PYTHON.path, "-m", "ipykernel_launcher", "-f", "{connection_file}"])
    manager.ip = str(OWN_PYTHON.prefix / "kernel")  # A socket's path has to be short.
    manager.start_kernel(cwd=str(project.root), env=project.environment({"IPYTHONDIR": project.root / "ipython"}))
    client = manager.blocking_client()
    client.start_channels()

    def run(code):
        shown = {}

        def note(message):
            content = message["content"]
            data = {content["name"]: content["text"]} if "text" in content else content.get("data", {})
            for kind, text in (data | ({"error": content["evalue"]} if "evalue" in content else {})).items():
                shown[kind] = shown.get(kind, "") + text

        client.execute_interactive(code, output_hook=note, timeout=PATIENCE)
        return shown

    try:
        client.wait_for_ready(PATIENCE)
        yield run
    finally:
        client.stop_channels()
        manager.shutdown_kernel()


def test_a_cell_that_compiled_again_gets_a_line_and_the_magics_show_the_reports(project, cell):
    project.write("jaxcache.toml", '[env]\nMARK = "set"')
    assert cell("%load_ext jaxcache_cli") == {} and "Import JAX first" in cell("%jaxcache why")["stderr"]
    assert cell(START + "print(os.environ['MARK'])") == {"stdout": "set\n"}
    assert cell("DELAY = 1.05; step(np.ones(3, 'f4'));") == {}  # It is new.
    [line] = cell("step(np.ones(4, 'f4'));")["stderr"].splitlines()
    assert "compiling again" in line and "x changed from f32[3] to f32[4]" in line
    assert cell("time.sleep(0.01); step(np.ones(4, 'f4'));") == {}
    for magic in ("why", "why step"):
        assert "0 hits, 2 misses" in cell(f"%jaxcache {magic}")["text/plain"]
    assert "<b>step</b>" in cell("%jaxcache profile")["text/html"] and "%jaxcache why" in cell("%jaxcache ls")["stderr"]
    assert project.json("why")["state"] == "live" and len(project.stored()) == 2
    assert cell("%unload_ext jaxcache_cli\nDELAY = 0; step(1.0);") == {} and len(project.stored()) == 2
