"""Finding the columns that the names and patterns in a rules file stand for."""

import fnmatch
import glob
from collections.abc import Mapping
from typing import TypeAlias

import numpy as np

from redan.core.arrays import Bools
from redan.core.errors import InputError, listing, suggestion
from redan.data.table import BaseTable, indicator
from redan.rules.schema import Rules, Selector

# The columns that each name stands for: one feature, or all the features of a text column.
Lookup: TypeAlias = Mapping[str, list[int]]


def name_lookup(table: BaseTable) -> Lookup:
    """Every name that rules for this table may use."""
    lookup = {name: [column] for name, column in table.position.items()}
    for name, values in table.categories.items():
        lookup[name] = [table.position[indicator(name, value)] for value in values]
    return lookup


def matching(pattern: str, lookup: Lookup) -> list[str]:
    """The names that match a shell pattern, case included."""
    if not glob.has_magic(pattern):
        return [pattern] if pattern in lookup else []
    return [name for name in lookup if fnmatch.fnmatchcase(name, pattern)]


def select(selector: Selector, lookup: Lookup, place: str) -> list[int]:
    """The columns that an entry names or matches. `place` says which entry it is, for errors."""
    if not selector.names and not selector.match:
        raise InputError(f"{place} names no column. Give it `names` or `match`, or delete it.")
    names = list(selector.names)
    if unknown := [name for name in names if name not in lookup]:
        hint = suggestion(unknown[0], lookup) or " Check that these rules are for this data."
        if ".." in unknown[0] or "*" in unknown[0]:
            hint = " Ranges and patterns go under `match`."
        raise InputError(f"{place} names {listing(unknown)}, which the data's features do not include.{hint}")
    for pattern in selector.match:
        found = matching(pattern, lookup)
        if not found:
            raise InputError(f"in {place}, {pattern!r} matches no feature. Check its spelling and its case.")
        names += found
    return sorted({column for name in names for column in lookup[name]})


def entry_columns(rules: Rules, table: BaseTable) -> list[list[int]]:
    """The columns of each entry under [[features]]."""
    lookup = name_lookup(table)
    return [select(entry, lookup, f"features entry {k}") for k, entry in enumerate(rules.features, 1)]


def covered_by_entries(rules: Rules, table: BaseTable) -> Bools:
    """The columns that some entry names or matches, so that the default does not apply to them."""
    covered = np.zeros(len(table.names), bool)
    for columns in entry_columns(rules, table):
        covered[columns] = True
    return covered


def frozen_by_name(rules: Rules, table: BaseTable) -> Bools:
    """The columns that an entry with allow = "none" lists under `names`."""
    lookup = name_lookup(table)
    named = np.zeros(len(table.names), bool)
    for entry in rules.features:
        if entry.allow == "none":
            named[[column for name in entry.names for column in lookup[name]]] = True
    return named
