import shlex
import sys

import pytest

from redan.cli import main
from redan.training.synthetic import synthetic_apps


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run a command line in a folder that holds apps.csv; gives the exit status and all output."""
    monkeypatch.chdir(tmp_path)
    synthetic_apps(400).write_csv("apps.csv")

    def run(line):
        monkeypatch.setattr(sys, "argv", shlex.split(line))
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, "".join(capsys.readouterr())

    return run
