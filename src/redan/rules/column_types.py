"""Guessing whether each column of a table is a flag, a code or a quantity, and drafting its entry.

Where the table leaves a doubt, the guess is the one that lets the attacker do more.
"""

import re
from collections.abc import Iterable, Sequence

import numpy as np

from redan.core.arrays import Bools, Floats, take_columns
from redan.data.table import Table
from redan.rules.edits import columns_of
from redan.rules.relations.monotone import are_codes
from redan.rules.relations.sample import MANY_VALUES
from redan.rules.resolve import has_counts
from redan.rules.schema import MOST_COST, Entry

_WORD_BREAK = re.compile(r"[\W_]+|(?<=[a-z])(?=[A-Z])")
_CODE_NAME = re.compile(r"(.* )?(proto|protocol|[sd]?port|[sd]?tos|type|code|state|service|tcp flags)")
_FLAG_NAME = re.compile(r"(is|has) .*")
# Among this many counts that are each set in many rows, one would somewhere be 2.
_FEWEST_FLAGS = 8
# The upper ends of shares, percentages, bytes and 16-bit fields. One is a bound if this many rows are at it.
_NATURAL_CAPS = (1.0, 100.0, 255.0, 65535.0)
_FEWEST_AT_CAP = 5
# With more numeric columns than this, prices are rounded down to 1, 2 or 5, and columns share entries.
_MOST_OWN_ENTRIES = 12

_FLAGS = "0/1 features"
_MAYBE_COUNTS = "only 0 or 1 here, but read as counts. Move true flags to an entry with binary = true"
_CODES = "codes: any other value costs the same"
_MAYBE_CODES = "codes, perhaps: a cost of 1 crosses all their values"
_QUANTITIES = "a cost of 1 moves each by at least its interquartile range"


def _words(name: str) -> str:
    return _WORD_BREAK.sub(" ", name).strip().lower()


def named_codes(table: Table) -> Bools:
    """The columns whose names say that their numbers are labels, as protocols and ports are."""
    codes = np.zeros(len(table.names), bool)
    named = [column for column, name in enumerate(table.names) if _CODE_NAME.fullmatch(_words(name))]
    for column, values in columns_of(table.X, named).items():
        codes[column] = not table.zero_one[column] and not (values > np.floor(values)).any()
    return codes


def known_flags(table: Table, groups: Iterable[Sequence[int]]) -> Bools:
    """The columns that can never be more than 1. `groups` are sets of columns of one kind.

    Beside counts, it takes a Boolean type, a name such as `is_root`, or a whole group that stops at 1.
    """
    if not has_counts(table):
        return table.zero_one.copy()
    flags = [table.dtypes.get(name) == np.bool_ or _FLAG_NAME.fullmatch(_words(name)) for name in table.names]
    known = np.array(flags, bool) & table.zero_one
    for group in map(np.array, groups):
        if table.zero_one[group].all():
            often_set = (take_columns(table.X, group) == 1).sum(axis=0) >= MANY_VALUES
            known[group] |= np.count_nonzero(often_set) >= _FEWEST_FLAGS
    return known


def entries(table: Table, columns: Sequence[int], flags: Bools, codes: Bools) -> dict[int, tuple[Entry, str]]:
    """For each column, an entry without names, and a comment. Equal ones may be merged."""
    flag = Entry(allow="both", price=1.0, binary=True), _FLAGS
    count = Entry(allow="both", price=1.0, integer=True, min=0.0), _MAYBE_COUNTS
    shared = np.count_nonzero(~table.zero_one[columns]) > _MOST_OWN_ENTRIES
    drafted: dict[int, tuple[Entry, str]] = {}
    for column in columns:
        if table.zero_one[column]:
            drafted[column] = flag if flags[column] else count
        else:
            values = columns_of(table.X, [column])[column]
            drafted[column] = _numeric_entry(values, is_code=bool(codes[column]), shared=bool(shared))
    return drafted


def spread(values: Floats) -> float:
    """The interquartile range of finite values; or else their standard deviation, or else 1."""
    low, high = np.percentile(values, [25, 75])
    return float(high - low or values.std() or 1)


def _numeric_entry(values: Floats, is_code: bool, shared: bool) -> tuple[Entry, str]:
    values = values[np.isfinite(values)] if np.isfinite(values).any() else np.zeros(1)
    levels = np.unique(values)
    whole = bool((levels == np.round(levels)).all())
    at_cap = levels[-1] in _NATURAL_CAPS and np.count_nonzero(values == levels[-1]) >= _FEWEST_AT_CAP
    entry = Entry(
        allow="both",
        integer=whole,
        min=0.0 if levels[0] >= 0 else None,
        max=float(levels[-1]) if at_cap and len(levels) >= MANY_VALUES else None,
    )
    if is_code:
        return entry.model_copy(update={"flat_price": 1.0}), _CODES
    # This price is below both a code's and a quantity's.
    may_be_code = 1 < len(levels) < MANY_VALUES and are_codes(levels)
    width = float(np.ptp(levels)) if may_be_code else spread(values)
    price = min(float(f"{1 / width:.2g}"), MOST_COST)
    if shared:
        digit, exponent = f"{price:e}"[0], f"{price:e}".partition("e")[2]
        price = float(f"{max(step for step in '0125' if step <= digit)}e{exponent}")
    comment = _QUANTITIES if shared else f"a cost of 1 moves it by its spread, {width:.3g}"
    return entry.model_copy(update={"price": price}), _MAYBE_CODES if may_be_code and not shared else comment
