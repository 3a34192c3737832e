import subprocess
import sys
import threading
from importlib import import_module

import numpy as np
import pytest

from redan.core import startup

COMMAND = """
import atexit, sys
from redan.cli import main
atexit.register(lambda: print(sorted({"sklearn", "pandas"} & set(sys.modules))))
main()
"""


def test_a_library_is_hidden_for_a_while_and_from_one_thread(tmp_path, monkeypatch):
    for name in ("hidden_one", "hidden_two"):
        (tmp_path / f"{name}.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", [startup._blocker, *sys.meta_path])
    with startup.blocking_imports("hidden_one", "hidden_two"):
        with pytest.raises(ModuleNotFoundError):
            import_module("hidden_one")
        other = threading.Thread(target=import_module, args=["hidden_two"])
        other.start()
        other.join()
    assert sys.modules.pop("hidden_two")
    assert sys.modules.pop(import_module("hidden_one").__name__)


def test_another_programs_imports_are_left_alone(tmp_path, monkeypatch):
    (tmp_path / "not_hidden.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    finders = list(sys.meta_path)
    startup.tune_process(trains=False)
    with startup.blocking_imports("not_hidden"):
        assert sys.modules.pop(import_module("not_hidden").__name__)
    assert sys.meta_path == finders


@pytest.mark.parametrize("name", ["xgboost", "lightgbm"])
def test_a_booster_file_scores_alike_without_the_wrappers(name, tmp_path):
    library = pytest.importorskip(name)
    X = np.random.default_rng(0).integers(9, size=(200, 3)).astype(float)
    y = X[:, 0] + X[:, 1] > 8
    if name == "xgboost":
        booster = library.train({"objective": "binary:logistic", "nthread": 1}, library.DMatrix(X, y), 3)
        expected = booster.inplace_predict(X)
    else:
        settings = {"objective": "binary", "verbose": -1, "num_threads": 1}
        booster = library.train(settings, library.Dataset(X, y), 3)
        expected = booster.predict(X)
    booster.save_model(tmp_path / "model.json")
    np.savetxt(tmp_path / "rows.csv", X, delimiter=",", header="a,b,c", comments="")
    words = ["predict", "model.json", "rows.csv", "--zeros", "value", "--out", "out.csv"]
    said = subprocess.check_output([sys.executable, "-c", COMMAND, *words], cwd=tmp_path, text=True)
    assert said.splitlines()[-1] == "[]"
    assert np.loadtxt(tmp_path / "out.csv", delimiter=",", skiprows=1)[:, 1] == pytest.approx(expected)
