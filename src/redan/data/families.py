"""The malware family or attack class of each malicious row, by which results are broken down."""

import numpy as np
import polars as pl
from numpy.typing import NDArray

from redan.data import roles
from redan.data.cells import to_text
from redan.data.table import Table
from redan.data.values import MISSING

UNNAMED = "(unnamed)"
# Names of columns that say more than the label does, by `roles.key`, the likeliest first.
_FAMILY_NAMES = (
    *("family", "familyname", "malwarefamily", "avclass", "detailedlabel", "detlabel", "attackcat"),
    *("attackcategory", "attacktype", "attackname", "attacklabel", "malwaretype", "malwarecategory"),
    *("sublabel", "subclass", "multilabel", "labelname", "classname", "category", "cat", "type", "threat"),
)
# Every label of CTU-13's Argus files starts with this.
_ARGUS_PREFIX = "flow="


def column_among(second_labels: list[str]) -> str | None:
    """Of the columns that describe the label, the one that names families."""
    by_key = {roles.key(name): name for name in reversed(second_labels)}
    return next((by_key[key] for key in _FAMILY_NAMES if key in by_key), None)


def family_cells(table: Table) -> pl.Series:
    """Each row's family, as the input has it. Without a family column, every row's is "malicious"."""
    if table.side is None or table.family not in table.side.columns:
        return pl.repeat("malicious", len(table), eager=True)
    return table.side[table.family]


def family_names(cells: pl.Series, layout: str | None) -> NDArray[np.object_]:
    """Cells from `family_cells` as names to show. `layout` is the table's."""
    prefix = _ARGUS_PREFIX if layout == "argus" else ""

    def shown(text: str | None) -> str:
        name = (text or "").strip().removeprefix(prefix)
        return UNNAMED if name.lower() in MISSING else name

    texts = to_text(cells).to_list()
    names = {text: shown(text) for text in set(texts)}
    return np.array([names[text] for text in texts], object)
