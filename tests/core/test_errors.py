import re
import shlex
import sys
import tomllib
from pathlib import Path

import pytest

from redan.core.errors import TOGETHER, InputError, require

ROOT = Path(__file__).parents[2]


def test_the_install_command_can_be_pasted_into_any_shell(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    monkeypatch.setattr(sys, "executable", "/my env/python")
    with pytest.raises(InputError) as caught:
        require("distributed", "--scheduler")
    assert str(caught.value).endswith(": '/my env/python' -m pip install 'dask[distributed]'")


def test_messages_name_declared_libraries_and_never_redan_itself():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    declared = {need.partition(">")[0] for needs in extras.values() for need in needs}
    assert {name for packages in TOGETHER.values() for name in shlex.split(packages)} <= declared
    for path in [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("src/**/*.py")]:
        assert not re.search(r"redan\[(?!extra)|install '?redan\b", path.read_text(encoding="utf-8")), path
