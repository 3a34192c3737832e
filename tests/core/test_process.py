"""The command in a process of its own: without a writable home, and with nowhere to print."""

import os
import subprocess
import sys

import pytest

from redan.training.synthetic import synthetic_apps

REDAN = [sys.executable, "-c", "from redan.cli import main; main()"]


@pytest.fixture
def folder(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    synthetic_apps(200).write_csv("apps.csv")
    assert run("redan train apps.csv --model linear --test-out test.csv --out m.redan")[0] == 0
    return tmp_path


def test_a_report_is_made_quietly_without_a_writable_home(folder):
    # No folder can be made under a file, whoever asks. Permissions would not stop root.
    (folder / "home").touch()
    (folder / "tmp").mkdir()
    unset = ("NUMBA_CACHE_DIR", "MPLCONFIGDIR", "XDG_CACHE_HOME", "XDG_CONFIG_HOME")
    environment = {name: value for name, value in os.environ.items() if name not in unset}
    environment |= {"HOME": str(folder / "home"), "TMPDIR": str(folder / "tmp")}
    words = ["bitflip", "m.redan", "test.csv", "--flips", "1", "--limit", "20", "--jobs", "1", "--out", "run"]
    done = subprocess.run([*REDAN, *words], env=environment, capture_output=True, text=True, check=True)
    stages = [line for line in done.stderr.splitlines() if not line.startswith("Compiling")]
    assert [line for line in stages if not line.endswith("...")] == []
    (private,) = (folder / "tmp").iterdir()
    assert private.stat().st_mode & 0o777 == 0o700
    assert list(private.glob("kernels/*.kernel"))


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="the system has no device that is always full")
@pytest.mark.parametrize("line", ["--version", "--help", "rules test.csv"])
def test_a_full_standard_output_is_one_error(folder, line):
    with open("/dev/full", "w") as full:
        done = subprocess.run([*REDAN, *line.split()], stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 2
    assert done.stderr.startswith("Error: Cannot write to standard output: No space left")
    assert done.stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("line", "status"), [("--help", 0), ("audit m.redan test.csv --budget 30 --require 0.9 --jobs 1", 1)]
)
def test_a_closed_pipe_leaves_the_status_as_it_is(folder, line, status):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe:
        assert subprocess.run([*REDAN, *line.split()], stdout=pipe, stderr=pipe).returncode == status


def test_a_closed_pipe_does_not_stop_the_work(folder):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe:
        subprocess.run([*REDAN, "audit", "m.redan", "test.csv", "--out", "run"], stderr=pipe, check=True)
    assert (folder / "run/result.json").exists()
