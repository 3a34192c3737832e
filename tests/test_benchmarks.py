"""The benchmarks are too slow to run here. These tests keep them in step with the source."""

import ast
import importlib
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FOLDER = ROOT / "benchmarks"
# One process for all, since the libraries take seconds to import.
HELP_OF_EACH = """
import sys
from benchmarks.__main__ import BENCHMARKS, main
for name in BENCHMARKS:
    sys.argv = ["benchmarks", name, "--help"]
    try:
        main()
    except SystemExit as stop:
        assert stop.code == 0, name
"""


def test_every_benchmark_is_listed_and_shows_its_options():
    names = runpy.run_path(str(FOLDER / "__main__.py"))["BENCHMARKS"]
    assert {path.stem.replace("_", "-") for path in FOLDER.glob("[a-z]*.py")} == set(names)
    done = subprocess.run(
        [sys.executable, "-c", HELP_OF_EACH], cwd=ROOT, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    for name in names:
        assert f"usage: python -m benchmarks {name} " in done.stdout


@pytest.mark.parametrize("path", sorted(FOLDER.rglob("[a-z]*.py")), ids=lambda path: path.stem)
def test_what_a_benchmark_imports_from_redan_exists(path):
    """Imports inside functions too, which `--help` never reaches."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and (node.module or "").partition(".")[0] == "redan":
            module = importlib.import_module(node.module)
            for alias in node.names:
                if not hasattr(module, alias.name):
                    importlib.import_module(f"{node.module}.{alias.name}")
