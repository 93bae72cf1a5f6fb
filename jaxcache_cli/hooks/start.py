"""Turns the hooks on and off. It imports little, since every Python process under `jaxcache run` loads it."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any, TypeVar

    from ..runs.commands import Enabled
    from ..settings_file import SettingsFile
    from .lookup import Preview
    from .program_settings import ProgramSettings
    from .session import Session

    T = TypeVar("T")

# Not imported, since the top of the package names the whole library, which is a layer above this one.
__version__: str = sys.modules[__name__.removesuffix(".hooks.start")].__version__

_PUBLIC_NAME = "jaxcache_cli"

_session: Session | None = None
_settings: ProgramSettings | None = None
_enabled: Enabled | None = None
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
    _stands_aside = True
    _warn_of_versions(getattr(first, "__version__", "unknown"), __version__)
    return sys.modules[__name__]


def _warn_of_versions(hooked: str, imported: str) -> None:
    if "_jaxcache_has_warned" not in vars(sys):
        vars(sys)["_jaxcache_has_warned"] = True
        sys.stderr.write(
            f"jaxcache: warning: another version of jaxcache, {hooked}, has the hooks of this process, and the program "
            f"imports {imported}, whose install() and uninstall() then do nothing. Use one version for both.\n"
        )


def _check_imported_copy() -> None:
    """Warn of another version that has not done so itself, since the program has called nothing that would."""
    if (imported := getattr(sys.modules.get(_PUBLIC_NAME), "__version__", __version__)) != __version__:
        _warn_of_versions(__version__, imported)


class _Library:
    """An import hook that gives `jaxcache_cli`, but none of its dependencies. It comes last, after an installed one."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != _PUBLIC_NAME:
            return None
        import importlib.util

        return importlib.util.spec_from_file_location(name, f"{os.path.dirname(os.path.dirname(__file__))}/__init__.py")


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
            if self in sys.meta_path:
                _or_warn(_prepare)
            try:
                execute(module)
            finally:
                if _settings:
                    _settings.restore()
            if self in sys.meta_path:
                sys.meta_path.remove(self)
                _hook()

        loader.exec_module = execute_and_hook
        return spec


_finder = _AfterImportingJax()


def _is_off() -> bool:
    from ..settings import is_disabled

    return _stands_aside or is_disabled()


def _program_settings() -> ProgramSettings:
    global _settings
    from .program_settings import ProgramSettings

    _settings = _settings or ProgramSettings(_enabled)
    return _settings


def _prepare() -> None:
    if not _is_off():
        _program_settings().before_jax()


def _hook() -> None:
    if _session is not None or not _is_off():
        from .jax import signals

        signals.watch()
        if _settings:  # First, so that the program computes the same even if the hooks cannot start.
            _or_warn(_settings.after_jax)
        _or_warn(_session.hook if _session else install)


def _or_warn(step: Callable[[], object]) -> None:
    def attempt() -> None:
        try:
            step()
        except Exception as error:
            from ..debug import log_swallowed

            log_swallowed(error)
            sys.stderr.write(f"jaxcache: warning: the hooks could not start, so JAX runs without them: {error}\n")

    shielded(attempt)


def shielded(function: Callable[..., T], /, *args: Any) -> T:
    """Call a public function, and let an exception from the program's signal handler out of it as it is."""
    from .jax import signals

    return signals.watched(function, *args)


def _hook_when_imported() -> None:
    if "jax" not in sys.modules and _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


def install_from_environment(enabled: Enabled | None = None) -> None:
    """Turn the hooks on for `run`, or for an enabled environment."""
    global _enabled
    if in_charge() is sys.modules[__name__] and not _stands_aside and _Library not in sys.meta_path:
        import atexit

        _enabled = enabled
        sys.meta_path.append(_Library)
        atexit.register(_check_imported_copy)
        if "jax" in sys.modules:
            _hook()
        else:
            _hook_when_imported()


def install(
    directory: str | None = None, max_size: int | None = None, read_only: bool = False, remote: str | None = None
) -> Session | None:
    from .jax import signals

    if _is_off():
        return None
    signals.watch()
    return signals.shielded(_install, directory, max_size, read_only, remote)


def _install(directory: str | None, max_size: int | None, read_only: bool, remote: str | None) -> Session:
    global _session, _last_run
    from .session import Session

    _session = _session or Session(_program_settings(), _enabled)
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
    global _session, _settings
    _settings = None
    if _finder in sys.meta_path:
        sys.meta_path.remove(_finder)
    if _session is not None:
        from .jax import signals

        session, _session = _session, None
        signals.shielded(session.unhook)
        signals.unwatch()


def leave_enabled_run() -> None:
    """End the run that this process has only because its environment is enabled, so that it can start a proper one."""
    if _session is not None and _session.run.is_root and _session.run.command.get("is_enabled"):
        uninstall()


def settings_file() -> SettingsFile:
    """The project's settings, as they count in this process."""
    from .program_settings import ProgramSettings

    settings = _settings or ProgramSettings(_enabled)
    if _settings is None and not is_coming():  # No run will.
        settings.tell(None)
    return settings.configuration.file


def seconds_compiling() -> float:
    return _session.run.journal.seconds_compiling if _session is not None and "jax" in sys.modules else 0.0


def is_coming() -> bool:
    """Whether the hooks will be on once JAX is imported."""
    return _finder in sys.meta_path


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
        if "jax" in sys.modules:
            _session.run.journal.write_out()


def preview(lowered: object) -> Preview:
    from .lookup import preview

    return preview(lowered, _session)
