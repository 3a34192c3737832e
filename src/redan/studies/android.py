"""Finding and reading the public tables of apps' 0/1 features, for the studies mtd and bit-level."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from redan.core.arrays import Ints
from redan.core.errors import InputError
from redan.data import Table, read_table
from redan.data.reading import files_in
from redan.training.splits import distinct_rows, labels_of, row_groups

# Each data set, by the word that a file's path must hold. A file belongs to the first that matches.
DATA_SETS = {
    "drebin215": "Drebin-215",
    "defensedroid": "DefenseDroid",
    "drebin": "DREBIN",
    "sleipnir": "SLEIPNIR",
    "androzoo": "AndroZoo",
}


def data_set_files(folder: Path) -> Iterator[tuple[str, list[Path]]]:
    """The name and files of each data set under `folder`, the largest file first."""
    spellings = {
        path: "".join(filter(str.isalnum, f"{folder.resolve().name}{path.relative_to(folder)}".lower()))
        for path in sorted(files_in([folder]), key=lambda path: (-path.stat().st_size, path))
    }
    for word, name in DATA_SETS.items():
        if files := [path for path, spelling in spellings.items() if word in spelling]:
            yield name, files
        spellings = {path: spelling for path, spelling in spellings.items() if word not in spelling}


def read_apps(path: Path, min_per_class: int) -> Table:
    """A labelled table of 0/1 features, with missing cells as 0 and enough `unambiguous_rows` a class."""
    table = read_table(path)
    y = labels_of(table)
    if not table.zero_one.all():
        raise InputError(f"{path} has columns that are not 0/1. Give a table of 0/1 features.")
    table = replace(table, X=(table.X == 1).astype(np.uint8), side=None, label=None)
    count = np.bincount(y[unambiguous_rows(table)], minlength=2).min()
    if count < min_per_class:
        raise InputError(
            f"{path} has {count} distinct rows of one class. Give at least {min_per_class} of each."
        )
    return table


def unambiguous_rows(table: Table) -> Ints:
    """The position of the first of each set of equal rows, leaving out rows that occur under both labels."""
    groups = row_groups(table.X)
    rows = distinct_rows(groups, labels_of(table))
    return rows[np.bincount(groups[rows])[groups[rows]] == 1]
