"""Add releases of JAX to jaxcache_cli/formats/releases.json, or read them again.

    python tools/release_table.py ENV/bin/python...

Give one interpreter per release, the oldest first: where an option has been renamed, the last name stands.
"""

import json
import sys
from pathlib import Path

from jaxcache_cli.formats import releases
from jaxcache_cli.workers.interpreter import learn_from


def with_changes_only(known):
    """Yield each release with only the defaults that changed since the one before. Null removes a default."""
    previous = {}
    for version, release in known.items():
        defaults = release["defaults"]
        changed = [name for name in sorted({*previous, *defaults}) if previous.get(name) != defaults.get(name)]
        yield version, {"written": release["written"], "defaults": {name: defaults.get(name) for name in changed}}
        previous = defaults


def render():
    table = releases.table() | {"releases": dict(with_changes_only(releases.table()["releases"]))}
    sections = [
        f'"{section}": {{\n' + ",\n".join(f' "{name}": {json.dumps(row)}' for name, row in rows.items()) + "\n}"
        for section, rows in table.items()
    ]
    return "{\n" + ",\n".join(sections) + "\n}\n"


def main(interpreters):
    for python in interpreters:
        print(f"Read jaxlib {learn_from(python)}.")
    Path(releases.__file__).with_suffix(".json").write_text(render())


if __name__ == "__main__":
    main(sys.argv[1:])
