import json
from pathlib import Path

import pytest
from pydantic import TypeAdapter

import redan
from redan.report.document import TextTable
from redan.studies.adv_bot.experiments import AdvBotResult
from redan.studies.bit_level.experiments import BitLevelResult
from redan.studies.harness import PaperTable, StudySettings, add_figures
from redan.studies.mtd.experiments import MtdResult
from redan.studies.port_scan.experiments import PortScanResult
from redan.studies.view import table_blocks

STORED = Path(__file__).parents[1] / "pinned/stored"
RECORDS = {
    "adv-bot": AdvBotResult,
    "bit-level": BitLevelResult,
    "mtd": MtdResult,
    "port-scan": PortScanResult,
}


@pytest.mark.parametrize("paper", RECORDS)
def test_the_typed_record_holds_all_of_a_released_result(paper):
    stored = json.loads((STORED / paper / f"{paper}.json").read_bytes())
    adapter = TypeAdapter(RECORDS[paper])
    assert json.loads(adapter.dump_json(adapter.validate_python(stored))) == stored


def test_a_table_shows_the_mean_and_range_of_the_seeds_beside_the_papers_figure():
    tables = {}
    for repetition, values in enumerate([(0.2, 0.5), (0.4, float("nan"))]):
        add_figures(tables, [("t", "a", "x", values[0]), ("t", "b", "x", values[1])], repetition, 2)
    table = PaperTable("Title", "Why.", reported={"paper": {"a": "31"}}, averaged=True)
    rows = [
        ["a", "30.0 (20.0 to 40.0)", "31"],
        ["b", "50.0 [1 of 2 seeds]", "-"],
        ["mean", "37.5 (35.0 to 40.0)", "-"],
    ]
    assert table_blocks(table, tables["t"], "paper") == ["Why.", TextTable(["", "x", "paper"], rows)]


def test_seeds_wrap_round():
    assert StudySettings(seed=2**32 - 2).seeds() == [2**32 - 2, 2**32 - 1, 0]


@pytest.mark.parametrize(
    ("paper", "options", "message"),
    [
        ("advbot", {}, "Choose from: adv-bot"),
        ("mtd", {}, "Name their folder with `data`"),
        ("mtd", {"data": __file__}, "not a folder"),
        ("adv-bot", {"data": __file__}, "not a folder"),
        ("bit-level", {"data": __file__}, "not a folder"),
        ("port-scan", {"seed": -1}, "seed is -1"),
    ],
)
def test_a_wrong_argument_is_refused_by_its_keyword(paper, options, message):
    with pytest.raises(redan.InputError, match=message):
        redan.reproduce(paper, **options)
