"""A first rules file for a table, for its owner to edit."""

import inspect

import numpy as np

from redan.core.arrays import take_columns, to_dense
from redan.core.errors import InputError
from redan.data.table import Table, indicator
from redan.rules.presets import PRESETS
from redan.rules.resolve import ZERO_ONE_BUDGET, has_counts, resolve
from redan.rules.schema import Entry, Rules, to_toml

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


def draft(table: Table, preset: str | None = None) -> str:
    """A commented rules file: the preset's, the layout's, or one in which everything may change."""
    if preset not in (None, NO_PRESET, *PRESETS):
        raise InputError(f"There is no preset {preset!r}. Choose from {', '.join(PRESETS)} or {NO_PRESET}.")
    preset = preset or table.layout
    comments: dict[int, str] = {}
    if preset in PRESETS:
        rules, about = PRESETS[preset](table), inspect.getdoc(PRESETS[preset])
        resolve(rules, table, f"the {preset} preset")
    else:
        (rules, comments), about = _open_rules(table), _OPEN
    heading = "".join(f"# {line}".rstrip() + "\n" for line in f"{_GUIDE}\n{about}".splitlines())
    return f"{heading}\n{to_toml(rules, comments)}"


def _open_rules(table: Table) -> tuple[Rules, dict[int, str]]:
    if table.open_ended and table.zero_one.all():
        # Such a file names only the features that its rows have, and a model may know more.
        return Rules(default="both", budget=ZERO_ONE_BUDGET), {}
    text = {indicator(column, value) for column, values in table.categories.items() for value in values}
    flags = [
        name for name, plain in zip(table.names, table.zero_one, strict=True) if plain and name not in text
    ]
    entries, comments = [], []
    # Beside counts, only a Boolean type shows that a column can never be more than 1.
    counts = [name for name in flags if table.dtypes.get(name) != np.bool_] if has_counts(table) else []
    if counts:
        flags = [name for name in flags if table.dtypes.get(name) == np.bool_]
        entries.append(Entry(allow="both", price=1.0, integer=True, min=0.0, names=counts))
        comments.append(
            "only 0 or 1 here, but read as counts. Move true flags to an entry with binary = true"
        )
    for names, comment in (
        (flags, "0/1 features"),
        (list(table.categories), "text columns: per change of value"),
    ):
        if names:
            entries.append(Entry(allow="both", price=1.0, binary=True, names=names))
            comments.append(comment)
    for column in np.flatnonzero(~table.zero_one):
        values = to_dense(take_columns(table.X, np.array([column])))[:, 0]
        values = values[np.isfinite(values)] if np.isfinite(values).any() else np.zeros(1)
        low, high = np.percentile(values, [25, 75])
        spread = float(high - low or values.std() or 1)
        entries.append(
            Entry(
                names=[table.names[column]],
                allow="both",
                price=min(float(f"{1 / spread:.2g}"), 1e15),
                integer=bool((values == np.round(values)).all()),
                min=0.0 if values.min() >= 0 else None,
            )
        )
        comments.append(f"a cost of 1 moves it by its spread, {spread:.3g}")
    budget = ZERO_ONE_BUDGET if table.zero_one.all() else 1.0
    return Rules(combine="sum", budget=budget, features=entries), dict(enumerate(comments))
