"""Which job this process is a rank of, if any. That changes while the caches stay open."""

from __future__ import annotations

from ...runs.membership import Membership
from ..jax import distributed
from .job import Job


class Participation:
    def __init__(self, run: Membership) -> None:
        self.job: Job | None = None
        self._run = run

    def join(self) -> None:
        if self.job is None and (coordinator := distributed.coordinator()):
            job = Job(self._run, coordinator)
            job.greet()
            self.job = job

    def leave(self, *, goes_on: bool) -> None:
        job, self.job = self.job, None
        if job:
            job.leave(goes_on=goes_on)

    def forked(self) -> None:
        """The client's threads stayed with the parent."""
        self.job = None
