"""No string of the program's that may be a secret is stored, sent or shown."""

import base64
import contextlib
import hashlib
import re
import shutil
import zlib

import pytest

from ...support import DATA

CARRIERS = """
import dataclasses, enum, functools, os, types, typing
def secret(where):
    return f"FAKE{where}-0123456789-{os.environ['VERSION']}"
SHORT = f"FAKEpw{os.environ['VERSION']}"

@dataclasses.dataclass(frozen=True)
class Config:
    api_key: str
    password: str
    mode: str
    rate: float
    others: tuple
class Endpoint(typing.NamedTuple):
    url: str
@dataclasses.dataclass
class State:
    x: object
    db_url: str
    pwd: str
jax.tree_util.register_pytree_node(State, lambda s: ([s.x], (s.db_url, s.pwd)), lambda aux, x: State(*x, *aux))

others = (secret("tuple"), np.str_(secret("numpy")), functools.partial(max, token=SHORT), secret("long") * 9)
cfg = Config(secret("static"), SHORT, "fast", float(os.environ["VERSION"]), others)
TOKEN, URL, RATE = SHORT, secret("global"), cfg.rate
def step(x, cfg, endpoint, *more):
    return x * cfg.rate
Choice = enum.Enum("Choice", {"KEY": secret("enum"), "MODE": "fast"})
def visit(x):
    return x * os.path.exists(f"s3://me:{URL}@host/x")
jax.jit(visit)(1.0)
def update(state, extra):
    return dataclasses.replace(state, x=state.x * RATE * len(TOKEN + URL + extra + Choice.MODE.value))
step = jax.jit(step, static_argnums=(1, 2, 3, 4, 5))
step(np.ones(3), cfg, Endpoint(secret("named")), *others[1:])
step(np.ones(3), dataclasses.replace(cfg, api_key=secret("again")), Endpoint(secret("named")), *others[1:])
partial = functools.partial(update, extra=secret("partial"))
partial.__name__ = "update"
result = jax.jit(partial)(State(np.ones(3), secret("field"), SHORT))
assert (result.db_url, result.pwd) == (secret("field"), SHORT)
"""


def unpacked(data):
    """With each zlib stream and each stretch of base64 in it."""
    yield data
    for start in re.finditer(rb"\x78[\x01\x5e\x9c\xda]", data):
        with contextlib.suppress(zlib.error):
            yield zlib.decompressobj().decompress(data[start.start() :])
    for text in re.findall(rb'"([A-Za-z0-9+/]{100,}=*)"', data):
        with contextlib.suppress(ValueError):
            yield from unpacked(base64.b64decode(text))


def leaks(*places, wanted=rb"FAKE\w+"):
    files = [file for place in places for file in (place, *place.rglob("*")) if file.is_file()]
    assert files
    return {found for file in files for text in unpacked(file.read_bytes()) for found in re.findall(wanted, text)}


def show_everything(project, *directory):
    """It goes to the folder `shown`."""
    commands = [["why"], ["profile"], ["ls", "--by", "function"], ["ls", "--long"], ["why", "--list"], ["stats"]]
    keys = project.stored()
    commands += [["explain", key] for key in keys] + [["diff", *keys[-2:]]]
    for number, command in enumerate(commands):
        for form in ([], ["--json"]):
            done = project.cli(*command, *form, *directory)
            project.write(f"shown/{number}{form}", done.stdout + done.stderr)
    project.cli("profile", "--html", "shown/page.html", *directory)
    project.cli("pack", "-o", "shown/bundle.tar"), project.cli("push", "shown/pushed")
    project.cli("pack", "--recipes-only", "-o", "shown/recipes.tar")
    return project.root / "shown"


@pytest.mark.jax
def test_nothing_holds_one_and_a_change_is_still_named(on_release):
    project = on_release
    project.program(CARRIERS), project.write("out/summary.md", "")
    flags = ["--direct", "update", "--direct", "visit", "--remote", "out/remote", "--report", "out/report.json"]
    script = f"HF_TOKEN=FAKEshell {project.python.path} main.py"
    for number, version in enumerate([1, 1, 1, 2] if project.python.at_least("0.12.1") else [1, 2]):
        env = {"VERSION": version, "GITHUB_STEP_SUMMARY": "out/summary.md"}
        done = project.cli("run", *flags, "--", "bash", "-ec", script, env=env)
        project.write(f"out/{number}", done.stderr)
        assert ("direct update [hit]" in done.stderr) == (number == 2)
    places = project.cache, project.root / "xdg", project.root / "out", show_everything(project)
    assert leaks(*places) == set()
    value = "FAKEstatic-0123456789-1"
    digests = [f"{zlib.crc32(text.encode()):08x}" for text in (value, repr(value))]
    digests += [hashlib.sha256(text.encode()).hexdigest()[:8] for text in (value, repr(value))]
    assert leaks(*places, wanted="|".join(digests).encode()) == set()
    [cause] = [miss["cause"] for miss in project.json("why")["misses"] if miss["function"] == "step"]
    assert "cfg.api_key changed; " in cause and "cfg.rate changed from 1.0 to 2.0" in cause
    assert "cfg.mode='fast'" in project.cli("explain", project.stored()[0]).stdout


def test_what_an_earlier_release_stored_is_masked_on_its_way_out(project):
    shutil.copytree(DATA / "format-1-secrets/cache", project.cache)
    assert leaks(project.cache) == {b"FAKEargument1", b"FAKEargument2", b"FAKEfield1", b"FAKEfield2", b"FAKEshell"}
    assert leaks(show_everything(project, "-d", "cache")) == set()
    report = project.json("why", "-d", "cache")
    assert report["program"] == "bash" and any("cfg.token changed" in miss["cause"] for miss in report["misses"])
    for place in ("cache", "shown/pushed"):
        assert project.json("verify", "--deep", "-d", place)["problems"] == []
