import asyncio
import functools
import shlex
import shutil
import subprocess
import sys
import threading

import pytest

from jaxcache_cli import Cache
from jaxcache_cli.cli.browser import app as browser
from jaxcache_cli.projects import Project
from jaxcache_cli.store.local import LocalEntryStore
from jaxcache_cli.store.sidecars.usage_notes import CacheUser, UsageNotes, short_hash
from jaxcache_cli.units import format_seconds, format_size

from ...support import DATA, JAXCACHE, PATIENCE, snapshot, wait_for
from ..test_ls import with_seconds

HOSTILE = "[red]x[/] [@click=app.quit]\x1b[2J"


class Screen:
    def __init__(self, pilot):
        self.app, self.press = pilot.app, pilot.press

    @property
    def lines(self):
        return [strip.text for strip in self.app.screen._compositor.render_strips()]

    @property
    def rows(self):
        return [row.name for row in self.app._rows.rows]

    async def shows(self, text):
        async with asyncio.timeout(PATIENCE / 4):
            while text not in " ".join(" ".join(self.lines).replace("│", "").split()):
                await asyncio.sleep(0.01)


def browsing(test):
    @functools.wraps(test)
    def run(filled, **fixtures):
        async def drive():
            async with browser.Browser(LocalEntryStore(str(filled.cache))).run_test(size=(80, 24)) as pilot:
                filled.screen = Screen(pilot)
                try:
                    await test(filled, **fixtures)
                except TimeoutError:
                    pytest.fail("\n".join(filled.screen.lines), pytrace=False)

        asyncio.run(drive())

    return run


@pytest.fixture
def filled(project, monkeypatch):
    """Projects `big`, `small` and one with a hostile name. The first two share an entry."""
    monkeypatch.setenv("XDG_CACHE_HOME", project.env["XDG_CACHE_HOME"])
    shutil.copytree(DATA / "format-1/cache", project.cache, ignore=shutil.ignore_patterns("pins"))
    project.recorded, project.shared = project.stored(), project.add("jit_add", with_seconds(0))
    project.large, project.slow = (
        project.add("jit_large", with_seconds(2, padding=50_000)),
        project.add("jit_slow", with_seconds(90)),
    )
    uses = {
        "big": [*project.recorded, project.large, project.shared],
        "small": [project.slow, project.shared],
        HOSTILE: [project.add("jit_[bold]f", b"junk")],
    }
    for name, keys in uses.items():
        user = CacheUser(Project(name, "/gone/a"), "elsewhere")
        UsageNotes(LocalEntryStore(str(project.cache)).store).note_use(user, map(short_hash, keys))
    return project


@browsing
async def test_going_down_sorting_and_filtering(filled):
    screen, before = filled.screen, snapshot(filled.cache)
    await screen.shows("6 entries")
    assert screen.rows[:3] == ["(all)", "big", "small"] and all(len(line) == 80 for line in screen.lines)
    await screen.shows("? help q quit")
    await screen.press("s", "s")
    assert screen.rows[:3] == ["(all)", "small", "big"]
    await screen.press("j", "j", "j", "k", "enter")
    assert screen.rows == ["large", "step", "add"]
    await screen.press("slash", "T", "r")
    assert screen.rows == ["step"]
    await screen.press("q")
    await screen.shows("Nothing here")
    await screen.press("backspace", "enter", "l")
    await screen.shows("f32[16]")
    await screen.press("h", "left")
    assert screen.app._rows.current.name == "big"
    await screen.press("question_mark")
    await screen.shows("Filter as you type")
    await screen.press("q")
    assert screen.app.is_running and snapshot(filled.cache) == before


@browsing
async def test_the_pane_explains_inspects_and_compares(filled):
    screen = filled.screen
    await screen.shows("6 entries")
    await screen.press("j", "l", "slash", *"step", "enter", "l")
    await screen.shows("Used by big")
    await screen.press("tab", "end")
    await screen.shows("Operations")
    await screen.press("escape", "space", "space")
    await screen.shows("signature: batch['x'] changed from")


@browsing
async def test_users_text_stays_text(filled):
    screen = filled.screen
    await screen.shows("[red]x[/] [@click=")
    await screen.press("G", "l")
    await screen.shows("[red]x[/] [@click=app.quit]\\x1b[2J 1 entry")
    await screen.press("l")
    await screen.shows("Used by [red]x[/]")
    await screen.shows("jit_[bold]f")
    assert "\x1b" not in "".join(screen.lines)


@browsing
async def test_pinning_and_removing(filled):
    screen = filled.screen
    await screen.shows("6 entries")
    await screen.press("j", "l", "p")
    await screen.shows("Pinned 1 entry")
    assert LocalEntryStore(str(filled.cache)).pins() == {filled.large}
    await screen.press("h", "space", "d")
    plan = Cache(filled.cache).prune(keys=filled.recorded, dry_run=True)
    freed, seconds = format_size(plan.freed_bytes), format_seconds(plan.compile_seconds)
    await screen.shows(f"Chosen: big Remove 2 entries? That frees {freed}, and gives up {seconds} of compile time.")
    await screen.shows("1 entry that another project has used will stay. 1 pinned entry will stay.")
    await screen.press("enter")
    await screen.shows("Nothing was removed")
    assert len(filled.stored()) == 6
    await screen.press("d")
    await screen.shows("Remove 2 entries?")
    await screen.press("y")
    await screen.shows("4 entries")
    assert len(filled.stored()) == 4 and not set(filled.recorded) & set(filled.stored())
    await screen.press("g", "l", "slash", *"add", "enter", "d")
    await screen.shows("Remove 1 entry?")
    await screen.press("y")
    await screen.shows("Removed 1 entry")
    assert filled.shared not in filled.stored()


@pytest.fixture
def unwritable(monkeypatch):
    """Root may write anywhere."""
    monkeypatch.setattr(LocalEntryStore, "is_writable", lambda self: False)


@browsing
async def test_a_cache_that_cannot_be_written(filled, unwritable):
    screen, before = filled.screen, snapshot(filled.cache)
    await screen.shows("6 entries")
    await screen.press("p", "d", "y")
    await screen.shows("This cache cannot be written")
    assert "read-only" in screen.lines[-1] and snapshot(filled.cache) == before


@pytest.fixture
def slow_disk(monkeypatch):
    """Records, and the pane's entry, are read only once this is set."""
    ready = threading.Event()
    monkeypatch.setattr(browser, "_OUTLINED_FROM_ENTRIES", 1)
    for name in ("whole_tree", "describe_entry"):
        read = getattr(browser, name)
        monkeypatch.setattr(browser, name, lambda *given, read=read: ready.wait(PATIENCE / 4) and read(*given))
    return ready


@browsing
async def test_keys_do_not_wait_for_the_disk(filled, slow_disk):
    screen = filled.screen
    await screen.shows("Reading the records")
    await screen.press("j", "l", "slash", *"step", "enter", "l", "j")
    current = screen.app._rows.current.name
    assert len(screen.rows) == 2 and "Used by" not in "".join(screen.lines)
    slow_disk.set()
    await screen.shows("Used by big")
    while "Reading the records" in "".join(screen.lines):
        await asyncio.sleep(0.01)
    assert screen.lines[0].startswith("big > step") and screen.app._rows.current.name == current


def test_without_a_terminal_it_points_to_ls_and_no_other_command_imports_textual(filled):
    assert "jaxcache ls" in filled.fails("browse")
    check = "import sys; from jaxcache_cli.cli.app import build_app; build_app(); print('textual' in sys.modules)"
    assert filled.execute([sys.executable, "-c", check]).stdout == "False\n"


@pytest.mark.skipif(not shutil.which("tmux"), reason="needs tmux")
def test_in_tmux(filled):
    def tmux(*arguments):
        command = ["tmux", "-u", "-f", "/dev/null", "-S", "tmux", *arguments]
        return subprocess.run(command, env=filled.environment(), cwd=filled.root, capture_output=True, text=True).stdout

    def see(text, *keys):
        tmux("send-keys", *keys)  # All at once, as over a slow link.
        wait_for(lambda: text in tmux("capture-pane", "-p"))

    tmux("new-session", "-d", "-x", "80", "-y", "24", f"{shlex.join(JAXCACHE)} browse; echo status $?; sleep 600")
    try:
        see("6 entries")
        see("small  2 entries", "Down", "j", "Right")
        see("small > add", "/", "a", "d", "d", "Enter", "l")
        see("Filter as you type", "?", "x", "?")
        see("Remove 1 entry?", "x", "Left", "Left", "d")
        see("5 entries", "y")
        see("status 0", "q")
    finally:
        tmux("kill-server")
    assert filled.slow not in filled.stored() and filled.shared in filled.stored()
