"""One line of results for each audited row."""

from typing import Any

import numpy as np
import polars as pl

from redan.auditor.referee import Verdicts
from redan.core.arrays import Bools, Ints
from redan.data import Table, indicator
from redan.rules.edits import Proposals
from redan.rules.threat import Threat

SCHEMA: dict[str, Any] = {
    "row": pl.Int64,
    "status": pl.String,
    "lower": pl.Float64,
    "upper": pl.Float64,
    "edits": pl.Map(pl.String, pl.Float64),
    "attack": pl.String,
    "queries": pl.Int64,
}
# Further fields, where an attack with limited access meets a randomised target.
CHANCE_SCHEMA: dict[str, Any] = dict.fromkeys(("chance", "chance_low", "chance_high"), pl.Float64)


def tabulate(
    table: Table,
    threat: Threat,
    audited: Ints,
    missed: Bools,
    searched: Ints,
    verdicts: Verdicts,
    budget: float,
    attack: str,
) -> pl.DataFrame:
    """`verdicts` are for audited[searched]. A row that is neither missed nor searched has no score."""
    count = len(audited)
    lower, upper = np.zeros(count), np.where(missed, 0, np.inf)
    lower[searched], upper[searched] = verdicts.lower, verdicts.upper
    status = np.select([missed, upper <= budget, lower > budget], [0, 1, 2], 3)
    evader = np.zeros(count, np.int64)
    evader[searched[verdicts.edits.row]] = np.arange(1, len(verdicts.edits.row) + 1)
    return pl.DataFrame(
        {
            "row": pl.Series(table.rows[audited], dtype=pl.Int64),
            "status": pl.Series(["missed", "evaded", "proven", "open"]).gather(status),
            "lower": lower,
            "upper": pl.Series(np.where(np.isinf(upper), np.nan, upper), nan_to_null=True),
            "edits": _edits(table, threat, verdicts.edits, evader),
            "attack": pl.Series([None, attack], dtype=pl.String).gather((evader > 0).astype(np.int64)),
            "queries": pl.repeat(None, count, dtype=pl.Int64, eager=True),
        }
    )


def _edits(table: Table, threat: Threat, edits: Proposals, evader: Ints) -> pl.Series:
    """Row i gets the edits of candidate evader[i] - 1, or none."""
    pairs = pl.DataFrame(
        {
            "owner": edits.owner + 1,
            "key": pl.Series(table.names, dtype=pl.String).gather(edits.column),
            "value": pl.Series(edits.value, dtype=pl.Float64, nan_to_null=True),
        }
    )
    grouped = pairs.group_by("owner").agg(edits=pl.struct("key", "value"))
    spread = pl.DataFrame({"owner": evader}).join(grouped, "owner", "left", maintain_order="left")
    maps = spread["edits"].fill_null([]).cast(SCHEMA["edits"])
    text = {
        indicator(column, value): (column, value)
        for column, values in table.categories.items()
        for value in values
        if threat.free[table.position[indicator(column, value)]]
    }
    if not text:
        return maps
    # A text column that changes stands as its new text, which a map of numbers cannot hold.
    raw = [
        dict(text.get(key, (key, value)) for key, value in row.items() if key not in text or value)
        for row in maps.to_list()
    ]
    return pl.Series(raw, dtype=pl.Object)
