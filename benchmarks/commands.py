"""The commands, as whole processes."""

import os
import pty
import shutil
import subprocess
import sys
import termios
import time

from jaxcache_cli.formats import container, entry, wire

from .caches import build, new_key, real_entries, run_program
from .measuring import JAXCACHE, print_row, timed

EMPTY_APP = "import typer\napp = typer.Typer()\n@app.command()\ndef main(): pass\napp()"
# A launcher of its own, because a child's peak starts from its parent's.
PEAK = """
import os, sys
print(os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)[2].ru_maxrss, file=sys.stderr)
"""
LARGE_EXECUTABLE = 25_000_000
# Each turn has a scope of its own, as each layer of a model has, so that no two operations share a location.
MANY_OPERATIONS = """
import sys, jax, jax.numpy as jnp
from jax._src import compiler
def many(x):
    for turn in range(int(sys.argv[1]) // 4):
        with jax.named_scope(f"turn_{turn}"):
            x = jnp.sin(x) * 1.5
            x = jnp.tanh(x + turn)
    return x
small, real = jax.jit(jnp.sin).lower(jnp.ones(4)).compiler_ir(), compiler.backend_compile_and_load
compiler.backend_compile_and_load = lambda backend, _, *rest, **named: real(backend, small, *rest, **named)
jax.jit(many).lower(jnp.ones(4)).compile()
"""


def _forget_index(bench):
    return lambda: shutil.rmtree(bench.root / "xdg/jaxcache-cli/caches", ignore_errors=True)


def measure(bench):
    small = timed(JAXCACHE, "ls", "-d", build(bench.root, 20, hooked=True))
    bench.compare(
        "`ls` on 20 entries", "an empty Typer app", small, timed(sys.executable, "-c", EMPTY_APP), at_most=1.3
    )
    for hooked in (False, True):
        folder, kind = build(bench.root, bench.entries, hooked=hooked), "recorded" if hooked else "stock"
        size = f"{bench.entries:,} {kind} entries"
        listing, first, again, prune = bench.best(
            timed("ls", "-l", folder),
            timed(JAXCACHE, "ls", "--json", "-d", folder, before=_forget_index(bench)),
            timed(JAXCACHE, "ls", "--json", "-d", folder),
            timed(JAXCACHE, "prune", "--max-size", bench.entries * 2000, "--dry-run", "-d", folder),
        )
        bench.row(f"`ls --json` on {size}, first time", "`ls -l`", first, listing, at_most=3)
        bench.row("The same again", "`ls -l`", again, listing, at_most=1.5)
        bench.row(f"`prune --max-size --dry-run` on {size}", "`ls -l`", prune, listing, at_most=1.5)
        files = bench.root / "files"
        files.write_text("".join(f"{name}\n" for name in os.listdir(folder) if name.endswith("-cache")))
        zstd = timed("zstd", "-tq", "--filelist", files, cwd=folder)
        bench.compare(f"`verify` on {size}", "`zstd -t`", timed(JAXCACHE, "verify", "-d", folder), zstd, at_most=1.1)


def _first_screen(folder, before=None):
    """A function that returns the seconds until `browse` has shown its first rows."""

    def run():
        if before:
            before()
        ours, theirs = pty.openpty()
        termios.tcsetwinsize(theirs, (24, 80))
        started, shown, terminal = time.perf_counter(), b"", dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        with subprocess.Popen(
            [JAXCACHE, "browse", "-d", folder], env=os.environ | {"TERM": "xterm"}, **terminal
        ) as app:
            os.close(theirs)
            while b"(all)" not in shown:
                shown += os.read(ours, 65536)
            seconds = time.perf_counter() - started
            app.kill()
        os.close(ours)
        return seconds

    return run


def measure_projects(bench):
    folder, size = build(bench.root, bench.entries, hooked=True), f"{bench.entries:,} recorded entries"
    listing, projects, stats, ls, browse = bench.best(
        timed("ls", "-l", folder),
        timed(JAXCACHE, "ls", "--by", "project", "-d", folder),
        timed(JAXCACHE, "stats", "-d", folder),
        timed(JAXCACHE, "ls", "-d", folder),
        _first_screen(folder),
    )
    bench.row(f"`ls --by project` on {size}", "`ls -l`", projects, listing, at_most=3)
    bench.row("`stats` on the same", "`ls -l`", stats, listing, at_most=3)
    bench.row("The first screen of `browse`", "`jaxcache ls`", browse, ls, at_most=2)
    forget = _forget_index(bench)
    sides = _first_screen(folder, forget), timed(JAXCACHE, "ls", "-d", folder, before=forget)
    bench.compare("The same, both with no index", "`jaxcache ls`", *sides, at_most=2)


def _with_a_run(bench, count):
    folder = build(bench.root, count, hooked=True)
    if not (folder / ".jaxcache/runs").exists():
        run_program(bench.root, folder, 48, "and a function never seen before")
    return folder


def measure_analysis(bench):
    folders = [_with_a_run(bench, count) for count in (bench.entries, bench.entries // 100)]
    for command in (["explain", "step"], ["why"]):
        sides = [timed(JAXCACHE, *command, "-d", folder) for folder in folders]
        bench.compare(f"`{command[0]}` with {bench.entries:,} recorded entries", "with a hundredth", *sides, at_most=2)


def measure_growth(bench):
    whole = build(bench.root, bench.entries, hooked=True)
    tenth = build(bench.root, bench.entries // 10, hooked=True)
    for command in (["ls", "--json"], ["verify"]):
        sides = [timed(JAXCACHE, *command, "-d", folder, before=_forget_index(bench)) for folder in (whole, tenth)]
        bench.compare(f"`{command[0]}` with {bench.entries:,} recorded entries", "with a tenth", *sides, at_most=10)


def _with_module(executable, change):
    """A real CPU executable whose HLO module has been changed."""
    header, body = container.split_header(memoryview(executable))
    module = bytes(container.open_container(memoryview(executable)).module.blob(1))
    return wire.encode_varint(len(header)) + header + wire.replace(body, (1, 1), {1: change(module)})


def measure_inspect(bench):
    data = next(data for data, record in real_entries(bench.root) if "step" in record.key)
    executable = entry.decompress(data)[4:]

    def more_computations(module):
        computations = b"".join(wire.encode_field(3, blob) for blob in wire.Message(module).blobs(3)[:-1])
        return computations * (LARGE_EXECUTABLE // len(computations)) + module

    def large_constant(module):
        shape = b"\x10\x0b" + wire.encode_field(3, wire.encode_varint(LARGE_EXECUTABLE // 4))
        fields = {1: b"constant.1", 2: b"constant", 3: shape, 8: wire.encode_field(8, os.urandom(LARGE_EXECUTABLE))}
        instruction = b"".join(wire.encode_field(*field) for field in fields.items())
        return module + wire.encode_field(3, wire.encode_field(2, instruction))

    for kind, change in (("instructions", more_computations), ("a constant", large_constant)):
        (large := bench.root / "large").write_bytes(entry.compress(bytes(4) + _with_module(executable, change), "zstd"))
        ours, start_up, jax = bench.best(
            timed(JAXCACHE, "inspect", large), timed(JAXCACHE, "--version"), timed(sys.executable, "-c", "import jax")
        )
        bench.row(f"`inspect` on 25 MB of {kind}, less start-up", "`import jax`", ours - start_up, jax, at_most=0.5)


def measure_lines(bench):
    """The program is lowered, and a stand-in is compiled in its place, since XLA would take an hour."""
    (program := bench.root / "many.py").write_text(MANY_OPERATIONS)
    shutil.rmtree(folder := bench.root / "many", ignore_errors=True)
    timed(JAXCACHE, "run", "--quiet", "-d", folder, "--", sys.executable, program, bench.entries * 2)()
    command, work = (
        ["inspect", "many", "--lines", "-d", folder],
        f"`inspect --lines` on {bench.entries * 2:,} operations",
    )
    bench.row(work, "10 s", *bench.best(timed(JAXCACHE, *command)), 10, at_most=1)
    _memory_row("Its peak memory", _peak(*command), 500)


def _gigabyte_cache(bench):
    folder, pieces = bench.root / "gigabyte", 1000
    if not folder.exists():
        folder.mkdir()
        executable = entry.decompress(real_entries(bench.root)[0][0])
        plain = [executable + b"\x7a" + wire.encode_varint(pieces << 20), *[os.urandom(4 << 20)] * (pieces // 4)]
        with open(folder / f"{new_key(0)}-cache", "wb") as file:
            file.writelines(entry.compress_stream(plain, sum(map(len, plain)), "zstd"))
    return folder


def measure_memory(bench):
    folder, scratch = _with_a_run(bench, bench.entries), bench.root / "scratch"
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    _forget_index(bench)()
    commands = [
        *(
            ["ls"],
            ["ls", "--json"],
            ["stats"],
            ["ls", "--by=project"],
            ["explain", "step"],
            ["why"],
            ["verify"],
            ["doctor"],
        ),
        ["prune", "--max-size", "1M", "--policy", "value", "--dry-run"],
        ["relocate", "--codec", "zlib", "--dry-run"],
        ["pack", "-o", scratch / "bundle"],
        ["unpack", scratch / "bundle", "--codec", "zstd", "-d", scratch / "unpacked"],
        ["push", scratch / "shared"],
        ["pull", scratch / "shared", "--codec", "zstd", "-d", scratch / "pulled"],
    ]
    _memory_row(
        "Peak memory of `verify --deep` on a 1 GB entry", _peak("verify", "--deep", "-d", _gigabyte_cache(bench))
    )
    for command in commands:
        name = " ".join(word for word in command[:2] if word in (command[0], "--json", "--by=project"))
        _memory_row(f"Peak memory of `{name}` on {bench.entries:,} recorded entries", _peak("-d", folder, *command))
    shutil.rmtree(scratch)


def _peak(*arguments):
    command = [sys.executable, "-S", "-c", PEAK, JAXCACHE, *map(str, arguments)]
    *messages, peak = subprocess.run(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, check=True
    ).stderr.splitlines()
    assert not any("error" in message for message in messages), messages
    return int(peak) * 1024 / 1e6


def _memory_row(work, peak, most=300):
    print_row(
        work, f"{most} MB", f"{peak:.0f} MB", f"{peak / most:.2f}x", "at most 1x", "yes" if peak <= most else "NO"
    )
