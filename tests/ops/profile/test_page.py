"""The page and the notebook's table, in a real browser."""

import itertools
import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from jaxcache_cli.ops.profile.profile import build_profile
from jaxcache_cli.runs.reader import Runs
from jaxcache_cli.store.user import user_store

from ...journals import request, write_run
from ...support import Project, backdate

HOSTILE = "</script><img src=x onerror=alert(1)>\"'{{ 7*7 }}<!--&lt;\x1b\u202e\udc80"
AS_SHOWN = "</script><img src=x onerror=alert(1)>\"'{{ 7*7 }}<!--&lt;\\x1b\\u202e\\udc80"
NAMES = ".function > td:first-child > :first-child"
COMPILING = [230, 159, 0, 255]

PROGRAM = """
@jax.jit
def score(tokens):  # <b>ragged</b>
    return jnp.tanh(tokens).sum()

for length in range(1, 13):
    score(np.ones(length, "f4"))
jax.jit(lambda x: x + 1)(np.float32(1))
"""


@pytest.fixture(scope="module")
def browser():
    path = os.environ.get("JAXCACHE_TEST_CHROMIUM") or shutil.which("chromium")
    if not path:
        pytest.skip("needs chromium: install it, or give its path in JAXCACHE_TEST_CHROMIUM")
    with sync_playwright() as playwright:
        # No name resolves, so neither a page nor the browser's own services can reach anything.
        yield playwright.chromium.launch(executable_path=path, args=["--host-resolver-rules=MAP * ~NOTFOUND"])


@pytest.fixture(scope="module")
def tab(browser):
    """Shared, since a new one takes longer than most of these tests."""
    page, trouble = browser.new_page(), []
    page.on("request", lambda request: request.is_navigation_request() or trouble.append(request.url))
    for event in ("console", "pageerror"):
        page.on(event, lambda what: trouble.append(str(what)))
    return page, trouble


@pytest.fixture
def visit(tab):
    """Opens a file. The test fails if that asks for any other, logs anything or raises."""
    page, trouble = tab
    trouble.clear()

    def visit(path, width=1280):
        page.set_viewport_size({"width": width, "height": 720})
        page.goto(path.as_uri())
        return page

    yield visit
    page.goto("about:blank")
    assert not trouble


def page_of(project, *arguments):
    project.cli("profile", *arguments, "--html", "page.html")
    return project.root / "page.html"


def notebook_of(project):
    [run] = Runs(user_store(str(project.root / "xdg" / "jaxcache-cli"))).recent()
    path = project.root / "notebook.html"
    path.write_text(f"<!doctype html><meta charset=utf-8>{build_profile(run)._repr_html_()}", encoding="utf-8")
    return path


def names(page):
    return page.locator(NAMES).all_text_contents()


def sort_by(page, column):
    page.locator("th", has_text=column).click()


def point(page, share, lane=0):
    """A place on the screen, that far along a lane."""
    canvas = page.locator("canvas").nth(lane)
    canvas.scroll_into_view_if_needed()
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
    box = canvas.bounding_box()
    return box["x"] + share * box["width"], box["y"] + box["height"] / 2


def tooltip_at(page, share, lane=0):
    page.mouse.move(*point(page, share, lane))
    return page.locator("#tooltip:visible p").all_text_contents()


def pixel_at(page, share, lane=0):
    point(page, share, lane)
    read = "(canvas, share) => [...canvas.getContext('2d').getImageData(canvas.width * share, 1, 1, 1).data]"
    return page.locator("canvas").nth(lane).evaluate(read, share)


@pytest.fixture(scope="module")
def small(browser, tmp_path_factory):
    first = [request("step10", 10), request("step9", 2, variant=16), request("step9", 7, variant=128)]
    second = [request("embed", 1, phase="load"), request("embed", 0.5, phase="load", count=300)]
    return write_run(Project(tmp_path_factory.mktemp("small")), first, second)


@pytest.fixture(scope="module")
def small_page(small):
    return page_of(small)


@pytest.mark.jax
def test_a_real_run(project, visit):
    project.hooked(project.program(PROGRAM))
    page = visit(page_of(project))
    expect(page.locator("#split")).to_contain_text("waited for 13 requests")
    assert page.locator("#split dt").all_text_contents() == ["tracing", "lowering", "compiling", "loading"]
    assert sorted(names(page)) == ["<lambda>", "score"]

    finding = page.locator(".finding", has_text="12 variants")
    expect(finding.locator(".remedy")).to_have_text("Pad to a few lengths.")
    expect(finding.locator("mark")).to_have_text("@jax.jit")
    expect(finding.locator("pre")).to_contain_text("def score(tokens):  # <b>ragged</b>")

    page.locator("table").get_by_role("button", name="score").click()
    expect(page.locator(".variant")).to_have_count(12)
    assert any("tokens changed from f32[" in text for text in page.locator(".miss").all_text_contents())
    assert tooltip_at(page, 0.9999)[0] == "<lambda>"

    backdate(project.root / "main.py", -60)
    changed = visit(page_of(project)).locator(".finding", has_text="12 variants")
    expect(changed).to_contain_text("The source is not at hand, or has changed")
    expect(changed.locator("pre")).to_have_count(0)


def test_sorting_by_click_and_by_keyboard(small_page, visit):
    page = visit(small_page)
    assert names(page) == ["step10", "step9", "embed"]
    sort_by(page, "Total")
    assert names(page) == ["embed", "step9", "step10"]
    sort_by(page, "Variants")
    assert names(page)[0] == "step9"
    page.get_by_role("button", name="Function").press("Enter")
    assert names(page) == ["embed", "step9", "step10"]
    expect(page.locator("th[aria-sort=ascending]")).to_have_text("Function")
    page.keyboard.press("Space")
    assert names(page) == ["step10", "step9", "embed"]


def test_a_row_opens_to_its_variants_and_misses(small_page, visit):
    page = visit(small_page)
    variants = page.locator(".variant > td:first-child")
    expect(variants).to_have_count(0)
    page.get_by_role("button", name="step9").press("Enter")
    keys = [request("step9", 0, variant=size)[0]["key"].removeprefix("jit_f-")[:8] for size in (128, 16)]
    expect(variants).to_have_text([f"{keys[0]} size=128", f"{keys[1]} size=16"])
    expect(page.locator(".miss")).to_contain_text(["7.0 s: ", "2.0 s: "])
    sort_by(page, "Function")
    expect(page.locator("tbody td:first-child")).to_contain_text(["embed", "step9", "size=16", "size=128", "step10"])
    page.locator(".function", has_text="step9").click()
    expect(variants).to_have_count(0)


def test_the_filter_finds_functions_and_variants(small_page, visit):
    page = visit(small_page)
    for text, found in [("STEP", ["step10", "step9"]), ("zebra", []), ("", ["step10", "step9", "embed"])]:
        page.fill("#filter", text)
        assert names(page) == found
    page.fill("#filter", "size=128")
    expect(page.locator("#shown")).to_have_text("1 of 3 functions")
    expect(page.locator(".variant")).to_have_count(1)
    page.fill("#filter", "")
    page.check("#only-misses")
    assert names(page) == ["step10", "step9"]
    expect(page.locator(".miss")).to_have_count(3)


def test_the_filter_survives_back(small_page, visit):
    page = visit(small_page)
    page.fill("#filter", "size=128")
    page.goto("about:blank")
    page.go_back()
    expect(page.locator("#filter")).to_have_value("size=128")
    expect(page.locator(".variant")).to_have_count(1)


def test_the_first_screen_has_the_costliest_functions_and_says_that_time_is_added_up(small_page, visit):
    page = visit(small_page)
    rows = page.locator("#costliest li")
    expect(rows).to_contain_text(["step10", "step9", "embed"])
    expect(rows.locator(".spent")).to_contain_text(["10.0 s 100% compiling", "9.0 s", "100% loading"])
    expect(rows.first.locator(".reason .tag")).to_have_text("unknown")
    expect(rows.last).to_be_in_viewport(ratio=1)
    expect(page.locator("#split")).to_contain_text("added up over 2 processes")


def test_a_span_is_read_by_keyboard(small_page, visit):
    page = visit(small_page)
    page.locator(".process summary").first.focus()
    for key, text in [("Tab", "10.00 s, at 0.000 s"), ("ArrowRight", "2.00 s, at 10.000 s"), ("End", "7.00 s")]:
        page.keyboard.press(key)
        expect(page.locator("#tooltip:visible")).to_contain_text(text)


def test_the_timeline_describes_and_zooms(small_page, visit):
    page = visit(small_page)
    expect(page.locator(".process .lane")).to_have_text(["thread 7", "thread 7", "repeats, summed"])
    assert tooltip_at(page, 0.1)[:3] == ["step10", "compiling for 10.00 s, at 0.000 s", "model.py:1"]
    assert "the sum of 300 repeats" in tooltip_at(page, 1.2 / 19, lane=2)
    assert tooltip_at(page, 0.5, lane=1) == []
    assert (pixel_at(page, 0.1), pixel_at(page, 0.5, lane=1)) == (COMPILING, [0, 0, 0, 0])

    page.mouse.move(*point(page, 0.7))
    page.mouse.down()
    page.mouse.move(*point(page, 0.9))
    page.mouse.up()
    assert tooltip_at(page, 0.1)[:2] == ["step9", "compiling for 7.00 s, at 12.000 s"]
    page.get_by_role("button", name="Reset").click()
    assert tooltip_at(page, 0.1)[0] == "step10"
    for key in ("+", "ArrowRight", "ArrowRight"):
        page.locator("#lanes").press(key)
    assert tooltip_at(page, 0.1)[1] == "compiling for 2.00 s, at 10.000 s"


def test_it_reads_without_scripts(small_page, browser):
    page = browser.new_page(java_script_enabled=False)
    page.goto(small_page.as_uri())
    assert names(page) == ["step10", "step9", "embed"]
    expect(page.get_by_role("cell", name="size=128")).to_be_visible()
    expect(page.locator("#filter")).to_be_hidden()


def test_light_dark_and_a_phone(small_page, visit):
    page = visit(small_page, width=360)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert page.locator("table").evaluate("table => table.scrollWidth <= table.clientWidth")
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        text, background = page.evaluate(
            "['color', 'backgroundColor'].map(name => +getComputedStyle(document.body)[name].match(/\\d+/))"
        )
        assert (text - background if scheme == "dark" else background - text) > 180
        expect(page.locator("#split .bar .compile")).to_have_css("background-color", "rgb(230, 159, 0)")


OVERLAPS = """() => [...document.querySelectorAll("body *")].filter(each => {
    const scrolls = each.closest("pre, #ticks") || getComputedStyle(each).overflowX !== "visible";
    return !scrolls && each.clientWidth && each.scrollWidth > each.clientWidth + 1;
}).map(each => each.outerHTML.slice(0, 80))"""
IS_UNCOVERED = """() => {
    const { left, top } = document.activeElement.getBoundingClientRect();
    return document.activeElement.contains(document.elementFromPoint(left + 2, top + 2));
}"""


def test_nothing_overlaps_on_a_small_phone_and_focus_stays_in_sight(project, visit):
    name = "訓練ステップを一回だけ実行する関数" * 2
    ragged = [request(name, 100, variant=n, file=f"/gone/{name}.py", inputs=[]) for n in range(10)]
    write_run(project, ragged + [request(f"f{n}", 1) for n in range(40)], program=name)
    page = visit(page_of(project), width=320)
    expect(page.locator(".remedy code")).to_have_text("jaxcache why --all")
    page.fill("#filter", "訓練")
    assert page.evaluate("document.documentElement.scrollWidth") == 320 and page.evaluate(OVERLAPS) == []
    page = visit(page_of(project))
    page.fill("#filter", "")
    page.locator(".function button").last.focus()
    for _ in range(35):
        page.keyboard.press("Shift+Tab")
        assert page.evaluate(IS_UNCOVERED)


def test_the_users_text_stays_text(project, visit):
    source = project.root / "<img src=x>.py"
    source.write_text("# </pre></script><img src=x> {{ 7*7 }} \x1b\n")
    backdate(source, 60)
    inputs = [[["static", HOSTILE, str(number)]] for number in range(20)]
    requests = [request(HOSTILE, 1, variant=each, inputs=each, file=source, test=HOSTILE) for each in inputs]
    write_run(project, requests, run=HOSTILE, program=HOSTILE)

    page = visit(page_of(project))
    assert page.title().startswith(AS_SHOWN) and names(page) == [AS_SHOWN]
    for place in ("h1", "header .quiet", ".finding h3", ".cause", ".process summary", ".variant"):
        assert AS_SHOWN in page.locator(place).first.text_content()
    assert page.locator("mark").text_content() == "# </pre></script><img src=x> {{ 7*7 }} \\x1b"
    name, _, place, _, test = tooltip_at(page, 0.52)
    assert (name, place, test) == (AS_SHOWN, "<img src=x>.py:1", AS_SHOWN)
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 2)
    policy = page.locator("meta[http-equiv=Content-Security-Policy]").get_attribute("content")
    assert policy.startswith("default-src 'none'; script-src 'sha256-")

    notebook = visit(notebook_of(project))
    assert notebook.locator("td b").first.text_content() == AS_SHOWN
    expect(notebook.locator("p", has_text="20 variants")).to_contain_text(AS_SHOWN)
    expect(notebook.locator("img, script")).to_have_count(0)


def test_one_function_is_shown_open(project, visit):
    write_run(project, [request("kept", 1), request("other", 2)])
    page = visit(page_of(project, "kept"))
    assert names(page) == ["kept"]
    expect(page.locator(".miss")).to_contain_text(["1.0 s: "])
    expect(page.locator("#split strong")).to_have_text("3.0 s")
    expect(page.locator(".notice")).to_contain_text("the split is the whole run's")


def test_an_empty_run(project, visit):
    write_run(project, [])
    for path in (page_of(project), notebook_of(project)):
        expect(visit(path).locator("body")).to_contain_text("Nothing was traced, compiled or loaded.")


def test_a_run_of_an_older_release(project, visit):
    write_run(project, [request("f", 1)[:1]], [request("f", 0, phase="load")[:1]])
    page = visit(page_of(project))
    expect(page.locator(".notice")).to_contain_text("only the compile time is known")
    expect(page.locator(".process")).to_contain_text(["any thread", "None of its work was timed."])


def test_ten_thousand_requests(project, visit):
    numbers = itertools.count(1)
    processes = [
        [
            request(f"f{n}", n / 1000, phase="load") if n % 2 else request("ragged", 1, phase="load", variant=n)
            for n in itertools.islice(numbers, 200)
        ]
        for _ in range(50)
    ]
    page = visit(page_of(write_run(project, *processes)))
    odd = [f"f{n}" for n in range(1, 10_000, 2)]
    rows = "[...document.querySelectorAll('tbody td:first-child')].map(cell => cell.textContent.split(' ')[0])"
    assert page.evaluate(rows) == ["ragged", *odd[::-1]]
    page.dispatch_event(".function button", "click")
    shown = page.evaluate(rows)
    assert len(shown) == 10_001 and shown[5001:] == odd[::-1]
    page.dispatch_event("th[aria-sort]", "click")
    assert page.evaluate(rows)[:5001] == [*odd, "ragged"]
    page.fill("#filter", "f9999")
    assert "f9999" in names(page)
    assert tooltip_at(page, 0.001, lane=49)[0] == "f9801"


def test_the_notebooks_table(project, visit):
    write_run(project, [request(f"f{n}", n) for n in range(1, 13)])
    page = visit(notebook_of(project))
    expect(page.locator("tbody tr")).to_have_count(10)
    cells = page.locator("tbody tr").first.locator("td").all_text_contents()
    assert cells == ["f12 model.py:1", "1", "1", "0", "-", "-", "12.000", "-", "12.000", ""]
    for text in ("78.0 s compiling", "And 2 more, 3.0 s", "No findings."):
        expect(page.locator("body")).to_contain_text(text)
    page.add_style_tag(content="body { color: rgb(250, 250, 250); background: black; }")
    expect(page.locator("td").first).to_have_css("color", "rgb(250, 250, 250)")


@pytest.mark.jax
def test_the_flame_graph_shows_operations_by_file_function_and_line_and_zooms(project, visit):
    project.write("site-packages/library.py", "import jax.numpy as jnp\ndef apply(v):\n  return jnp.cos(jnp.cos(v))")
    project.write("<b>&parts.py", "def part(v):\n  return v * v + v\n")
    project.program("""
        import library
        part = __import__("<b>&parts").part
        @jax.jit
        def step(v):
            v = library.apply(library.apply(library.apply(v)))
            return part(v)
        step(1.0), jax.jit(lambda v: -v)(1.0)
    """)
    project.hooked(env={"PYTHONPATH": "site-packages"})
    page = visit(page_of(project))
    boxes = page.locator("#flame button")

    def widths():
        whole = boxes.first.bounding_box()["width"]
        return {each.text_content(): round(each.bounding_box()["width"] / whole, 2) for each in boxes.all()[1:]}

    own = {"main.py": 0.75, "step": 0.75, "main.py:13": 0.75, "apply (library.py:3)": 0.75}
    assert widths() == own | {"<b>&parts.py": 0.25, "part": 0.25, "<b>&parts.py:2": 0.25}
    page.get_by_role("button", name="part", exact=True).press("Enter")
    assert widths() == {"<b>&parts.py": 1, "part": 1, "<b>&parts.py:2": 1}
    expect(page.locator("#flame-box")).to_have_text("part: 2 operations, 25.0%")
    boxes.first.click()
    assert len(widths()) == 7
    page.locator("#flame-of").select_option(index=1)
    expect(boxes.first).to_contain_text("<lambda>")
