"""Turns the hooks on and off. It imports little, since every Python process under `jaxcache run` loads it."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any, TypeVar

    from .lookup import Preview
    from .session import Session

    T = TypeVar("T")

# Not imported, since the top of the package names the whole library, which is a layer above this one.
__version__: str = sys.modules[__name__.removesuffix(".hooks.start")].__version__

_session: Session | None = None
_last_run: tuple[str, str] | None = None
_stands_aside = False
"""Whether another version of jaxcache has the hooks of this process."""


def in_charge() -> Any:
    """The copy of this module that has the hooks. Under `run`, a program that imports jaxcache_cli has a second.

    A copy passes no calls to one of another version. It leaves that one's hooks alone, and adds none of its own.
    """
    global _stands_aside
    first = vars(sys).setdefault("_jaxcache_hooks", sys.modules[__name__])
    if getattr(first, "__version__", None) == __version__:
        return first
    if not _stands_aside:
        _stands_aside = True
        sys.stderr.write(
            f"jaxcache: warning: another version of jaxcache has the hooks of this process, so {__version__} leaves "
            "them as they are: its install() and uninstall() do nothing. Use one version for both.\n"
        )
    return sys.modules[__name__]


class _AfterImportingJax:
    """An import hook that waits for JAX. Importing it ourselves would freeze settings that are yet to be made."""

    def __init__(self) -> None:
        self._is_searching = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "jax" or self._is_searching:
            return None
        import importlib.util

        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is None or spec.loader is None:
            return spec
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_hook(module: ModuleType) -> None:
            del loader.exec_module
            execute(module)
            if self in sys.meta_path:
                sys.meta_path.remove(self)
                _hook()

        loader.exec_module = execute_and_hook
        return spec


_finder = _AfterImportingJax()


def _hook() -> None:
    from .jax import signals

    signals.watch()
    signals.shielded(_hook_or_warn)


def _hook_or_warn() -> None:
    try:
        if _session is None:
            install()
        else:
            _session.hook()
    except Exception as error:
        from ..debug import log_swallowed

        log_swallowed(error)
        sys.stderr.write(f"jaxcache: warning: the hooks could not start, so JAX runs without them: {error}\n")


def shielded(function: Callable[..., T], /, *args: Any) -> T:
    """Call a public function, and let an exception from the program's signal handler out of it as it is."""
    from .jax import signals

    return signals.watched(function, *args)


def _hook_when_imported() -> None:
    if "jax" not in sys.modules and _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


def install_from_environment() -> None:
    if in_charge() is sys.modules[__name__] and not _stands_aside:
        if "jax" in sys.modules:
            _hook()
        else:
            _hook_when_imported()


def install(
    directory: str | None = None, max_size: int | None = None, read_only: bool = False, remote: str | None = None
) -> Session | None:
    from .jax import signals

    if _stands_aside:
        return None
    signals.watch()
    return signals.shielded(_install, directory, max_size, read_only, remote)


def _install(directory: str | None, max_size: int | None, read_only: bool, remote: str | None) -> Session:
    global _session, _last_run
    from .session import Session

    _session = _session or Session()
    _last_run = _session.run.id, _session.run.user_place
    _session.configure(directory, max_size, read_only, remote)
    if "jax" in sys.modules:
        _session.hook()
    else:
        _hook_when_imported()
    return _session


def ask_for_direct(patterns: tuple[str, ...]) -> None:
    """Turn direct mode on for these functions. Call this after `install`."""
    if _session is not None:
        shielded(_session.ask_for_direct, patterns)


def uninstall() -> None:
    global _session
    if _finder in sys.meta_path:
        sys.meta_path.remove(_finder)
    if _session is not None:
        from .jax import signals

        session, _session = _session, None
        signals.shielded(session.unhook)
        signals.unwatch()


def is_on() -> bool:
    """Whether the hooks are on. Ask only once JAX has been imported."""
    return _session is not None


def current_run() -> tuple[str, str] | None:
    """The id of this process's run, and the folder that holds its journals."""
    if _stands_aside:
        from ..runs.commands import inherited_command

        return (command["run"], command["reports"]) if (command := inherited_command()) else None
    return _last_run


def flush() -> None:
    """Bring this process's journal up to date."""
    if _session is not None:
        _session.stopwatch.flush()


def preview(lowered: object) -> Preview:
    from .lookup import preview

    return preview(lowered, _session)
