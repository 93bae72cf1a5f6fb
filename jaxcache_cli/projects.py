"""Which project a folder or a program belongs to, and who is using it here."""

from __future__ import annotations

import os
import sys
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from .debug import swallowing
from .encoding import digest, to_json
from .errors import JaxCacheError
from .settings_file import OWN_FILE, SHARED_FILE, read_toml

_MARKERS = (OWN_FILE, SHARED_FILE, ".git")
_LONGEST_NAME = 200


class Project(NamedTuple):
    """One checkout of a project."""

    name: str | None
    """Its `[project].name`."""
    path: str

    @property
    def id(self) -> str:
        """What all its checkouts share."""
        return self.name or self.path

    @property
    def label(self) -> str:
        return self.name or os.path.basename(self.path) or self.path

    def named(self) -> Project:
        """The project with the name that its folder gives now, if it had none. Python 3.10 cannot read one."""
        return self if self.name else Project(_name_in(self.path), self.path)


def distinct_labels(projects: Iterable[Project]) -> dict[str, str]:
    """By id, what to call each project. Folders that would look alike get as much of their paths as it takes."""
    labels = {project.id: project.label for project in projects}
    for depth in (2, 3, 0):
        uses = Counter(labels.values())
        labels |= {each: "/".join(each.split("/")[-depth:]) for each, label in labels.items() if uses[label] > 1}
    return labels


def _name_in(folder: str) -> str | None:
    if os.path.isfile(path := os.path.join(folder, SHARED_FILE)):
        with swallowing(JaxCacheError):
            table = read_toml(path).get("project")
            name = table.get("name") if isinstance(table, dict) else None
            return name if isinstance(name, str) and 0 < len(name) <= _LONGEST_NAME else None
    return None


def find_project(start: str, known: Project | None = None) -> Project:
    """The nearest folder at or above `start` that is marked as a project's, or else `start` itself.

    `known` is one that `run` has read already, and may be the same.
    """
    folder = start = os.path.realpath(start)
    while not any(os.path.exists(os.path.join(folder, marker)) for marker in _MARKERS):
        if folder == (folder := os.path.dirname(folder)):
            return Project(None, start)
    return known if known and known.path == folder else Project(_name_in(folder), folder)


def running_project(known: Project | None = None) -> Project | None:
    """The project of this process's script or, if it has none of its own, of the working directory."""
    # While a spawned child imports its parent's script, that has the first name.
    main = sys.modules.get("__mp_main__") or sys.modules.get("__main__")
    file = getattr(main, "__file__", None) if getattr(main, "__spec__", None) is None else None
    with swallowing(OSError):
        script = os.path.realpath(file) if isinstance(file, str) else None
        return find_project(os.path.dirname(script) if script and not _is_command(script) else os.getcwd(), known)
    return None


def _is_command(script: str) -> bool:
    """Whether it was installed, like `pytest` or a worker of Ray's or ours."""
    folder, ours = os.path.dirname(script), os.path.dirname(os.path.realpath(__file__))
    is_tool = folder.endswith("/bin") and (not script.endswith(".py") or os.path.exists(f"{folder}/python"))
    return is_tool or "/site-packages/" in script or "/dist-packages/" in script or script.startswith(f"{ours}/")


def machine_id(user_place: str) -> str:
    """A name for this user on this machine. A container may have its host's name, but seldom its folders too."""
    return digest(to_json([os.uname().nodename, os.geteuid(), user_place]))[:16]
