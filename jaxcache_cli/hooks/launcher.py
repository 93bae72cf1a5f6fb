"""How an interpreter that lacks this package is started with it, or without."""

import os

from ..settings import PARENT_VARIABLE

BOOT_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot")
LAUNCHER = os.path.join(BOOT_FOLDER, "sitecustomize.py")

_ANY_BOOT_FOLDER = "/jaxcache_cli/hooks/boot"


def python_path(environment: dict[str, str]) -> list[str]:
    """The items of PYTHONPATH. An empty item is the working directory, though an empty variable has no items."""
    return environment["PYTHONPATH"].split(os.pathsep) if environment.get("PYTHONPATH") else []


def plain_environment() -> dict[str, str]:
    """Our environment, less what would turn the hooks on in a child, whichever installation they are of."""
    environment = {name: value for name, value in os.environ.items() if name != PARENT_VARIABLE}
    paths = [path for path in python_path(environment) if not path.endswith(_ANY_BOOT_FOLDER)]
    environment.pop("PYTHONPATH", None)
    return environment | ({"PYTHONPATH": os.pathsep.join(paths) or os.curdir} if paths else {})


def add_hooks(environment: dict[str, str]) -> dict[str, str]:
    return environment | {"PYTHONPATH": os.pathsep.join([BOOT_FOLDER, *python_path(environment)])}
