"""The cache of compiled code is never stale, is shared by equal sources, and never fails a run."""

import errno
import gc
import importlib
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import redan
from redan.core import cache, jit, jit_key

SOURCE = Path(redan.__file__).parent
PROJECT = {
    "constants": "SCALE = 2.0\nOFFSET = 1.0\nUNUSED = 0\n",
    "helpers": """
from typing import NamedTuple

import constants
from redan.core import jit

class Point(NamedTuple):
    x: float
    y: float

def pick(point): ...

@jit.jitable
def first(point):
    return point.x * 1

jit.implement(pick, Point, first)

@jit.helper
def shifted(value):
    return value + constants.OFFSET
""",
    "kernels": """
from constants import SCALE
from helpers import Point, pick, shifted
from redan.core import jit

@jit.kernel
def compute(point):
    'A docstring.'
    return shifted(SCALE * pick(point))
""",
}
# Edits to the project: the module, the old text, the new text, and what the kernel then gives in place of 7.
CHANGES = {
    "a constant that is imported": ("constants", "SCALE = 2.0", "SCALE = 4.0", 13),
    "a constant that a helper reads from its module": ("constants", "OFFSET = 1.0", "OFFSET = 2.0", 8),
    "a helper": ("helpers", "value + constants", "value - constants", 5),
    "an implementation": ("helpers", "point.x * 1", "point.x * 2", 13),
    "the order of an argument's fields": ("helpers", "x: float\n    y: float", "y: float\n    x: float", 11),
}


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache/redan"


def write_project(folder, *edits):
    folder.mkdir()
    sources = dict(PROJECT)
    for module, old, new in edits:
        assert old in sources[module]
        sources[module] = sources[module].replace(old, new)
    for module, source in sources.items():
        (folder / f"{module}.py").write_text(source)
    return folder


@pytest.fixture
def compute(tmp_path, cache_folder):
    """Import an edited copy of the project from a new folder. Gives the result, and whether it compiled."""

    def compute(*edits):
        folder = write_project(tmp_path / f"copy{len(list(tmp_path.iterdir()))}", *edits)
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(folder)
            try:
                kernels = importlib.import_module("kernels")
                return kernels.compute(kernels.Point(3.0, 5.0)), bool(kernels.compute.stats.cache_misses)
            finally:
                for module in PROJECT:
                    del sys.modules[module]

    return compute


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_in_another_module_recompiles(compute, change):
    *edit, expected = CHANGES[change]
    assert compute() == (7, True)
    assert compute(edit) == (expected, True)
    # Both versions are kept.
    assert compute() == (7, False)
    assert compute(edit) == (expected, False)


def test_the_fields_of_a_tuple_passed_by_reference_are_in_the_key(compute):
    marked = ("helpers", "class Point", "@jit.by_reference\nclass Point")
    *swapped, expected = CHANGES["the order of an argument's fields"]
    assert compute(marked) == (7, True)
    assert compute(marked, swapped) == (expected, True)
    assert compute(marked) == (7, False)


def test_comments_docstrings_and_unrelated_code_reuse_the_cache(compute):
    compute()
    edits = [
        ("constants", "UNUSED = 0", "UNUSED = 1"),
        ("helpers", "@jit.helper", "# A comment.\ndef other(): ...\n@jit.helper"),
        ("kernels", "A docstring", "Another"),
    ]
    assert compute(*edits) == (7, False)


@pytest.mark.parametrize("damage", ["cut", "flipped", "folder"])
def test_a_damaged_entry_is_a_miss(compute, cache_folder, damage):
    compute()
    (entry,) = cache_folder.iterdir()
    stored = bytearray(entry.read_bytes())
    stored[len(stored) // 2] ^= 1
    entry.write_bytes(stored[:100] if damage == "cut" else stored)
    if damage == "folder":
        entry.unlink()
        entry.mkdir()
    assert compute() == (7, True)


def test_a_full_disk_costs_only_the_entry(compute, cache_folder, monkeypatch):
    def fill_up(path, content):
        path.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_up)
    assert compute() == (7, True)
    assert list(cache_folder.iterdir()) == []


def test_processes_that_compile_at_once_store_the_right_code(tmp_path, cache_folder):
    script = (
        "import sys; from kernels import *; kind = eval(sys.argv[1]);"
        "print(compute(Point(kind(3), kind(5))), len(compute.stats.cache_misses))"
    )
    project = write_project(tmp_path / "project")
    for misses in (1, 0):
        runs = [
            subprocess.Popen([sys.executable, "-c", script, kind], cwd=project, stdout=subprocess.PIPE)
            for kind in ("int", "float")
        ]
        assert [run.communicate()[0].split() for run in runs] == [[b"7.0", b"%d" % misses]] * 2


def test_the_least_recently_used_entries_go_first(cache_folder):
    for age, name in enumerate(["new", "recent", "older"]):
        cache.store(f"{name}.kernel", bytes(1000))
        os.utime(cache_folder / f"{name}.kernel", (0, time.time() - 100 * age))
    cache.load("older.kernel")
    cache.prune(cache_folder, max_bytes=2500)
    assert {path.stem for path in cache_folder.iterdir()} == {"new", "older"}


@pytest.mark.parametrize("flaw", ["shared", "link"])
def test_a_temporary_folder_that_others_control_is_not_used(tmp_path, monkeypatch, flaw):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    (kernels,) = cache.private_folders("kernels")
    if flaw == "shared":
        kernels.parent.chmod(0o777)
    else:
        kernels.parent.symlink_to(kernels.parent.rename(tmp_path / "elsewhere"))
    assert list(cache.private_folders("kernels")) == []


def test_an_object_that_the_key_cannot_describe_is_refused():
    with pytest.raises(jit_key.UnknownDependency):
        jit_key.digest(lambda: SOURCE)


def test_arrays_and_record_types_are_told_apart_by_their_contents():
    values = [np.zeros(2000), np.eye(1, 2000, 1000)[0], np.dtype([("a", "f8")]), np.dtype([("b", "f8")])]
    assert len({jit_key.digest(value) for value in values}) == len(values)


def test_every_kernel_has_a_key():
    keys = []
    for path in SOURCE.rglob("*.py"):
        if re.search(r"\bjit\.|^@\w*(entry|kernel|inner|helper)", path.read_text("utf-8"), re.MULTILINE):
            name = ".".join(("redan", *path.relative_to(SOURCE).with_suffix("").parts))
            for value in vars(importlib.import_module(name.removesuffix(".__init__"))).values():
                if hasattr(value, "py_func") or (isinstance(value, type) and hasattr(value, "_fields")):
                    keys.append(jit_key.digest(value))
    assert len(keys) > 100


def test_only_the_jit_modules_use_numba():
    pattern = re.compile(r"^\s*(from|import) (numba|llvmlite)\b|\b_nrt\b|\bnjit\b", re.MULTILINE)
    users = {path for path in SOURCE.rglob("*.py") if pattern.search(path.read_text("utf-8"))}
    assert users == set(Path(jit.__file__).parent.glob("jit*.py"))


def test_a_kernel_without_reference_counts_cannot_allocate(cache_folder):
    with pytest.raises(Exception, match="NRT"):
        jit.kernel(lambda: np.zeros(3).sum(), allocates=False)()


@jit.by_reference
class Terms(NamedTuple):
    values: np.ndarray
    negated: bool
    scale: float


@jit.by_reference
class Sums(NamedTuple):
    first: Terms
    second: Terms | None
    total: np.ndarray


@jit.helper
def add_terms(total, terms):
    if terms is not None:
        total += terms.values * (-terms.scale if terms.negated else terms.scale)


@jit.kernel
def add_sums(sums):
    add_terms(sums.total, sums.first)
    add_terms(sums.total, sums.second)


@pytest.mark.parametrize(
    "second", [None, Terms(np.arange(6, dtype=np.int8)[::2], True, 0.5)], ids=["one", "two"]
)
def test_a_tuple_passed_by_reference_has_the_fields_of_each_call(second, cache_folder):
    for scale in (2.0, 3.0):
        sums = Sums(Terms(np.array([1.0, 2.0, 4.0]) + scale, False, scale), second, np.ones(3))
        before = sys.getrefcount(sums.total)
        add_sums(sums)
        after = sys.getrefcount(sums.total)
        assert after == before
        expected = 1 + sums.first.values * scale - (0 if second is None else second.values / 2)
        assert sums.total.tolist() == expected.tolist()


def test_a_failed_compilation_leaves_the_garbage_collector_on(cache_folder):
    with pytest.raises(Exception, match="nopython"):
        jit.kernel(lambda: object())()
    assert gc.isenabled()
