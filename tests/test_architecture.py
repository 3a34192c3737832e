"""The one-file recipes of docs/architecture.md, run as they stand there."""

import importlib
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from support.hardening_tables import apps

import redan
from redan.core.discovery import discover
from redan.defenses.methods import methods

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
RULES = {"default": "both"}
X, Y = apps(1500)
POINTS = np.round(10 * (X[Y == 1].mean(axis=0) - X[Y == 0].mean(axis=0))) + 0.01


class Card:
    """Stands in for the library that the page imagines."""

    __module__ = "scorecard"

    def __init__(self, points):
        self.points = points

    def total(self, rows):
        return rows @ self.points


def forget():
    discover.cache_clear()
    methods.cache_clear()


@pytest.fixture
def extended(tmp_path, monkeypatch):
    """Redan with each of the page's files in its package."""
    added = []
    for folder, name, code in re.findall(r"```python\n# src/(\S+)/(\w+)\.py\n(.*?)```", PAGE, re.DOTALL):
        (tmp_path / name).mkdir()
        (tmp_path / name / f"{name}.py").write_text(code)
        package = importlib.import_module(folder.replace("/", "."))
        monkeypatch.setattr(package, "__path__", [*package.__path__, str(tmp_path / name)])
        added.append(f"{package.__name__}.{name}")
    library = type(sys)("scorecard")
    library.Card, library.__version__ = Card, "7.1"
    monkeypatch.setitem(sys.modules, "scorecard", library)
    forget()
    yield
    forget()
    for name in added:
        sys.modules.pop(name, None)


def test_one_file_adds_a_model_library(extended, tmp_path):
    path = tmp_path / "model"
    path.write_text("SCORECARD " + " ".join(map(str, POINTS)))
    for model in (Card(POINTS), path):
        result = redan.audit(model, X, Y, rules=RULES, budget=3, limit=20)
        assert result.record["model"]["description"] == "Scorecard"
        assert result.record["versions"]["scorecard"] == "7.1"
        assert result.summary["exact"] == result.summary["detected"] > 0
    path.write_text("SCORECARD one")
    with pytest.raises(redan.InputError, match="is damaged"):
        redan.audit(path, X, Y, rules=RULES)
    path.write_text("something else")
    with pytest.raises(redan.InputError, match=r"It reads .*scorecard"):
        redan.audit(path, X, Y, rules=RULES)


def test_one_file_adds_an_attack(extended):
    options = {"rules": RULES, "budget": 40, "limit": 20, "threshold": 0, "queries": 5}
    result = redan.audit(Card(POINTS).total, X, Y, attack="copycat", **options)
    assert result.record["access"] == "labels" and result.rows["queries"].max() == 5
    assert set(result.rows.filter(status="evaded")["attack"]) == {"copycat"}
    with pytest.raises(redan.InputError, match="Did you mean 'copycat'"):
        redan.audit(Card(POINTS).total, X, Y, attack="copycats", **options)


def test_one_file_adds_a_defense(extended):
    model = redan.harden(X, Y, rules=RULES, budget=1, fpr=0.05, method="even", like=Card(POINTS), refit=False)
    assert [trial["method"] for trial in model.report.record["trials"]] == ["even", "even"]
    held = model.held_out
    assert redan.audit(model, X[held], Y[held], rules=RULES, budget=1).summary["proven"] > 0


def test_the_page_lists_the_packages_in_their_enforced_order():
    contract, _ = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    assert re.findall(r"^\| `(\w+)` \|", PAGE, re.MULTILINE) == contract["layers"][::-1]


def test_help_and_discovery_load_no_heavy_library():
    script = """
import sys, redan.cli
assert not {"numpy", "polars", "numba"} & set(sys.modules)
from redan.attacks.catalogue import named_attacks
from redan.models.libraries import libraries
assert named_attacks() and not set(libraries()) & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)
