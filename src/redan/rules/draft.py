"""Drafting a first rules file for a table, for its owner to edit."""

import inspect
from collections.abc import Sequence
from itertools import compress

import numpy as np

from redan.core.errors import InputError
from redan.data import align
from redan.data.table import Table, indicator
from redan.rules.edits import columns_of
from redan.rules.presets import PRESETS
from redan.rules.resolve import ZERO_ONE_BUDGET, has_counts, mentioned, resolve
from redan.rules.schema import MOST_COST, Entry, Rules, to_toml

_GUIDE = """\
What an attacker may change, and at what price. A proof holds under these rules and no others.

allow    none, increase, decrease or both. On a 0/1 feature, increase adds it and decrease removes it.
price    per unit of change. A row costs the sum (or, by `combine`, the max) of price x |change|.
names    exact names; or match = ["permission :: *"] for shell patterns. A later entry overrides an earlier.

Also possible:
constraints = ["`android.telephony.SmsManager` <= SEND_SMS"]   (above the first entry)
[[one_hot]] with names or match, for features of which exactly one is set
[derived] with lines such as TotBytes = "SrcBytes + DstBytes"
"""
NO_PRESET = "none"
_OPEN = "This draft lets everything change both ways, which cannot flatter the detector. Narrow it."
_MAYBE_COUNTS = "only 0 or 1 here, but read as counts. Move true flags to an entry with binary = true"


def draft(table: Table, preset: str | None = None, remarks: Sequence[str] = ()) -> str:
    """A commented rules file: the preset's, the layout's, or one in which everything may change."""
    if preset not in (None, NO_PRESET, *PRESETS):
        raise InputError(f"There is no preset {preset!r}. Choose from {', '.join(PRESETS)} or {NO_PRESET}.")
    preset = preset or table.layout
    comments: dict[int, str] = {}
    about = _OPEN
    if preset is not None and preset in PRESETS:
        rules = PRESETS[preset](table)
        about = inspect.getdoc(PRESETS[preset]) or ""
        # A preset that does not fit the table is refused now, and not when its printout is used.
        resolve(rules, align(table, table.names, None, mentioned(rules, table))[0], f"the {preset} preset")
    elif table.implicit_zeros and table.zero_one.all():
        # Such a file names only the features that its rows have, and a model may know more.
        rules = Rules(default="both", budget=ZERO_ONE_BUDGET)
    else:
        numeric = [_numeric_entry(table, column) for column in np.flatnonzero(~table.zero_one).tolist()]
        entries = [*_zero_one_entries(table), *numeric]
        budget = 1.0 if numeric else ZERO_ONE_BUDGET
        rules = Rules(combine="sum", budget=budget, features=[entry for entry, _ in entries])
        comments = {number: comment for number, (_, comment) in enumerate(entries)}
    lines = "\n".join([_GUIDE, about, *remarks]).splitlines()
    heading = "".join(f"# {line}".rstrip() + "\n" for line in lines)
    return f"{heading}\n{to_toml(rules, comments)}"


def _zero_one_entries(table: Table) -> list[tuple[Entry, str]]:
    """The entries for text columns and for columns that hold only 0 and 1, each with its comment."""
    text = {indicator(column, value) for column, values in table.categories.items() for value in values}
    flags = [name for name in compress(table.names, table.zero_one) if name not in text]
    entries = []
    if has_counts(table):
        # Beside counts, only a Boolean type shows that a column can never be more than 1.
        if counts := [name for name in flags if table.dtypes.get(name) != np.bool_]:
            entries.append(
                (Entry(allow="both", price=1.0, integer=True, min=0.0, names=counts), _MAYBE_COUNTS)
            )
        flags = [name for name in flags if table.dtypes.get(name) == np.bool_]
    if flags:
        entries.append((Entry(allow="both", price=1.0, binary=True, names=flags), "0/1 features"))
    if table.categories:
        entry = Entry(allow="both", price=1.0, binary=True, names=list(table.categories))
        entries.append((entry, "text columns: per change of value"))
    return entries


def _numeric_entry(table: Table, column: int) -> tuple[Entry, str]:
    """An entry in which a cost of 1 moves the column by its interquartile range, and its comment."""
    values = columns_of(table.X, [column])[column]
    values = values[np.isfinite(values)] if np.isfinite(values).any() else np.zeros(1)
    low, high = np.percentile(values, [25, 75])
    spread = float(high - low or values.std() or 1)
    entry = Entry(
        names=[table.names[column]],
        allow="both",
        price=min(float(f"{1 / spread:.2g}"), MOST_COST),
        integer=bool((values == np.round(values)).all()),
        min=0.0 if values.min() >= 0 else None,
    )
    return entry, f"a cost of 1 moves it by its spread, {spread:.3g}"
