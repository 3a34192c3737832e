"""Every import and dotted name in the manual of release 0.2.0 still works."""

import pkgutil
from pathlib import Path

import pytest

NAMES = Path(__file__).with_name("manual_names.txt").read_text().split()


@pytest.mark.parametrize("name", NAMES)
def test_a_documented_name_resolves(name):
    assert pkgutil.resolve_name(name) is not None
