import os
import shutil

import pytest
from support.browser import Browser
from support.small_audits import HOSTILE, audit

from redan.report.document import Bars, Document, Heat, Lines, Section, Series, TextTable
from redan.report.html import page

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = pytest.mark.skipif(not CHROMIUM or os.name != "posix", reason="Chromium is not on the PATH")

SHOWN_ROWS = (
    "[...document.querySelectorAll('.searchable tbody tr')].filter(r => r.offsetHeight).map(r => r.innerText)"
)
# The labels of charts that are cut off, or less than 10 pixels high.
BAD_LABELS = """[...document.querySelectorAll('svg text')].filter(text => {
    const svg = text.ownerSVGElement, own = text.getBoundingClientRect(), all = svg.getBoundingClientRect();
    const size = parseFloat(getComputedStyle(text).fontSize) * all.width / svg.viewBox.baseVal.width;
    return size < 10 || own.left < all.left - 1 || own.right > all.right + 1;
}).map(text => text.textContent)"""


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    browser = Browser(CHROMIUM, tmp_path_factory.mktemp("profile"))
    try:
        browser.start()
        yield browser
    finally:
        browser.close()


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")
    result = audit(names=HOSTILE, out=folder)
    blocks = [
        Lines(
            [Series(name, [1, 10, 1e4], [1, None, 1e6]) for name in HOSTILE], *HOSTILE[:2], "", "log", "log"
        ),
        Lines([Series("a", [0, 25_000], [-1250.5, 0.00125])], "x", "y", style="points"),
        Bars(HOSTILE, [("a", [1, 0, None, 2e7, 3, 1234.5])], "count"),
        Heat(HOSTILE, HOSTILE, [[0.1, None, 0, 1, 0.5, 0.2]] * 6, "share", scale="share"),
        TextTable(
            ["", *(f"column {n}" for n in range(12))],
            [[name, *["12.5 (10.0 to 15.0)"] * 12] for name in HOSTILE],
        ),
    ]
    every = Document(HOSTILE[0], HOSTILE[4], [], [Section(HOSTILE[3], blocks)])
    (folder / "every.html").write_text(page(every), encoding="utf-8")
    (folder / "notebook.html").write_text(f"<h1>mine</h1>{result._repr_html_()}", encoding="utf-8")
    return folder


def test_names_stay_text_and_nothing_is_fetched(browser, pages):
    for name in ("report.html", "every.html"):
        browser.open(pages / name)
        assert browser.ask("[document.images.length, document.scripts.length]") == [0, 1]
        labels = browser.ask("[...document.querySelectorAll('svg text')].map(t => t.textContent).join()")
        assert HOSTILE[1] in labels and HOSTILE[0] in browser.ask("document.body.innerText")
        requests = [sent["request"]["url"] for sent in browser.heard("Network.requestWillBeSent")]
        assert requests == [(pages / name).as_uri()]
        assert not browser.heard("Log.entryAdded") + browser.heard("Runtime.exceptionThrown")


def test_typing_filters_the_evasions(browser, pages):
    browser.open(pages / "report.html")
    every = browser.ask(SHOWN_ROWS)
    browser.ask("document.querySelector('input').focus()")
    browser.call("Input.insertText", text="CALC frac{")
    wanted = [row for row in every if "calc" in row and "frac{" in row]
    assert browser.ask(SHOWN_ROWS) == wanted and 0 < len(wanted) < len(every)
    assert browser.ask("document.querySelector('output').value") == f"{len(wanted)} of {len(every)}"


@pytest.mark.parametrize(
    ("width", "media"), [(1280, "screen"), (880, "screen"), (360, "screen"), (700, "print")]
)
def test_nothing_overflows_and_charts_stay_legible(browser, pages, width, media):
    for name in ("report.html", "every.html"):
        browser.open(pages / name, width, media=media)
        browser.ask("document.querySelectorAll('details').forEach(part => part.open = true)")
        assert browser.ask("document.documentElement.scrollWidth") <= width
        assert browser.ask(BAD_LABELS) == []


def test_charts_follow_dark_mode_but_print_light(browser, pages):
    paints = """[...document.querySelectorAll('svg text, svg path[style*="stroke:"]')]
        .map(part => getComputedStyle(part)[part.tagName == 'text' ? 'fill' : 'stroke'])"""
    seen = []
    for scheme, media in (("light", "screen"), ("dark", "screen"), ("dark", "print")):
        browser.open(pages / "report.html", scheme=scheme, media=media)
        seen.append(browser.ask(paints))
    assert len(seen[0]) > 10 and not set(seen[0]) & set(seen[1]) and seen[0] == seen[2]


def test_a_notebook_keeps_its_own_styles(browser, pages):
    browser.open(pages / "notebook.html")
    assert browser.ask("[...document.body.children].map(child => child.tagName)") == ["H1", "IFRAME"]
    assert browser.ask("document.styleSheets.length") == 0
    assert browser.ask("document.querySelector('iframe').srcdoc") == (pages / "report.html").read_text(
        "utf-8"
    )
