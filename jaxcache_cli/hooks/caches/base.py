"""The cache that JAX is given: the part that is the same for a folder and for a URL."""

from __future__ import annotations

import abc
from typing import NamedTuple

from ...encoding import to_json
from ...formats import entry
from ...keys.fields import Seen
from ...keys.names import hash_of, short_name
from ...keys.record import Components
from ...runs.crashes import Crashes
from ...runs.events import CacheChosen
from ...runs.membership import Membership
from ...settings import Location
from ...store.backends.folder import FolderStore
from ...store.history import History
from ...store.user.folder import CompanionStore
from .. import hazards
from ..capture.recorder import Recorder
from ..jax import state
from ..job.job import Job
from ..job.participation import Participation
from ..request import Candidate, Damage, Fate, Request

LEFT_TO_ANOTHER = Fate("kept", "another rank stores it")


class CacheSettings(NamedTuple):
    max_size: int | None = None
    """From `run` or `install`. None leaves the cap to JAX's own setting, and -1 is no cap."""
    read_only: bool = False
    remote: str | None = None
    load_ahead: bool = True


class HookedCache(abc.ABC):
    is_on_this_machine: bool

    def __init__(
        self, run: Membership, participation: Participation, location: Location, settings: CacheSettings
    ) -> None:
        self.run, self.location, self.settings = run, location, settings
        self._participation = participation
        self.is_read_only = settings.read_only
        self.recorder = Recorder(run, location.place)
        self.history = History(CompanionStore(location.place, run.user_place))
        """Where notes are written."""
        self.crashes = Crashes(location.place, run.user_place, run.command["command"])
        self.damaged: set[str] = set()
        """The keys whose entries here failed their checks, and are to be replaced."""
        self._histories = [self.history]

    @property
    def job(self) -> Job | None:
        return self._participation.job

    @abc.abstractmethod
    def _mark(self, job: Job) -> str:
        """The same for the ranks of a job that have this very cache."""

    def takes(self, chore: str, request: Request) -> bool:
        """Of the ranks that share this cache, only one does each thing for a key."""
        if (job := self.job) is None or self.is_read_only or not request.has_reached_store:
            return True
        return job.takes(f"{self._mark(job)}/{chore}/{hash_of(request.key)}")

    def takes_for_all(self, chore: str) -> bool:
        """For what is written to the user's own folder if the cache is read-only. Ranks may share that too."""
        return (job := self.job) is None or job.takes(chore if self.is_read_only else f"{self._mark(job)}/{chore}")

    def offer_to_store(self, request: Request) -> bool:
        request.is_keeper = self.takes("store", request)
        return request.is_keeper

    @abc.abstractmethod
    def has(self, key: str) -> bool: ...

    @abc.abstractmethod
    def read(self, key: str) -> Candidate | None: ...

    @abc.abstractmethod
    def _store(self, request: Request | None, key: str, value: bytes) -> Fate: ...

    @abc.abstractmethod
    def discard_damaged(self, key: str) -> bool:
        """Remove a damaged entry that nothing has replaced, if that is safe. Return whether the key is now empty."""

    def put(self, request: Request | None, key: str, value: bytes) -> Fate:
        if self.is_read_only:
            return Fate("read-only")
        if request and not self.offer_to_store(request):
            return LEFT_TO_ANOTHER
        if entry.codec_of(value) == entry.ZSTD and not entry.has_checksum(value):
            value = entry.compress(entry.decompress(value), entry.ZSTD)
        if request and hazards.has_any() and (hazard := hazards.known_crash(entry.decompress(value))):
            if request.earlier:
                request.unserved = {"reason": "load-crashed", "detail": hazard}
            return Fate("failed", hazard)  # Stock JAX would load it too.
        fate = self._store(request, key, value)
        if fate.outcome == "stored":
            self.crashes.forgive(request.stored_as or key if request else key)
        return fate

    def xla_folder(self) -> FolderStore | None:
        """Where XLA's own caches belong, if that is on this machine."""
        return None

    def set_aside(self, request: Request) -> Components | None:
        """An entry of another build of jaxlib, or of other input files, stays. Ours gets a key with those hashed in."""
        kind = request.own_obstacle["kind"] if request.own_obstacle else None
        if kind not in ("other-build", "other-inputs") or not (hashed := self.recorder.components(request)):
            return None
        if build := state.versions().build:
            hashed = hashed.changing(build=build.encode())
        is_about_inputs = request.inputs or kind == "other-inputs"
        return hashed.changing(input_files=to_json(request.inputs)) if is_about_inputs else hashed

    def recall(self, key: str) -> Seen | None:
        """What became of this key the last time that it was compiled."""
        headers = filter(None, (history.header(key) for history in self._histories))
        return max((header["seen"] for header in headers), key=lambda seen: seen["time"], default=None)

    def announce(self) -> None:
        """Tell this process's journal that the requests which follow are to this cache."""
        spelled, place, origin = self.location
        event = CacheChosen(event="cache", directory=place, spelled=spelled, origin=origin, read_only=self.is_read_only)
        self.run.journal.turn_to(event)

    def warn_of_damage(self, damage: Damage, sequel: str) -> None:
        where = {"cache": f"in {self.location.place}", "remote": "in the remote", "elsewhere": "from outside the cache"}
        problem = f"the entry {short_name(damage.key)} {where[damage.found_in]} is damaged: {damage.problem}."
        self.run.warn("corrupt", f"{problem} {sequel}")

    @abc.abstractmethod
    def forked(self) -> None:
        """Called in the child."""

    def close(self) -> None:
        self.history.trim()
