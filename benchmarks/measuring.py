"""Alternates two sides and compares the best of each, because the machine is noisy."""

import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

JAXCACHE = str(Path(sys.executable).with_name("jaxcache"))
EXAMPLES = Path(__file__).parent.parent / "examples"


def timed(*command, before=None, **options):
    """A function that runs the command, and returns the seconds that it took."""

    def run():
        if before:
            before()
        started = time.perf_counter()
        subprocess.run(
            list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, check=True, **options
        )
        return time.perf_counter() - started

    return run


def _time(seconds):
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"


def print_row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


@dataclass
class Bench:
    root: Path
    entries: int
    rounds: int
    models_python: str | None
    suite_python: str | None
    baseline: str | None
    _columns: tuple[str, ...] = ()

    def heading(self, columns=("Work", "Against", "Best times", "Ratio", "Target", "Holds")):
        """Begin a table, unless the last one has these columns."""
        if columns != self._columns:
            self._columns = columns
            print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")

    def best(self, *sides):
        """The first round reads the files, and does not count."""
        rounds = [[side() for side in sides] for _ in range(self.rounds + 1)]
        return [min(times) for times in zip(*rounds[1:], strict=True)]

    def row(self, work, against, ours, theirs, *, at_most=None, faster=None):
        ratio = f"{theirs / ours:,.1f}x faster" if faster else f"{ours / theirs:.2f}x"
        cells = [work, against, f"{_time(ours)}, {_time(theirs)}", ratio, "none", "-"]
        if faster or at_most:
            holds = theirs / ours >= faster if faster else ours / theirs <= at_most
            cells[-2:] = f"at least {faster:,}x" if faster else f"at most {at_most}x", "yes" if holds else "NO"
        print_row(*cells)

    def added_row(self, work, against, ours, theirs, *, under):
        times, holds = f"{_time(ours)}, {_time(theirs)}", "yes" if ours - theirs < under else "NO"
        print_row(work, against, times, f"{_time(ours - theirs)} more", f"under {_time(under)} more", holds)

    def compare(self, work, against, ours, theirs, **target):
        self.row(work, against, *self.best(ours, theirs), **target)
