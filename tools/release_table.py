"""Regenerate jaxcache_cli/formats/releases.json from installed releases of JAX.

    python tools/release_table.py ENV/bin/python...

Give one interpreter per release. Option names come from the protobuf descriptors inside each jaxlib, and defaults from
the options that each JAX builds for an ordinary program.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

from jaxcache_cli.errors import JaxCacheError
from jaxcache_cli.formats import releases
from jaxcache_cli.formats.wire import Message, fields
from jaxcache_cli.units import version_tuple

LEVELS = {"CompileOptionsProto": "top", "ExecutableBuildOptionsProto": "build", "DebugOptions": "debug"}
DESCRIPTOR = re.compile(rb"\n[\x05-\x7f][\w/]*/(?:xla|xla_data|compile_options)\.proto\x12")
SYNTAX_FIELD = 12
PROBE = """
import json, jax, jaxlib.version
from jax._src import compiler
real = compiler.compile_or_get_cached
def spy(*args, **kwargs):
    print(json.dumps([jaxlib.version.__version__, jaxlib.__path__[0], args[3].SerializeAsString().hex()]))
    return real(*args, **kwargs)
compiler.compile_or_get_cached = spy
jax.jit(lambda x: x + 1).lower(1.0).compile()
"""


def descriptors(folder):
    for library in [*Path(folder).glob("libjax_common.*"), *Path(folder).glob("xla_extension.so")]:
        data = memoryview(library.read_bytes())
        for match in DESCRIPTOR.finditer(data):
            rest = data[match.start() :]
            try:
                yield Message(rest[: next(end for number, _, end in fields(rest) if number == SYNTAX_FIELD)])
            except JaxCacheError:
                continue


def learn_names(table, folder):
    for file in descriptors(folder):
        for owner in [file, *file.children(4)]:
            for enum in owner.children(5 if owner is file else 4):
                labels = table["enums"].setdefault(enum.text(1), {})
                labels.update({str(value.integer(2)): value.text(1) for value in enum.children(2)})
        for message in file.children(4):
            for field in message.children(2) if message.text(1) in LEVELS else ():
                described = [field.text(1), field.integer(5), field.text(6).rpartition(".")[2] or None]
                table[LEVELS[message.text(1)]][str(field.integer(3))] = described


def main(interpreters):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("XLA_", "JAX_"))}
    environment["JAX_PLATFORMS"] = "cpu"
    probes = [json.loads(subprocess.check_output([python, "-c", PROBE], env=environment)) for python in interpreters]
    probes.sort(key=lambda probe: version_tuple(probe[0]))
    table = {"top": {}, "build": {}, "debug": {}, "enums": {}, "releases": {}}
    for _, folder, _ in probes:
        learn_names(table, folder)
    used = {field[2] for level in LEVELS.values() for field in table[level].values()}
    table["enums"] = {name: labels for name, labels in table["enums"].items() if name in used}
    previous = {}
    for version, _, serialized in probes:
        options = bytes.fromhex(serialized)
        defaults = releases.named_options(options, table)
        table["releases"][version] = {
            "written": " ".join(map(str, sorted(releases.debug_fields(options)))),
            # Only what changed since the release before; null removes a default.
            "defaults": {
                name: defaults.get(name)
                for name in sorted({*previous, *defaults})
                if previous.get(name) != defaults.get(name)
            },
        }
        previous = defaults
    sections = [
        f'"{section}": {{\n' + ",\n".join(f' "{name}": {json.dumps(row)}' for name, row in rows.items()) + "\n}"
        for section, rows in table.items()
    ]
    Path(releases.__file__).with_suffix(".json").write_text("{\n" + ",\n".join(sections) + "\n}\n")


if __name__ == "__main__":
    main(sys.argv[1:])
