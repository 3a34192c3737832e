import os
import shutil
from pathlib import Path

import pytest
from support.browser import Browser
from support.small_audits import HOSTILE, audit, flows_audit

from redan import api
from redan.core.text import percent
from redan.report import lookup
from redan.report.document import Bars, Document, Heat, Lines, Section, Series, TextTable
from redan.report.html import page
from redan.report.terminal import WORST_TO_BEST

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = pytest.mark.skipif(not CHROMIUM or os.name != "posix", reason="Chromium is not on the PATH")

PINNED = Path(__file__).parents[1] / "pinned"
# A stored result of every kind.
KINDS = [
    *(
        f"expected/{name}"
        for name in ("audit-forest", "audit-labels", "compare", "harden", "bitflip", "scan-audit")
    ),
    *(
        f"stored/{name}"
        for name in ("scan-hardening", "scan-lab", "adv-bot", "bit-level", "mtd", "port-scan")
    ),
]
SHOWN_ROWS = (
    "[...document.querySelectorAll('[data-rows] tbody tr')].filter(r => r.offsetHeight).map(r => r.innerText)"
)
FIGURES = "[...document.querySelectorAll('.figures b')].map(figure => figure.textContent)"
OPEN_FOLDS = "document.querySelectorAll('details').forEach(part => part.open = true)"
# The cells that are off the side of the screen, cut off, or not under a heading that shows.
HIDDEN_CELLS = """[...document.querySelectorAll('td')].filter(cell => {
    const box = cell.getBoundingClientRect(), head = cell.closest('table').tHead;
    const labelled = head.offsetHeight || getComputedStyle(cell, '::before').content != 'none';
    return !labelled || box.left < 0 || box.right > cell.closest('.table').getBoundingClientRect().right + 1
        || cell.scrollWidth > cell.clientWidth + 1;
}).map(cell => cell.textContent)"""
# The words that lie on two lines. Prose may break after a hyphen, but options and numbers may not.
SPLIT_WORDS = """(() => {
    const split = [], texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
    for (let text; text = texts.nextNode();) {
        if (text.parentElement.closest('script, style, svg')) continue;
        const words = text.parentElement.closest('pre') ? /\\S+/g : /--[\\w-]+|[\\d.]+e-\\d+|[\\w.,%]+/g;
        for (const word of text.data.matchAll(words)) {
            const range = new Range();
            range.setStart(text, word.index);
            range.setEnd(text, word.index + word[0].length);
            const lines = new Set([...range.getClientRects()].filter(box => box.width).map(box => box.top));
            if (lines.size > 1) split.push(word[0]);
        }
    }
    return split;
})()"""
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


def search(browser, text):
    browser.ask("document.querySelector('[data-rows] input').select()")
    browser.call("Input.insertText", text=text)


def card_for(browser, typed, expected):
    """The text of the row's card, once it has `expected` in it."""
    search(browser, typed)
    card = "document.querySelector('.found').innerText"
    waiting = f"""new Promise(done => {{
        const look = (left) =>
            {card}.includes({expected!r}) || !left ? done({card}) : setTimeout(look, 20, left - 1);
        look(500);
    }})"""
    text = browser.ask(waiting)
    assert expected in text
    return text


def test_typing_filters_the_evasions_and_paper_says_so(browser, pages):
    browser.open(pages / "report.html")
    every = browser.ask(SHOWN_ROWS)
    search(browser, "CALC frac{")
    wanted = [row for row in every if "calc" in row and "frac{" in row]
    assert browser.ask(SHOWN_ROWS) == wanted and 0 < len(wanted) < len(every)
    browser.call("Emulation.setEmulatedMedia", media="print")
    printed = browser.ask("document.querySelector('[data-rows]').innerText")
    assert f"{len(wanted)} of the {len(every)} listed match “CALC frac{{”" in printed
    assert f"All {len(every)}" not in printed


def test_any_row_is_found_by_its_number(browser, tmp_path):
    rows = flows_audit(out=tmp_path).rows
    browser.open(tmp_path / "report.html")
    assert rows["status"].to_list() == ["missed", "evaded", "proven"]
    card_for(browser, "row 0", "Row 0 is missed: it gets through unedited")
    assert "seconds: 2 → 4 (hold 2 s longer)" in card_for(browser, "1", "Row 1 is caught unedited")
    assert browser.ask(SHOWN_ROWS) == ["1\t2\thold 2 s longer (seconds from 2 to 4)"]
    card_for(browser, "Row 2", "Row 2 is proven to stay caught")
    card_for(browser, "3", "Row 3 was not audited")
    assert not browser.heard("Runtime.exceptionThrown")


def test_rows_that_do_not_fit_the_page_are_found_in_their_file(browser, tmp_path, monkeypatch):
    monkeypatch.setattr(lookup, "MOST_BYTES", 1000)
    last = audit(out=tmp_path).rows.filter(status="evaded")["row"][-1]
    assert len((tmp_path / "rows.jsonl").read_text().splitlines()) == 142
    browser.open(tmp_path / "report.html")
    card_for(browser, str(last), "Choose the rows.jsonl")
    picker = browser.call("Runtime.evaluate", expression="document.querySelector('[type=file]')")["result"]
    browser.call("DOM.setFileInputFiles", files=[str(tmp_path / "rows.jsonl")], objectId=picker["objectId"])
    card_for(browser, str(last), f"Row {last} is caught unedited")


def test_the_shares_follow_the_budget(browser, pages):
    browser.open(pages / "report.html")
    browser.ask("document.querySelector('[type=range]').focus()")
    for budget in (2, 1, 0):
        summary = audit(budget=budget).summary
        shares = [percent(summary[status], summary["malicious"]) for status in WORST_TO_BEST]
        assert browser.ask(FIGURES) == shares
        assert f"change up to {budget} feature" in browser.ask("document.querySelector('output').value")
        browser.call("Input.dispatchKeyEvent", type="keyDown", key="ArrowLeft", windowsVirtualKeyCode=37)


@pytest.mark.parametrize(("width", "height"), [(1280, 720), (390, 760)])
def test_the_first_screen_decides(browser, tmp_path, width, height):
    flows_audit(out=tmp_path, require=0.9)
    browser.open(tmp_path / "report.html", width)
    seen = f"""[...document.querySelectorAll('header > *')]
        .filter(part => part.getBoundingClientRect().bottom < {height})
        .map(part => part.textContent).join()"""
    text = browser.ask(seen)
    for words in ("Requirement NOT met", "gets 66.7%", "hold 3 s longer", "cannot change 1", "Next step"):
        assert words in text
    assert "--good" not in browser.ask("document.querySelector('.breakdown').innerHTML")


@pytest.mark.parametrize("kind", KINDS)
def test_a_phone_hides_no_result_and_paper_splits_no_word(browser, tmp_path, kind):
    (saved,) = api.report(shutil.copytree(PINNED / kind, tmp_path / "stored"))
    # A4 less its margins is about 700 pixels wide.
    for width, media in ((390, "screen"), (700, "print")):
        browser.open(saved.page, width, media=media)
        browser.ask(OPEN_FOLDS)
        assert browser.ask("document.documentElement.scrollWidth") <= width
        assert browser.ask(HIDDEN_CELLS) == []
        assert browser.ask(SPLIT_WORDS) == []


def test_those_checks_can_fail(browser, tmp_path):
    cells = "<td>proven</td>" * 30
    (tmp_path / "bad.html").write_text(
        f"<div class=table><table><thead><tr><th>a<tbody><tr>{cells}</table></div>"
        "<p style='width:2em;overflow-wrap:anywhere'>1,000,000</p>"
    )
    browser.open(tmp_path / "bad.html", 390)
    assert "proven" in browser.ask(HIDDEN_CELLS) and browser.ask(SPLIT_WORDS) == ["1,000,000"]


@pytest.mark.parametrize(
    ("width", "media"), [(1280, "screen"), (880, "screen"), (360, "screen"), (700, "print")]
)
def test_nothing_overflows_and_charts_stay_legible(browser, pages, width, media):
    for name in ("report.html", "every.html"):
        browser.open(pages / name, width, media=media)
        browser.ask(OPEN_FOLDS)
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
