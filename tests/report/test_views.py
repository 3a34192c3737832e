import csv
import json
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import matplotlib
import pytest
from markdown_it import MarkdownIt
from support.small_audits import HOSTILE, audit, line

import redan
from redan.cli.report import report
from redan.core.text import escape_controls
from redan.report import audit as view
from redan.report import evasions
from redan.report.document import Bullets, Command, Document, Facts, Section, TextTable
from redan.report.html import page
from redan.report.markdown import markdown, summary
from redan.report.text import document_lines

TRICKS = [*HOSTILE, "- item", "1. item", "> *a* _b_ ~~c~~ <b>|&amp;", "    code", "===", "[a]: b", "![a][b]"]


def everywhere(text):
    blocks = [
        text,
        Facts([(text, text)] * 2),
        Bullets([text]),
        TextTable([text, "n"], [[text, "1"], [text]], text),
    ]
    return Document(text, text, blocks, [Section(text, [Command(["redan", text], text)])])


@pytest.mark.parametrize("text", TRICKS, ids=range(len(TRICKS)))
def test_any_text_stays_text_in_markdown_and_the_terminal(text):
    def parsed(source):
        tokens = (
            MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(source.replace("<!-- -->", ""))
        )
        return [part for token in tokens for part in token.children or [token]]

    for render in (markdown, summary):
        plain, tricky = (parsed(render(everywhere(word))) for word in ("word", text))
        assert [token.type for token in tricky] == [token.type for token in plain]
        assert sum(token.content == escape_controls(text).strip() for token in tricky) >= 8
        assert "@admin" not in render(everywhere(text)).split("```sh")[0]
    assert all(line.isprintable() for line in document_lines(everywhere(text)))


def test_evasions_as_csv_hold_no_formula(tmp_path, capsys):
    result = audit(names=HOSTILE, out=tmp_path)
    report(tmp_path, csv=True)
    lines = capsys.readouterr().out.splitlines()
    rows = list(csv.reader(lines))[1:]
    assert [int(row[0]) for row in rows] == result.rows.filter(status="evaded")["row"].to_list()
    assert any("=cmd" in row[2] for row in rows)
    for separator in ",;":
        cells = [cell for row in csv.reader(lines, delimiter=separator) for cell in row]
        assert not any(cell.startswith(("=", "+", "-", "@")) for cell in cells)


def test_a_page_depends_on_its_document_alone():
    document = audit().document()
    first = page(document)
    with matplotlib.rc_context({"text.usetex": True, "axes.facecolor": "red", "lines.linewidth": 9}):
        assert page(document) == first
        assert matplotlib.rcParams["lines.linewidth"] == 9


def test_matplotlib_waits_for_a_chart():
    code = "import sys, redan.api, redan.report.html; print('matplotlib' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code]).strip() == b"False"


def test_the_verdict_never_counts_open_rows_as_kept():
    record = audit().record
    record["data"]["malicious"] = 100

    def verdict(proven, open_, **changes):
        counts = {
            "malicious": 100,
            "detected": 90,
            "missed": 10,
            "proven": proven,
            "open": open_,
            "evaded": 90 - proven - open_,
        }
        summary = record["summary"] | counts | {"proven_share": proven / 100, "features": []}
        return view.document(record | changes | {"summary": summary}).verdict

    assert "gets 80.0% of the malicious samples past" in verdict(20, 0)
    assert "may change up to 2 features. With no edits, the detector catches 90.0%" in verdict(20, 0)
    assert "gets between 50.0% and 80.0% of" in verdict(20, 30)
    assert "gets between 10.0% and 100% of" in verdict(0, 90)
    assert "gets 10.0% of" in verdict(90, 0) and "gets 100% of" in verdict(0, 0)
    assert "does not prove the others safe" in verdict(0, 90, attack="adv-bot")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"limit": 3, "budget": 0}, "none of 3 randomly drawn malicious samples"),
        ({"rules": {"default": "none"}}, "may change nothing"),
        ({"rules": {"default": "increase"}}, "add up to 2 features, within the rules"),
        ({"threshold": -100}, "flags 100% of the benign ones"),
        ({"access": "labels", "queries": 0, "threshold": 6}, "with limited access got 97.9%"),
    ],
)
def test_a_verdict_that_would_flatter_says_what_it_rests_on(options, words):
    assert words in audit(**options).document().verdict and words not in audit().document().verdict


def test_a_sampled_curve_claims_no_proof_between_its_samples():
    curve = [{"budget": k / 10, "proven": 1 - k / 100, "unbroken": 1 - k / 100} for k in range(101)]
    costs, proven, unbroken = view.steps({"curve": curve})
    assert (costs[1:3], proven[1], unbroken[1]) == ([0, 0.1], 0.99, 1)


def test_families_are_shown_where_there_are_several():
    record = audit().record
    family = {"name": "Neris", "malicious": 8, "missed": 1, "evaded": 4, "proven": 3, "open": 0, "median": 2}
    for families, shown in (([family], False), ([family, family | {"name": "Rbot", "median": None}], True)):
        record["summary"]["families"] = families
        assert ("| Neris | 8 | 12.5% | 50.0% | 0% | 37.5% | 2 |" in markdown(view.document(record))) == shown


def test_a_million_rows_give_a_small_page_in_little_memory(tmp_path):
    names = [f"{n}" + '"' * 400 for n in range(6)]
    record = audit(names=names).record
    record["summary"] |= {"malicious": 10**6, "evaded": 10**6}
    short, long = (
        json.dumps({"row": 1, "status": "evaded", "upper": 1, "edits": edits}) + "\n"
        for edits in ({}, dict.fromkeys(names, 1))
    )
    # The page lists every thousandth row, and those are as long as can be.
    with (tmp_path / "rows.jsonl").open("w") as file:
        file.writelines([long + short * 999] * 1000)
    tracemalloc.start()
    document = view.document(record, evasions.read(tmp_path / "rows.jsonl", record))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    html = page(document)
    assert peak < 10e6 and 2e6 < len(html.encode()) < 10e6 and "lists 1,000 of the 1,000,000" in html
    assert len(summary(document)) < 65_536


@pytest.mark.parametrize("name", ["full", "labels"])
def test_a_released_folder_opens_rebuilds_and_compares(name, tmp_path, capsys):
    folder = shutil.copytree(Path(__file__).with_name("format1") / name, tmp_path / name)
    saved = {path: path.read_bytes() for path in folder.iterdir()}
    report(folder)
    result, html = redan.Result.load(folder), (folder / "report.html").read_text("utf-8")
    assert capsys.readouterr().out.startswith(repr(result)) and html == page(result.document())
    assert f"All {result.summary['evaded']}, the cheapest first" in html and "redan audit MODEL DATA" in html
    assert all(path.read_bytes() == content for path, content in saved.items())
    today = audit(line(), budget=1, access=name, queries=5 if name == "labels" else None)
    assert redan.compare(folder, today).differences == ["data", "sample"]
