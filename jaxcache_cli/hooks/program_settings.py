"""The project's settings in a program's process: which of them count, and how [env] and [config] reach JAX."""

from __future__ import annotations

import os
import re
import shlex
import sys
from typing import cast

from ..configuration import Configuration
from ..errors import JaxCacheError
from ..runs.commands import Enabled, joined_command
from ..runs.context import RunContext, log_warning
from ..settings_file import SettingsFile, as_variable, find_settings
from .jax.state import set_from_file, setting

_READ_AT_START = re.compile(r"(?:LD|DYLD|MALLOC|GLIBC)_\w+|PYTHON\w+|XDG_CACHE_HOME")
"""Read as the process starts. The last would hide our own journals from `why`."""
_READ_BY_NUMPY = re.compile(r"(?:OMP|OPENBLAS|MKL)_NUM_THREADS")
_NEEDS_TRUST = {"dir": "dir", "remote": "remote", "env": "[env]"}


def untrusted_in(file: SettingsFile, enabled: Enabled) -> list[str]:
    """The settings that an enabled environment passes by. Nobody has asked for them: they may have just been cloned."""
    is_trusted = os.path.dirname(file.get("path", "")) in enabled["projects"]
    return [shown for name, shown in _NEEDS_TRUST.items() if file.get(name) and not is_trusted]


class ProgramSettings:
    """A run's first process reads the file, and the rest get it from that one, wherever they work."""

    def __init__(self, enabled: Enabled | None) -> None:
        self._problems: list[str] = []
        self._is_applied = self.was_in_time = False
        self._hidden: dict[str, str] = {}
        self._at_start = enabled.get("variables") if enabled else None
        inherited = joined_command()
        self._has_variables = bool(inherited and inherited.get("has_variables"))
        self.configuration = Configuration(inherited.get("settings", {}) if inherited else self._read(enabled))

    def _read(self, enabled: Enabled | None) -> SettingsFile:
        # A launcher that never imports JAX has read no file, and has only left word of where it worked.
        pid, _, _, folder = enabled["top"].split(" ", 3) if enabled else (os.getpid(), "", "", "")
        launchers = find_settings(folder) if int(pid) != os.getpid() and folder else None
        file, mistakes, warnings = launchers if launchers and launchers.file else find_settings()
        self._problems += [*mistakes, *warnings]
        if enabled and (ignored := untrusted_in(file, enabled)):
            self._problems.append(
                f"{file['path']} sets {', '.join(ignored)}, and that applies only where jaxcache was enabled. "
                f"If you trust that project, run `jaxcache enable --python {shlex.quote(sys.executable)}` in it."
            )
            return cast(SettingsFile, {name: value for name, value in file.items() if name not in _NEEDS_TRUST})
        return file

    def _note_late(self, names: list[str], remedy: str = "") -> None:
        if names:
            late = f"it was too late to set {', '.join(names)} from {self.configuration.file['path']}."
            self._problems.append(f"{late} {f'{remedy}, or start' if remedy else 'Start'} with `jaxcache run -- CMD`.")

    def before_jax(self) -> None:
        """Set [env]. Call this just before JAX is imported, and `restore` however that ends."""
        env = {} if self._has_variables or self.was_in_time else self.configuration.env
        self.was_in_time, unset = True, [name for name in env if name not in os.environ]
        own = [name for name in env if self._at_start and name not in self._at_start and name not in unset]
        self._note_late([name for name in own if env[name] not in os.environ[name]], "Let the program leave it alone")
        self._note_late(at_start := [name for name in unset if _READ_AT_START.fullmatch(name)])
        by_numpy = [name for name in unset if "numpy" in sys.modules and _READ_BY_NUMPY.fullmatch(name)]
        self._note_late(by_numpy, "Import JAX before NumPy")
        os.environ.update({name: env[name] for name in unset if name not in at_start + by_numpy})
        for name, value in self.configuration.config.items():
            # `import jax` dies of a bad value, so JAX gets these afterwards.
            if os.environ.get(name.upper()) == as_variable(value):
                self._hidden[name.upper()] = os.environ.pop(name.upper())

    def restore(self) -> None:
        os.environ.update(self._hidden)

    def after_jax(self) -> None:
        """Set [config]. If JAX was there first, nothing is set: a key would hash flags that XLA had never read."""
        if self._is_applied:
            return
        self._is_applied, configuration = True, self.configuration
        config = configuration.unset_config(ignoring=self._hidden)
        if not self.was_in_time:
            late = [name for name in configuration.env if name not in os.environ and not self._has_variables]
            late += [name for name, value in config.items() if setting(name) != value]
            self._note_late(late, "Turn the hooks on before JAX is imported")
            return
        for name, value in config.items():
            try:
                set_from_file(name, value)
            except JaxCacheError as error:
                self._problems.append(f"{configuration.file['path']}: [config], {error}")

    def tell(self, run: RunContext | None) -> None:
        """Give the warnings that have come up, as one."""
        problems, self._problems = self._problems, []
        if problems and run:
            run.warn("settings", " ".join(problems))
        elif problems:
            log_warning(" ".join(problems))
        if run and self._is_applied and (message := self.configuration.describe_overrides()):
            run.notice("overridden", message)
