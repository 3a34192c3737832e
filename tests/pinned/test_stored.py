"""Every kind of result that release 0.2.0 stored still opens and renders, and is known as Redan's."""

import json
import shutil
from pathlib import Path

import pytest

from redan.api.reports import STUDY_VIEWS, VIEWS
from redan.cli.reproduce import PAPERS
from redan.core import output_kinds
from redan.core.outputs import check_outputs

HERE = Path(__file__).parent
RECORDS = [path for path in sorted(HERE.glob("*/*/*.json")) if path.stem in ("result", *PAPERS)]
# The demo's rows are not kept.
RECORDS = [path for path in RECORDS if path.parent.name != "demo" and path.parts[-3] != "inputs"]


def test_every_kind_of_result_has_a_fixture():
    kinds = {json.loads(path.read_text())["kind"] if path.stem == "result" else path.stem for path in RECORDS}
    assert kinds == {*VIEWS, *STUDY_VIEWS}
    assert set(STUDY_VIEWS) == set(PAPERS)


@pytest.mark.parametrize("record", RECORDS, ids=lambda path: path.parent.name)
def test_a_stored_result_renders(record, run, tmp_path):
    folder = shutil.copytree(record.parent, tmp_path / "stored")
    status, said = run(f"redan report {folder}")
    assert status == 0, said
    (page,) = folder.glob("*.html")
    assert "<table" in page.read_text("utf-8")
    assert run(f"redan report {folder} --markdown")[1].startswith("### ")
    assert (folder / record.name).read_bytes() == record.read_bytes()
    if record.stem in PAPERS:
        check_outputs(*output_kinds.study_outputs(folder, record.stem))
    else:
        check_outputs(*output_kinds.result_outputs(folder, json.loads(record.read_text())["kind"]))


@pytest.mark.parametrize(
    ("kind", "files"),
    [
        (output_kinds.EXPORT, {"model.onnx", "model.json", "model.ubj"}),
        (
            output_kinds.MODEL,
            {f"{name}.redan" for name in ["model", "safe", "linear", "forest", "mlp", "flows"]},
        ),
        (output_kinds.SCAN_DETECTOR, {"scan.redan"}),
        (output_kinds.PREDICTIONS, {"scores.csv"}),
    ],
)
def test_stored_files_are_known_by_their_contents(kind, files):
    assert {path.name for path in HERE.rglob("*") if kind.recognise(path)} == files


@pytest.mark.parametrize("suffix", ["json", "ubj"])
def test_a_booster_that_xgboost_fitted_is_no_export(suffix, tmp_path):
    xgboost = pytest.importorskip("xgboost")
    rows = [[row % 2, row % 3] for row in range(40)]
    booster = xgboost.train({"nthread": 1}, xgboost.DMatrix(rows, [row[0] for row in rows]), 2)
    booster.save_model(tmp_path / f"model.{suffix}")
    assert not output_kinds.EXPORT.recognise(tmp_path / f"model.{suffix}")
