"""Which family or attack class each malicious row belongs to."""

import polars as pl

from redan.data import roles
from redan.data.cells import is_missing, to_text
from redan.data.table import Table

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
        return pl.repeat("malicious", len(table), eager=True)
    return table.side[table.family]


def named(cells: pl.Series, layout: str | None) -> pl.Series:
    """Those cells as names to show."""
    text = to_text(cells)
    distinct, cell = text.unique(), pl.first()
    name = cell.str.strip_chars().str.strip_prefix("flow=" if layout == "argus" else "")
    names = distinct.to_frame().select(pl.when(is_missing(cell)).then(pl.lit(UNNAMED)).otherwise(name))
    return text.replace_strict(distinct, names.to_series(), return_dtype=pl.String).alias("family")
