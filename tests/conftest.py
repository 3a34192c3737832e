import os
import shlex
import sys
from pathlib import Path

import pytest

# The suite runs one process a core, so libraries get one thread each.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("KERAS_BACKEND", "torch")


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("REDAN_DATA"):
        pytest.skip("set REDAN_DATA to the folder of public data sets")
    return Path(os.environ["REDAN_DATA"]).resolve()


@pytest.fixture
def run(monkeypatch, capsys):
    """Run a command line; gives the exit status and all output."""
    from redan.cli import main

    def run(line):
        monkeypatch.setattr(sys, "argv", shlex.split(line))
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, "".join(capsys.readouterr())

    return run
