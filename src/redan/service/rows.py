"""From the body of a request to rows in the model's column order."""

import json
import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple

import msgspec
import numpy as np
from scipy import sparse

from redan.core.arrays import Matrix
from redan.core.errors import listing, suggestion
from redan.data.cells import WIDE
from redan.data.flows import argus, cicflowmeter, zeek
from redan.data.table import indicator
from redan.service.refusal import Refusal

Cell = float | bool | str | None
_ENDLESS = {"Infinity": math.inf, "-Infinity": -math.inf}
_BITS = frozenset((0, 1))
_SHAPE = 'Send JSON such as {"rows": [{"FEATURE": 1}]}.'


class Body(msgspec.Struct, forbid_unknown_fields=True):
    """Each row maps a feature's name to its value. A 0/1 feature that is left out is 0; null is missing."""

    rows: list[dict[str, Cell]]


class _Numbers(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    rows: list[dict[str, float]]


class Row(NamedTuple):
    columns: list[int]
    values: list[float]


class Kinds(NamedTuple):
    """What is known of the features beside their names."""

    # Every row must give these, since 0 would be a guess.
    numeric: Collection[str] = ()
    # These may be numeric or 0/1. A row of zeros and ones may leave them out, and no other row may.
    doubtful: Collection[str] = ()
    # Text columns that take only the values that the names list.
    closed: Collection[str] = ()
    # Whether all features are known to be 0/1. The guard is lighter on rows with other numbers.
    zero_one: bool = False


class Reader:
    """Reads at most `most` rows at a time for a model with these feature names."""

    def __init__(self, names: Sequence[str], kinds: Kinds, most: int) -> None:
        self.names, self.most, self.closed = tuple(names), most, kinds.closed
        self.zero_one = kinds.zero_one
        self.position = {name: column for column, name in enumerate(names)}
        self.spellings = _spellings(self.position)
        self.texts = text_columns(names)
        # Wide rows list only what they have, as in their data files.
        plain = {n for n in names if n.partition("=")[0] not in self.texts} if len(names) < WIDE else set()
        self.fields, flow_numbers = _flow_fields({*plain, *self.texts})
        self.required = frozenset(self.position[name] for name in plain & {*kinds.numeric, *flow_numbers})
        self.doubtful = self.required.union(self.position[name] for name in plain & {*kinds.doubtful})
        self._numbers, self._anything = msgspec.json.Decoder(_Numbers), msgspec.json.Decoder(Body)

    def read(self, body: bytes) -> list[Row]:
        """Raises a Refusal that names the first thing wrong."""
        find = self.position.__getitem__
        with suppress(msgspec.DecodeError, KeyError, UnicodeError):
            given = self._counted(self._numbers.decode(body).rows)
            rows = [Row(list(map(find, row)), list(row.values())) for row in given]
            _refuse_repeats(body, sum(map(len, given)))
            odd = self.zero_one and not all(_BITS.issuperset(row.values) for row in rows)
            if not odd and not (self.doubtful and any(map(self._lacking, rows))):
                return rows
        try:
            cells = self._counted(self._anything.decode(body).rows)
        except msgspec.ValidationError as error:
            raise Refusal(422, f"The body has the wrong shape: {str(error)[:200]}. {_SHAPE}") from None
        except (msgspec.DecodeError, UnicodeError) as error:
            raise Refusal(400, f"The body is not JSON: {str(error)[:200]}. {_SHAPE}") from None
        _refuse_repeats(body, sum(1 + isinstance(value, str) for row in cells for value in row.values()))
        return [self._row(row, at) for at, row in enumerate(cells)]

    def matrix(self, rows: Sequence[Row]) -> Matrix:
        counts = [len(row.columns) for row in rows]
        columns = np.fromiter(chain.from_iterable(row.columns for row in rows), np.int32, sum(counts))
        values = np.fromiter(chain.from_iterable(row.values for row in rows), np.float64, len(columns))
        owners, shape = np.arange(len(rows), dtype=np.int32).repeat(counts), (len(rows), len(self.names))
        if shape[1] >= WIDE:
            X = sparse.csr_array((values, (owners, columns)), shape=shape)
            X.eliminate_zeros()
            return X
        X = np.zeros(shape)
        # Adding 0 makes -0 the same row as 0, to the guard's memory too.
        X[owners, columns] = values + 0.0
        return X

    def _counted(self, rows: list[Any]) -> list[Any]:
        if len(rows) > self.most:
            raise Refusal(413, f"The body has {len(rows):,} rows. Send at most {self.most:,} at a time.")
        return rows

    def _lacking(self, row: Row) -> frozenset[int]:
        return (self.required if _BITS.issuperset(row.values) else self.doubtful).difference(row.columns)

    def _row(self, given: dict[str, Cell], at: int) -> Row:
        cells: dict[int, float] = {}
        for name, value in _completed(given, self.fields).items():
            column = self.position.get(name)
            if column is None and name in self.texts:
                column, value = self._category(name, value, at), 1.0
            elif column is None:
                column = self._respelled(name, at)
            if column is None:
                continue
            if column in cells:
                raise Refusal(422, f"Row {at} gives {self.names[column]!r} twice. Give it once.")
            if isinstance(value, str) and value not in _ENDLESS:
                raise Refusal(422, f"Row {at} has the text {value[:60]!r} for {name[:200]!r}. Give a number.")
            if isinstance(value, bool) and column in self.required:
                raise Refusal(422, f"Row {at} has {json.dumps(value)} for {name[:200]!r}. Give a number.")
            if self.zero_one and value is not None and value not in _BITS:
                raise Refusal(422, f"Row {at} has {value} for the 0/1 feature {name[:200]!r}. Give 0 or 1.")
            cells[column] = math.nan if value is None else _ENDLESS.get(value, value)  # type: ignore[arg-type]
        row = Row(list(cells), list(cells.values()))
        if lacking := self._lacking(row):
            raise Refusal(
                422,
                f"Row {at} lacks {listing(self.names[column] for column in sorted(lacking))}. Give a number, "
                "or null for a missing value. Only features known to be 0/1 may be left out.",
            )
        return row

    def _category(self, name: str, value: Cell, at: int) -> int | None:
        """The indicator of a text value. One that the model never saw sets none, as in a data file."""
        text = f"{value:.15g}" if isinstance(value, float) else "" if value is None else str(value).strip()
        column = self.position.get(indicator(name, text.lower() if isinstance(value, bool) else text))
        if column is None and name in self.closed:
            raise Refusal(
                422,
                f"Row {at} has {text[:60]!r} for {name!r}, which the service's --data does not. "
                f"Give one of {listing(self.texts[name])}.",
            )
        return column

    def _respelled(self, name: str, at: int) -> int | None:
        """The column that a name means; None for a field of a flow record that the model does not read."""
        flow_key = cicflowmeter.canonical(name) if len(name) < 60 and "flow_id" in self.fields else None
        for key in (_plain(name), flow_key):
            if key in self.spellings:
                return self.spellings[key]
        if name in self.fields or flow_key:
            return None
        hint = suggestion(name, self.names) if len(name) < 200 and len(self.names) < WIDE else ""
        raise Refusal(
            422, f"Row {at} has the unknown feature {name[:200]!r}.{hint} GET /v1/features lists them all."
        )


def text_columns(names: Iterable[str]) -> dict[str, list[str]]:
    """The values of each column that the model reads as indicators named `column=value`."""
    names, found = dict.fromkeys(names), dict[str, list[str]]()
    for column, mark, value in (name.partition("=") for name in names):
        if mark and column not in names:
            found.setdefault(column, []).append(value)
    return found


def _refuse_repeats(body: bytes, texts: int) -> None:
    """Parsers differ on which of two equal names wins. The quotes show if the rows kept all `texts`."""

    def check(pairs: list[tuple[str, Any]]) -> None:
        for name, count in Counter(name for name, _ in pairs).items():
            if count > 1:
                raise Refusal(422, f"The body gives {name[:200]!r} twice in one object. Give it once.")

    if body.count(b'"') != 2 * (texts + 1):
        json.loads(body, object_pairs_hook=check, parse_int=str)


def _plain(name: str) -> str:
    """Headers come padded, and LightGBM stores a space as an underscore."""
    return name.replace(" ", "_").strip("_")


def _spellings(position: dict[str, int]) -> dict[str | None, int]:
    """Columns by the keys that only one of them has."""
    owners: dict[str | None, set[int]] = {}
    for name, column in position.items():
        for key in (_plain(name), cicflowmeter.canonical(name) if len(position) < WIDE else None):
            owners.setdefault(key, set()).add(column)
    return {key: min(columns) for key, columns in owners.items() if key and len(columns) == 1}


def _flow_fields(columns: set[str]) -> tuple[frozenset[str], set[str]]:
    """If the model reads flow records of a known format: their fields, and its features that are numbers."""
    if 1 < len(columns) < WIDE:
        for tool, numbers in ((argus, argus.FEATURES), (zeek, zeek.NUMBERS)):
            if columns <= set(tool.FIELDS):
                return frozenset(tool.FIELDS), columns.intersection(numbers)
        if all(map(cicflowmeter.canonical, columns)):
            return frozenset(cicflowmeter.IDENTIFIERS), columns
    return frozenset(), set()


def _completed(row: dict[str, Cell], fields: frozenset[str]) -> dict[str, Cell]:
    """A flow record with what a data file's reader would add: Zeek's unset zeros, and Argus's rates."""
    if "conn_state" in fields:
        return row | {name: 0.0 for name in zeek.UNSET_IS_ZERO if row.get(name) is None}
    if "TotBytes" in fields:
        known = {name: value for name, value in row.items() if isinstance(value, float)}
        derived: dict[str, Cell] = {
            name: known[above] / known[below] if known[below] else None
            for name, (above, below) in argus.RATIOS.items()
            if above in known and below in known
        }
        if "TotBytes" in known and "SrcBytes" in known:
            derived["DstBytes"] = known["TotBytes"] - known["SrcBytes"]
        return derived | row
    return row
