"""Which family or attack class each malicious row belongs to."""

import numpy as np
import polars as pl
from numpy.typing import NDArray

from redan.data import roles
from redan.data.cells import to_text
from redan.data.table import Table
from redan.data.values import MISSING

UNNAMED = "(unnamed)"
# Columns that say more than the label does, by `roles.key`, the likeliest first.
_COLUMNS = (
    *("family", "familyname", "malwarefamily", "avclass", "detailedlabel", "detlabel", "attackcat"),
    *("attackcategory", "attacktype", "attackname", "attacklabel", "malwaretype", "malwarecategory"),
    *("sublabel", "subclass", "multilabel", "labelname", "classname", "category", "cat", "type", "threat"),
)


def column_among(aside: list[str]) -> str | None:
    """Of the columns that describe the label, the one that names families."""
    keyed = {roles.key(name): name for name in reversed(aside)}
    return next((keyed[key] for key in _COLUMNS if key in keyed), None)


def written(table: Table) -> pl.Series:
    """Each row's family, as the input has it."""
    if table.side is None or table.family not in table.side.columns:
        return pl.Series(["malicious"]).new_from_index(0, len(table))
    return table.side[table.family]


def named(cells: pl.Series, layout: str | None) -> NDArray[np.object_]:
    """Those cells as names to show."""
    texts, prefix = to_text(cells).to_list(), "flow=" if layout == "argus" else ""
    trimmed = {text: (text or "").strip().removeprefix(prefix) for text in set(texts)}
    names = {text: UNNAMED if name.lower() in MISSING else name for text, name in trimmed.items()}
    return np.array([names[text] for text in texts], object)
