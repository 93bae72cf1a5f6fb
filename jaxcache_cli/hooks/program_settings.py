"""The project's settings in a program's process: which of them count, and how [env] and [config] reach JAX."""

from __future__ import annotations

import os
import re
import shlex
import sys
from typing import cast

from ..configuration import Configuration
from ..runs.commands import Enabled, joined_command
from ..runs.context import RunContext, log_warning
from ..settings_file import SettingsFile, as_variable, find_settings, unknown_key
from .jax.state import set_setting, setting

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
        self._late: list[str] = []
        self._is_applied = self._was_in_time = False
        inherited = joined_command()
        self._has_variables = bool(inherited and inherited.get("has_variables"))
        self.configuration = Configuration(inherited.get("settings", {}) if inherited else self._read(enabled))

    def _read(self, enabled: Enabled | None) -> SettingsFile:
        file, mistakes, warnings = find_settings()
        self._problems += [*mistakes, *warnings]
        if enabled and (ignored := untrusted_in(file, enabled)):
            self._problems.append(
                f"{file['path']} sets {', '.join(ignored)}, which apply only where jaxcache was enabled. "
                f"If you trust that project, run `jaxcache enable --python {shlex.quote(sys.executable)}` in it."
            )
            return cast(SettingsFile, {name: value for name, value in file.items() if name not in _NEEDS_TRUST})
        return file

    def before_jax(self) -> None:
        """Set [env]. Call this just before JAX is imported."""
        self._was_in_time = True
        for name, text in () if self._has_variables else self.configuration.env.items():
            is_late = _READ_AT_START.fullmatch(name) or ("numpy" in sys.modules and _READ_BY_NUMPY.fullmatch(name))
            if not is_late:
                os.environ.setdefault(name, text)
        for name, value in self.configuration.config.items():
            # `import jax` dies of a bad value, so JAX gets these afterwards.
            if os.environ.get(name.upper()) == as_variable(value):
                del os.environ[name.upper()]

    def after_jax(self) -> None:
        """Set [config]. If JAX was there first, nothing is set: a key would hash flags that XLA had never read."""
        if self._is_applied:
            return
        self._is_applied, configuration = True, self.configuration
        self._late = [name for name in configuration.env if name not in os.environ and not self._has_variables]
        for name, value in configuration.unset_config().items():
            if self._was_in_time:
                self._set_config(name, value)
            elif setting(name) != value:
                self._late.append(name)

    def _set_config(self, name: str, value: object) -> None:
        known, path = sys.modules["jax"].config.values, self.configuration.file["path"]
        if name not in known:
            self._problems.append(f"{path}: [config], {unknown_key(name, known)}")
            return
        try:
            set_setting(name, value)
            os.environ[name.upper()] = as_variable(value)
        except (TypeError, ValueError) as error:
            self._problems.append(f"{path}: [config], {name}: {str(error).rstrip('.')}.")

    def tell(self, run: RunContext | None) -> None:
        """Give the warnings that have come up, as one."""
        problems, self._problems = self._problems, []
        if late := self._late:
            self._late = []
            problems.append(
                f"it was too late to set {', '.join(late)} from {self.configuration.file['path']}. Turn the hooks "
                "on before anything else is imported, or start the program with `jaxcache run -- CMD`."
            )
        if problems and run:
            run.warn("settings", " ".join(problems))
        elif problems:
            log_warning(" ".join(problems))
        if run and self._is_applied and (message := self.configuration.describe_overrides()):
            run.notice("overridden", message)
