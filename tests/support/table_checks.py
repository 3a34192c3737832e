"""Helpers for the tests of `redan.data`."""

import numpy as np

from redan.core.arrays import to_dense
from redan.data import Labels, read_table


def read(folder, content, name="data.csv", *, column=None, malicious=(), benign=(), **options):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(path, Labels(column, malicious, benign), **options)


def cells(table):
    """The features as lists, with None for a missing cell."""
    return [[None if np.isnan(cell) else cell for cell in row] for row in to_dense(table.X).tolist()]


def said(table):
    return " ".join(table.notes)


def assert_same(table, other):
    assert table.names == other.names
    assert cells(table) == cells(other)
    np.testing.assert_array_equal(table.y, other.y)
    assert (table.layout, dict(table.categories)) == (other.layout, dict(other.categories))
