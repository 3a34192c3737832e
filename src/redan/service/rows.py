"""Parsing and validating the body of a request, into rows in the model's column order.

Most bodies hold only numbers under the model's exact names, and take a quick path. Any other body, and any
that the quick path would refuse, is read cell by cell.
"""

import json
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import chain
from typing import Annotated, NamedTuple, TypeAlias, cast

import msgspec
import numpy as np
from scipy import sparse

from redan.core.arrays import Matrix
from redan.core.errors import listing, suggestion
from redan.data.cells import SPARSE_FROM_COLUMNS
from redan.data.flows import cicflowmeter
from redan.data.flows.parser import flattened
from redan.data.table import indicator
from redan.data.values import Vocabulary, number_from_text
from redan.service.feature_kinds import FeatureKinds, text_columns
from redan.service.flow_records import (
    Cell,
    flow_format,
    with_derived_fields,
    with_unset_fields,
    with_unset_flags,
)
from redan.service.refusal import Refusal

_ZERO_AND_ONE = frozenset((0, 1))
_EXAMPLE = 'Send JSON such as {"rows": [{"FEATURE": 1}]}.'
# A client's names and values are cut to these lengths in a message, and longer names get no search.
_LONGEST_NAME = 200
_LONGEST_VALUE = 60
# With more bad rows even a partial request is refused, since wording each error takes time.
_MAX_BAD_ROWS = 100
# Up to this many cells take less time to fill and scan than a sparse matrix takes to make.
_MOST_DENSE_CELLS = 2**16

# The client's own name for a request, or for each of its rows.
PassThroughId: TypeAlias = str | int | list[str | int] | None


class RequestBody(msgspec.Struct, forbid_unknown_fields=True):
    """Each row maps a feature's name to its value. A 0/1 feature that is left out is 0; null is missing."""

    rows: list[dict[str, Cell | dict[str, Cell]]]
    id: Annotated[PassThroughId, msgspec.Meta(description="Given back with the answer.")] = None
    partial: Annotated[bool, msgspec.Meta(description="Answer the other rows if some are bad.")] = False


class _NumericBody(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    rows: list[dict[str, float]]
    id: PassThroughId = None
    partial: bool = False


class _UnreadBody(msgspec.Struct, forbid_unknown_fields=True):
    rows: list[msgspec.Raw]
    id: PassThroughId = None
    partial: bool = False


class SparseRow(NamedTuple):
    """The cells that a request gave for one row. The others are 0."""

    columns: list[int]
    values: list[float]


class ParsedRequest(NamedTuple):
    """The good rows of a body, and its options."""

    rows: list[SparseRow]
    id: PassThroughId
    # For a partial request: what is wrong with each of its other rows, by place. None for any other request.
    errors: dict[int, str] | None


class RowReader:
    """Reads requests for a model with the features `names`.

    `own_model` is as in `Vocabulary`. `unset_is_zero` says how to read the unset fields of a Zeek record.
    """

    def __init__(
        self,
        names: Sequence[str],
        kinds: FeatureKinds,
        *,
        max_rows: int,
        own_model: bool,
        unset_is_zero: bool,
    ) -> None:
        self.names = tuple(names)
        self._max_rows = max_rows
        self._unset_value = 0.0 if unset_is_zero else None
        self._column_of = {name: column for column, name in enumerate(names)}
        self._column_of_spelling = _unique_spellings(names)
        self._closed = kinds.closed
        texts = text_columns(names)
        self._vocabularies = {name: Vocabulary(values, own_model=own_model) for name, values in texts.items()}
        plain: set[str] = set()
        indicators: set[str] = set()
        # The rows of a wide model list only the features that they have, as in its data files.
        if len(names) < SPARSE_FROM_COLUMNS:
            plain = {name for name in names if name.partition("=")[0] not in texts}
            indicators = set(names) - plain - kinds.numeric
        self._flow = flow_format({*plain, *texts})
        self._required = self._columns(plain & (kinds.numeric | self._flow.numbers))
        self._required_beside_numbers = self._required | self._columns(plain & kinds.undecided)
        self.binary_columns = self._columns((indicators | kinds.binary) - self._flow.numbers)
        self.likely_binary_columns = self._columns(kinds.likely_binary - self._flow.numbers - indicators)
        self.unchecked_columns = self._columns(kinds.unchecked - self._flow.numbers) - self.binary_columns
        self._numeric_decoder = msgspec.json.Decoder(_NumericBody)
        self._decoder = msgspec.json.Decoder(RequestBody)

    def read(self, body: bytes, unseen_values: Counter[str]) -> ParsedRequest:
        """The rows of `body`, or a Refusal that names the first thing wrong with it.

        Text values that the model never saw are counted in `unseen_values`, by column.
        """
        try:
            return self._read_whole(body, unseen_values)
        except Refusal as refusal:
            if refusal.status != 422 or (request := _partial_request(body)) is None:
                raise
        self._check_count(len(request.rows))
        rows: list[SparseRow] = []
        errors: dict[int, str] = {}
        for place, text in enumerate(request.rows):
            try:
                rows += self._read_whole(b'{"rows":[%b]}' % bytes(text), unseen_values, first=place).rows
            except Refusal as refusal:
                errors[place] = refusal.detail.replace("$.rows[0]", f"$.rows[{place}]")
            if len(errors) > _MAX_BAD_ROWS:
                raise Refusal(422, f"Over {_MAX_BAD_ROWS} rows are bad. The first: {errors[min(errors)]}")
        return ParsedRequest(rows, request.id, errors)

    def _read_whole(self, body: bytes, unseen_values: Counter[str], first: int = 0) -> ParsedRequest:
        """As `read`, refusing the body for any bad row. Messages count the rows from `first`."""
        with suppress(msgspec.DecodeError, KeyError, UnicodeError):
            numeric = self._numeric_decoder.decode(body)
            numbers = numeric.rows
            self._check_count(len(numbers))
            column_of = self._column_of.__getitem__
            rows = [SparseRow(list(map(column_of, row)), list(row.values())) for row in numbers]
            _refuse_repeated_names(body, strings=sum(map(len, numbers)) + _option_strings(numeric))
            if all(map(self._is_valid, rows)):
                return ParsedRequest(rows, numeric.id, {} if numeric.partial else None)
        try:
            request = self._decoder.decode(body)
        except msgspec.ValidationError as error:
            raise Refusal(422, f"The body has the wrong shape: {str(error)[:200]}. {_EXAMPLE}") from None
        except (msgspec.DecodeError, UnicodeError) as error:
            raise Refusal(400, f"The body is not JSON: {str(error)[:200]}. {_EXAMPLE}") from None
        self._check_count(len(request.rows))
        texts = sum(isinstance(cell, str) for record in request.rows for cell in record.values())
        _refuse_repeated_names(body, strings=sum(map(len, request.rows)) + texts + _option_strings(request))
        unseen = Counter[str]()
        records = [_flat(record, place) for place, record in enumerate(request.rows, first)]
        rows = [self._row(record, place, unseen) for place, record in enumerate(records, first)]
        unseen_values.update(unseen)
        return ParsedRequest(rows, request.id, {} if request.partial else None)

    def matrix(self, rows: Sequence[SparseRow]) -> Matrix:
        """The `rows` as a matrix, which is sparse if the model is wide and they are many."""
        counts = [len(row.columns) for row in rows]
        columns = np.fromiter(chain.from_iterable(row.columns for row in rows), np.int32, sum(counts))
        values = np.fromiter(chain.from_iterable(row.values for row in rows), np.float64, len(columns))
        row_of_cell = np.arange(len(rows), dtype=np.int32).repeat(counts)
        shape = (len(rows), len(self.names))
        if len(self.names) >= SPARSE_FROM_COLUMNS and math.prod(shape) > _MOST_DENSE_CELLS:
            X = sparse.csr_array((values, (row_of_cell, columns)), shape=shape)
            X.eliminate_zeros()
            return X
        X = np.zeros(shape)
        # Adding 0 makes -0 the same row as 0, to the guard's memory too.
        X[row_of_cell, columns] = values + 0.0
        return X

    def as_binary(self, row: SparseRow) -> SparseRow | None:
        """The `row` with the nearer of 0 and 1 in each likely 0/1 feature, or None if it has them already."""
        rounded = {
            place: float(value > 0.5)
            for place, value in enumerate(row.values)
            if value not in _ZERO_AND_ONE
            and row.columns[place] in self.likely_binary_columns
            and not math.isnan(value)
        }
        if not rounded:
            return None
        return SparseRow(row.columns, [rounded.get(place, value) for place, value in enumerate(row.values)])

    def _columns(self, names: Iterable[str]) -> frozenset[int]:
        return frozenset(self._column_of[name] for name in names)

    def _check_count(self, rows: int) -> None:
        if rows > self._max_rows:
            raise Refusal(413, f"The body has {rows:,} rows. Send at most {self._max_rows:,} at a time.")

    def _is_valid(self, row: SparseRow) -> bool:
        if _ZERO_AND_ONE.issuperset(row.values):
            return not self._required or self._required.issubset(row.columns)
        others = (column for column, value in zip(*row, strict=True) if value not in _ZERO_AND_ONE)
        return self.binary_columns.isdisjoint(others) and not self._lacking(row)

    def _lacking(self, row: SparseRow) -> frozenset[int]:
        """The columns that the row must give, and does not."""
        only_zeros_and_ones = _ZERO_AND_ONE.issuperset(row.values)
        return (self._required if only_zeros_and_ones else self._required_beside_numbers).difference(
            row.columns
        )

    def _row(self, record: dict[str, Cell], place: int, unseen_values: Counter[str]) -> SparseRow:
        if self._flow.meter == "zeek":
            record = with_unset_fields(record, self._unset_value)
        elif self._flow.meter == "suricata":
            record = with_unset_flags(record)
        elif self._flow.meter == "argus":
            record = with_derived_fields(record, self._unset_value)
        cells: dict[int, float] = {}
        for name, cell in record.items():
            if name in self._vocabularies:
                column = self._indicator_column(name, cell, place)
                if column is None:
                    unseen_values[name] += 1
                cell = 1.0
            else:
                column = self._feature_column(name, place)
            if column is None:
                continue
            if column in cells:
                raise Refusal(422, f"Row {place} gives {self.names[column]!r} twice. Give it once.")
            cells[column] = self._number(cell, column, place)
        row = SparseRow(list(cells), list(cells.values()))
        if lacking := self._lacking(row):
            raise Refusal(
                422,
                f"Row {place} lacks {listing(self.names[column] for column in sorted(lacking))}. "
                "Give a number, or null for a missing value. Only features known to be 0/1 may be left out.",
            )
        return row

    def _number(self, cell: Cell, column: int, place: int) -> float:
        """The value of a cell. Text is read as in a data file."""
        if cell is None:
            return math.nan
        name = self.names[column][:_LONGEST_NAME]
        if isinstance(cell, bool) and column in self._required:
            raise Refusal(422, f"Row {place} has {json.dumps(cell)} for {name!r}. Give a number.")
        number = number_from_text(cell) if isinstance(cell, str) else float(cell)
        if number is None:
            text = str(cell)[:_LONGEST_VALUE]
            raise Refusal(422, f"Row {place} has the text {text!r} for {name!r}. Give a number.")
        if column in self.binary_columns and number not in _ZERO_AND_ONE and not math.isnan(number):
            raise Refusal(422, f"Row {place} has {number:.15g} for the 0/1 feature {name!r}. Give 0 or 1.")
        return number

    def _indicator_column(self, name: str, cell: Cell, place: int) -> int | None:
        """The indicator of a text column's value. One that the model never saw has none."""
        vocabulary = self._vocabularies[name]
        value = vocabulary.match(cell)
        if value is not None:
            return self._column_of[indicator(name, value)]
        if name in self._closed:
            raise Refusal(
                422,
                f"Row {place} has {str(cell)[:_LONGEST_VALUE]!r} for {name!r}, which the service's --data "
                f"does not. Give one of {listing(sorted(vocabulary.values))}.",
            )
        return None

    def _feature_column(self, name: str, place: int) -> int | None:
        """The column that a name means, or None for a field of a flow record that the model does not read."""
        if name in self._column_of:
            return self._column_of[name]
        flow_name = None
        if self._flow.meter == "cicflowmeter" and len(name) < _LONGEST_VALUE:
            flow_name = cicflowmeter.canonical_key(name)
        for spelling in (_without_spaces(name), flow_name):
            if spelling is not None and spelling in self._column_of_spelling:
                return self._column_of_spelling[spelling]
        if name in self._flow.fields or flow_name or self._flow.is_open:
            return None
        hint = (
            suggestion(name, self.names)
            if len(name) < _LONGEST_NAME and len(self.names) < SPARSE_FROM_COLUMNS
            else ""
        )
        raise Refusal(
            422,
            f"Row {place} has the unknown feature {name[:_LONGEST_NAME]!r}.{hint} "
            "GET /v1/features lists them all.",
        )


def _flat(record: dict[str, Cell | dict[str, Cell]], place: int) -> dict[str, Cell]:
    """The record with dotted names for the keys of its objects, such as those of Suricata's events."""
    if dict not in map(type, record.values()):
        return cast(dict[str, Cell], record)
    flat = flattened(record)
    if len(flat) != sum(len(cell) if isinstance(cell, dict) else 1 for cell in record.values()):
        raise Refusal(422, f"Row {place} gives a name both with a dot and in an object. Give it once.")
    return cast(dict[str, Cell], flat)


def _partial_request(body: bytes) -> _UnreadBody | None:
    """The body with its rows unread, if it asks for a partial answer and nothing but its rows is wrong."""
    with suppress(msgspec.DecodeError, ValueError, RecursionError):
        request = msgspec.json.decode(body, type=_UnreadBody)
        if request.partial:
            _refuse_repeats(json.loads(body, object_pairs_hook=list, parse_int=str))
            return request
    return None


def _option_strings(request: RequestBody | _NumericBody) -> int:
    """The strings that a body surely has beside its rows: the names of its options, and their text."""
    if request.id is None:
        return int(request.partial)
    ids = request.id if isinstance(request.id, list) else [request.id]
    return int(request.partial) + 1 + sum(isinstance(each, str) for each in ids)


def _refuse_repeats(pairs: list[tuple[str, object]]) -> None:
    for name, count in Counter(name for name, _ in pairs).items():
        if count > 1:
            raise Refusal(422, f"The body gives {name[:_LONGEST_NAME]!r} twice in one object. Give it once.")


def _refuse_repeated_names(body: bytes, strings: int) -> None:
    """Refuse a body that has a name twice in one object, since parsers differ on which of the two wins.

    The parsed rows hold this many `strings`, and "rows" is one more. If the body has two quotes for each,
    nothing was dropped, and the slow check is not needed.
    """
    if body.count(b'"') != 2 * (strings + 1):
        json.loads(body, object_pairs_hook=_refuse_repeats, parse_int=str)


def _without_spaces(name: str) -> str:
    """Headers come padded, and LightGBM stores a space as an underscore."""
    return name.replace(" ", "_").strip("_")


def _unique_spellings(names: Sequence[str]) -> dict[str, int]:
    """The columns by their other spellings, leaving out any that two columns share."""
    columns_by_spelling: dict[str, set[int]] = {}
    for column, name in enumerate(names):
        for spelling in (
            _without_spaces(name),
            cicflowmeter.canonical_key(name) if len(names) < SPARSE_FROM_COLUMNS else None,
        ):
            if spelling:
                columns_by_spelling.setdefault(spelling, set()).add(column)
    return {spelling: min(columns) for spelling, columns in columns_by_spelling.items() if len(columns) == 1}
