"""How an interpreter that lacks this package is started with it, or without."""

import os

from ..settings import PARENT_VARIABLE

BOOT_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot")
LAUNCHER = os.path.join(BOOT_FOLDER, "sitecustomize.py")

_ANY_BOOT_FOLDER = "/jaxcache_cli/hooks/boot"


def child_command(python: str, module: str, *arguments: str, flags: tuple[str, ...] = ()) -> list[str]:
    """Calls `main()` of `module`, which is named from the top of this package."""
    return [python, *flags, LAUNCHER, module, *arguments]


def plain_environment() -> dict[str, str]:
    """Ours, less what would turn the hooks on in a child, whichever installation they are of."""
    environment = {name: value for name, value in os.environ.items() if name != PARENT_VARIABLE}
    paths = [
        path
        for path in environment.pop("PYTHONPATH", "").split(os.pathsep)
        if path and not path.endswith(_ANY_BOOT_FOLDER)
    ]
    return environment | ({"PYTHONPATH": os.pathsep.join(paths)} if paths else {})


def add_hooks(environment: dict[str, str]) -> dict[str, str]:
    return environment | {"PYTHONPATH": os.pathsep.join(filter(None, [BOOT_FOLDER, environment.get("PYTHONPATH")]))}
