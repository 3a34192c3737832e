"""The results of an audit, row by row: the chunks as they are found, and the lines of rows.jsonl."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from redan.auditor.baseline import Chunk
from redan.auditor.referee import Bounds, as_proposals
from redan.core.arrays import Bools, Floats, Ints, Matrix, cells_at
from redan.data import indicator
from redan.report.records import QuerySummary
from redan.rules.edits import Proposals
from redan.rules.threat import Threat

STATUSES = ("missed", "evaded", "proven", "open")
SCHEMA: dict[str, pl.DataType | type[pl.DataType]] = {
    "row": pl.Int64,
    "status": pl.String,
    "lower": pl.Float64,
    "upper": pl.Float64,
    "edits": pl.Map(pl.String, pl.Float64),
    "attack": pl.String,
    "queries": pl.Int64,
    "old": pl.Map(pl.String, pl.Float64),
}
# Further fields, where an attack with limited access meets a randomised target.
CHANCE_SCHEMA = dict.fromkeys(("chance", "chance_low", "chance_high"), pl.Float64)


@dataclass(frozen=True)
class Outcome:
    """What a search or an attack found in one chunk."""

    attack: str
    # The positions of the flagged rows, and for every row whether it passes unedited.
    caught: Ints
    missed: Bools
    # For the `caught` rows alone.
    bounds: Bounds
    # Further fields of rows.jsonl and of the summary, from an attack with limited access.
    columns: list[pl.Series] = field(default_factory=list)
    summary: QuerySummary = field(default_factory=QuerySummary)


@dataclass(frozen=True)
class Part:
    """A finished chunk. A row is neither missed nor caught if it has no score, or readings differ on it."""

    chunk: Chunk
    outcome: Outcome

    @property
    def X(self) -> Matrix:
        """The caught rows, which `outcome.bounds` is about."""
        return self.chunk.X[self.outcome.caught]

    def bounds(self) -> tuple[Floats, Floats]:
        """`lower` and `upper` of every row."""
        found = self.outcome
        lower, upper = np.zeros(len(found.missed)), np.where(found.missed, 0, np.inf)
        lower[found.caught], upper[found.caught] = found.bounds.lower, found.bounds.upper
        return lower, upper

    def evasions_of(self, rows: Ints, threat: Threat) -> Proposals:
        """The evasions found for these ascending rows of the chunk, as proposals for `chunk.X[rows]`."""
        edits = as_proposals(threat, self.outcome.bounds.edits)
        own = self.outcome.caught[edits.row]
        kept = np.flatnonzero(np.isin(own, rows))
        return replace(edits.take(kept), row=np.searchsorted(rows, own[kept]))

    def statuses(self, budget: float) -> Ints:
        """Each row's place in STATUSES."""
        lower, upper = self.bounds()
        return np.select([self.outcome.missed, upper <= budget, lower > budget], [0, 1, 2], 3)


def tabulate(
    parts: Iterable[Part], threat: Threat, categories: Mapping[str, tuple[str, ...]], budget: float
) -> Iterator[pl.DataFrame]:
    """The rows of each part. `categories` are the table's text columns."""
    named = {
        indicator(column, value): (column, value) for column in categories for value in categories[column]
    }
    text = {
        name: named[name]
        for name, free in zip(threat.names, threat.free, strict=True)
        if free and name in named
    }
    names = pl.Series(threat.names, dtype=pl.String)
    for part in parts:
        found = part.outcome
        lower, upper = part.bounds()
        edits = found.bounds.edits
        evader = np.zeros(len(lower), np.int64)
        evader[found.caught[edits.row]] = np.arange(1, len(edits.row) + 1)
        old = cells_at(part.chunk.X, found.caught[edits.row[edits.owner]], edits.column)
        columns = {
            "row": pl.Series(part.chunk.rows, dtype=pl.Int64),
            "status": pl.Series(STATUSES).gather(part.statuses(budget)),
            "lower": lower,
            "upper": pl.Series(np.where(np.isinf(upper), np.nan, upper), nan_to_null=True),
            "edits": _edits(names, text, edits, evader),
            "attack": pl.Series([None, found.attack], dtype=pl.String).gather((evader > 0).astype(np.int64)),
            "queries": pl.repeat(None, len(lower), dtype=pl.Int64, eager=True),
            "old": _edits(names, text, replace(edits, value=old), evader),
        }
        yield pl.DataFrame(columns).with_columns(found.columns)


def stack_chunks(chunks: list[pl.DataFrame]) -> pl.DataFrame:
    """Chunks of result rows as one frame, whose edits are Python objects if any chunk's are."""
    for key in ("edits", "old"):
        if any(key in chunk and chunk[key].dtype == pl.Object for chunk in chunks):
            chunks = [c.with_columns(pl.Series(key, c[key].to_list(), pl.Object)) for c in chunks]
    return pl.concat(chunks)


def maps_of(columns: Mapping[str, list[Any]]) -> dict[str, pl.Series]:
    """Columns of dictionaries as maps, or all as objects if a value is text. Polars takes them far slower."""
    cells = {key: [each or {} for each in column] for key, column in columns.items()}
    values = {key: list(chain.from_iterable(map(dict.values, column))) for key, column in cells.items()}
    if any(str in set(map(type, flat)) for flat in values.values()):
        return {key: pl.Series(key, column, pl.Object) for key, column in cells.items()}
    maps = {}
    for key, column in cells.items():
        names = pl.Series(list(chain.from_iterable(column)), dtype=pl.String)
        rows, start = np.arange(len(column)), np.cumsum([0, *map(len, column)])
        edits = Proposals(rows, start, np.arange(len(names)), np.array(values[key], np.float64))
        maps[key] = _edits(names, {}, edits, rows + 1).alias(key)
    return maps


def evaded_at(chunks: Iterable[pl.DataFrame], places: ArrayLike) -> Iterator[tuple[int, Ints, pl.DataFrame]]:
    """The evaded rows with these ascending ranks: each chunk's number, their indices in it, and the rows."""
    places = np.asarray(places, np.int64)
    for number, chunk in enumerate(chunks):
        evaded = (chunk["status"] == "evaded").arg_true().to_numpy()
        if len(index := evaded[places[places < len(evaded)]]):
            yield number, index, chunk[index]
        if not len(places := places[len(index) :] - len(evaded)):
            return


def json_lines(chunk: pl.DataFrame) -> bytes:
    """The rows as JSON lines, laid out as `json.dumps` does, but a column at a time, which is much faster."""
    fields = [pl.lit(f'"{column.name}": ') + _json_texts(column) for column in chunk]
    line = pl.lit("{") + pl.concat_str(fields, separator=", ") + pl.lit("}\n")
    return pl.select(line.str.join("")).item().encode()


def _json_texts(column: pl.Series) -> pl.Series:
    """Each cell as JSON. A whole number has no ".0"."""
    if column.dtype == pl.Object:
        return pl.Series([json.dumps(cell) for cell in column], dtype=pl.String)
    if column.dtype == pl.Map:
        entries = column.map.entries()
        owners = pl.DataFrame({"owner": np.repeat(np.arange(len(column)), entries.list.len())})
        flat = entries.explode().drop_nulls().struct
        pairs = _json_texts(flat.field("key")) + ": " + _json_texts(flat.field("value"))
        joined = owners.with_columns(pair=pairs).group_by("owner").agg(pl.col("pair").str.join(", "))
        empty = pl.repeat("", len(column), dtype=pl.String, eager=True)
        return "{" + empty.scatter(joined["owner"], joined["pair"]) + "}"
    if column.dtype == pl.String:
        quoted = {text: json.dumps(text) for text in column.drop_nulls().unique()}
        return column.replace(quoted).fill_null("null")
    digits = column.cast(pl.String).str.strip_suffix(".0")
    return digits.str.replace("inf", "Infinity", literal=True).fill_null("null")


def _edits(names: pl.Series, text: dict[str, tuple[str, str]], edits: Proposals, evader: Ints) -> pl.Series:
    """Row i gets the edits of candidate evader[i] - 1, or none."""
    values = pl.Series("value", edits.value, pl.Float64, nan_to_null=True)
    pairs = pl.DataFrame([names.gather(edits.column).alias("key"), values]).to_struct()
    lists = pl.DataFrame({"pair": pairs, "owner": edits.owner}).group_by("owner", maintain_order=True).all()
    # An evasion that changes nothing has no list, and shares the empty one with the rows that have none.
    filled = np.r_[0, np.diff(edits.start) > 0]
    every = pairs.clear().implode().append(lists["pair"])
    maps = every.gather((np.cumsum(filled) * filled)[evader]).cast(SCHEMA["edits"])
    if not text:
        return maps
    # A text column that changes stands as its new text, which a map of numbers cannot hold.
    raw = [
        dict(text.get(key, (key, value)) for key, value in row.items() if key not in text or value)
        for row in maps.to_list()
    ]
    return pl.Series(raw, dtype=pl.Object)
