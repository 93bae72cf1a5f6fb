"""What each Python of an enabled environment runs as it starts. It waits for JAX, and until then does next to nothing.

The file that `jaxcache enable` writes executes this one, and calls `start`. Those files outlive an upgrade, so this
one keeps its path and that function. It must import nothing that Python has not loaded by then.
"""

import os
import sys
from time import time_ns  # Now, before a program's tests can replace it.

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_TOP_VARIABLE = "JAXCACHE_TOP"


def _top_process() -> str:
    """The process that this one's run is named for, as its pid, its group, a time and its folder.

    That is the first Python in our process group, if it is still there. A shell's job and a notebook's kernel have
    groups of their own, so they are no part of the server that they descend from.
    """
    try:
        pid, group, _ = map(int, os.environ[_TOP_VARIABLE].split()[:3])
        if os.getpgid(pid) == group == os.getpgrp():
            return os.environ[_TOP_VARIABLE]
    except (KeyError, ValueError, OSError):
        pass
    try:
        folder = os.getcwd()
    except OSError:
        folder = ""
    os.environ[_TOP_VARIABLE] = f"{os.getpid()} {os.getpgrp()} {time_ns()} {folder}"
    return os.environ[_TOP_VARIABLE]


class _Waiting:
    """An import hook that loads the rest of jaxcache when JAX or the library is looked for."""

    def __init__(self, enabled: "Any") -> None:
        self.enabled, self._variables = enabled, list(os.environ)

    def find_spec(self, name: str, path: object = None, target: object = None) -> "Any":
        if name not in ("jax", "jaxcache_cli") or self not in sys.meta_path:
            return None
        import importlib.util

        self.load()
        return importlib.util.find_spec(name)

    def load(self) -> None:
        import importlib.util

        self.stand_down()
        try:
            spec: Any = importlib.util.spec_from_file_location("_jaxcache", f"{self.enabled['package']}/__init__.py")
            package = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules.setdefault(spec.name, package))
            hooks = importlib.import_module(f"{spec.name}.hooks.start")
            hooks.install_from_environment({**self.enabled, "top": _top_process(), "variables": self._variables})
        except Exception as error:
            if os.path.isdir(self.enabled["package"]):  # Or it has been uninstalled since this process started.
                sys.stderr.write(f"jaxcache: warning: the hooks could not start, so JAX runs without them: {error}\n")

    def stand_down(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)


def start(enabled: "Any") -> None:
    # Some Pythons read such a file twice, and an environment may see another's.
    if enabled["version"] == 1 and "_jaxcache_enabled" not in vars(sys):
        waiting = vars(sys)["_jaxcache_enabled"] = _Waiting(enabled)
        _top_process()
        sys.meta_path.insert(0, waiting)
        if "jax" in sys.modules:
            waiting.load()
