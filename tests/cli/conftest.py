import pytest

from redan.training.synthetic import synthetic_apps


@pytest.fixture
def run(run, tmp_path, monkeypatch):
    """Run a command line in a folder that holds apps.csv."""
    monkeypatch.chdir(tmp_path)
    synthetic_apps(400).write_csv("apps.csv")
    return run
