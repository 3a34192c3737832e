"""Reading files as one table, whole or in chunks.

A format's reader gives each file in parts of some megabytes. The parts are kept until the columns and
types of the whole input are known, and then joined into chunks that all have those columns and types.
A table in memory is the case of a single chunk.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path

import numpy as np
import polars as pl

from redan.core import limits
from redan.core.arrays import stored_cells
from redan.core.errors import InputError, listing
from redan.core.progress import Progress, no_progress
from redan.core.spool import Spool
from redan.data import roles
from redan.data.assemble import RawChunks, assemble
from redan.data.chunked import ChunkedTable
from redan.data.discovery import JSON_SUFFIXES, DataFiles, Paths, format_suffix
from redan.data.flows import cicflowmeter, sensor_logs, zeek
from redan.data.flows.layouts import in_own_spelling, recognise
from redan.data.flows.parser import is_eve, sniff_log
from redan.data.flows.sensors import sensor_of
from redan.data.formats import arff, drebin, jsonlines, npz, parquet, svmlight, xlsx
from redan.data.formats.delimited import TextColumns, read_delimited
from redan.data.formats.dialect import sniff
from redan.data.labels import AUTOMATIC, Labels
from redan.data.raw_table import RawTable
from redan.data.stacking import stack
from redan.data.streams import ZIP_MAGIC, chunks, prefetch, read_errors
from redan.data.table import Table, WrittenColumn

# When streaming, small parts, such as the files of a folder, are joined until a chunk has this many cells.
CHUNK_CELLS = 2**20


def read_table(
    paths: Paths, labels: Labels = AUTOMATIC, *, need_labels: bool = True, index_base: int | None = None
) -> Table:
    """Read files and folders as one table in memory. Their formats are told by their contents.

    Args:
        paths: A file or a folder, or several.
        labels: The label column and its values, where they are not recognised automatically.
        need_labels: Whether the rows must have labels. If so, unlabelled rows are left out. If not, every
            row is kept, and `y` is None unless every row has a recognised label.
        index_base: The first index of an svmlight file: 0 or 1.
    """
    table = _read(_Request.of(paths, index_base, streamed=False), labels, need_labels, no_progress)
    assert isinstance(table, Table)
    return table


def stream_table(
    paths: Paths,
    labels: Labels = AUTOMATIC,
    *,
    need_labels: bool = True,
    index_base: int | None = None,
    progress: Progress = no_progress,
) -> Table | ChunkedTable:
    """Read the rows that `read_table` gives, keeping them on disk if they fill more than one chunk.

    Args:
        paths: As in `read_table`.
        labels: As in `read_table`.
        need_labels: As in `read_table`.
        index_base: As in `read_table`.
        progress: Told of the rows read, and of the chunks prepared.
    """
    return _read(_Request.of(paths, index_base, streamed=True), labels, need_labels, progress)


def files_in(paths: Sequence[Path]) -> tuple[Path, ...]:
    """The files that `read_table` would read, so that a command can keep from writing over one."""
    return tuple(DataFiles.of(paths).files)


@dataclass(frozen=True)
class _Request:
    """What to read, and how."""

    data: DataFiles
    index_base: int | None
    # Whether the rows need not fit in memory.
    streamed: bool

    @classmethod
    def of(cls, paths: Paths, index_base: int | None, *, streamed: bool) -> "_Request":
        data = DataFiles.of(paths)
        if not data.paths:
            raise InputError("No data was given. Name a file or a folder.")
        if index_base not in (None, 0, 1):
            raise InputError(f"--index-base is {index_base}. Give 0 or 1.")
        return cls(data, index_base, streamed)

    def finish(self, raw: RawTable) -> RawTable:
        """A chunk, with what depends on all the files: the source's name, svmlight's index base, notes."""
        raw = replace(raw, source=self.data.source)
        if raw.index_bases is not None:
            raw = svmlight.rebase(raw, self.index_base)
        return raw.noting(*self.data.notes())


def _read(request: _Request, labels: Labels, need_labels: bool, progress: Progress) -> Table | ChunkedTable:
    raw_chunks = _raw_chunks(request, TextColumns(), progress)
    reread = partial(_reread, request, next(iter(raw_chunks)).columns)
    return assemble(
        raw_chunks, labels, need_labels=need_labels, from_file=True, reread=reread, progress=progress
    )


def _reread(request: _Request, columns: tuple[str, ...], position: int) -> WrittenColumn:
    """One column, read again with all its cells as text."""
    _require_rereading(request.data, f"The model reads {columns[position]!r} as it is spelled")
    raw_chunks = _raw_chunks(replace(request, streamed=True), TextColumns([columns[position]]), no_progress)
    pieces = [raw.written_column(position) for raw in raw_chunks]
    rows = np.concatenate([piece.rows for piece in pieces])
    return WrittenColumn(rows, pl.concat([piece.cells for piece in pieces]))


def _raw_chunks(request: _Request, text_columns: TextColumns, progress: Progress) -> RawChunks:
    """The input's cells. It is read twice if a column that began as numbers turns out to be text."""
    data = request.data
    if apps := data.feature_lists():
        return [request.finish(drebin.read_feature_lists(data.source, apps, data.families_file()))]
    if npz.are_rows_and_labels(data.files):
        return [request.finish(npz.read_npy(*data.files))]
    parts = _Parts(request, text_columns, progress)
    if mixed := text_columns.also_read_as_numbers():
        _require_rereading(data, f"{listing(mixed, 3)} has numbers and then text")
        del parts
        parts = _Parts(request, text_columns, progress)
    return parts if len(parts) > 1 else list(parts)


def _require_rereading(data: DataFiles, reason: str) -> None:
    if not data.can_be_reread:
        raise InputError(
            f"{reason}, and {data.source} is a pipe, which cannot be read again. Save it as a file."
        )


class _Parts:
    """Every part of an input. Iterating joins them into chunks: once only, unless `request.streamed`."""

    def __init__(self, request: _Request, text_columns: TextColumns, progress: Progress) -> None:
        self._request = request
        # Pairs of a file's index and one of its parts.
        self._parts: Spool[tuple[int, RawTable]] | deque[tuple[int, RawTable]]
        self._parts = Spool(share=4) if request.streamed else deque()
        self._parts_per_chunk: list[int] = []
        # The position of each chunk's first row.
        self._chunk_starts: list[int] = []
        self._cells_in_last_chunk = 0
        self._rows = 0
        # For each file, the position of its first row and its name.
        self._starts: list[tuple[int, str]] = []
        # For each file that has rows, the names of its columns that the first file spells otherwise.
        self._respellings: dict[int, dict[str, str]] = {}

        first: RawTable | None = None
        schema: RawTable | None = None
        for number, path in enumerate(request.data.files):
            own = self._read_file(number, path, text_columns, progress)
            if own is None or not own.span:
                continue
            respelled = in_own_spelling(own)
            if first is None:
                first = respelled
            else:
                respelled = _spelled_like(first, respelled)
            pairs = zip(own.columns, respelled.columns, strict=True)
            self._respellings[number] = {old: new for old, new in pairs if old != new}
            schema = _widen_schema(schema, respelled)
        if schema is None:
            schema = stack(request.data.source, [])
        # No rows, and the columns, types and notes of the whole input.
        self._schema = replace(schema.head(0), skipped={})

    def __len__(self) -> int:
        return len(self._parts_per_chunk)

    def __iter__(self) -> Iterator[RawTable]:
        parts = _drain(self._parts) if isinstance(self._parts, deque) else iter(self._parts)
        for count, start in zip(self._parts_per_chunk or [0], self._chunk_starts or [0], strict=True):
            yield self._chunk(islice(parts, count), start)

    def __getitem__(self, number: int, /) -> RawTable:
        """One chunk of a streamed input."""
        first = sum(self._parts_per_chunk[:number])
        parts = (self._parts[first + at] for at in range(self._parts_per_chunk[number]))
        return self._chunk(parts, self._chunk_starts[number])

    def _chunk(self, parts: Iterator[tuple[int, RawTable]], start: int) -> RawTable:
        chunk = self._joined(
            part.renamed(self._respellings[number]) for number, part in parts if number in self._respellings
        )
        return self._request.finish(replace(chunk, rows=chunk.rows + start, files=tuple(self._starts)))

    def _read_file(
        self, number: int, path: Path, text_columns: TextColumns, progress: Progress
    ) -> RawTable | None:
        """Keep a file's parts, and give its schema as `_widen_schema` does. None if it has no parts."""
        streamed = self._request.streamed
        self._starts.append((self._rows, str(path)))
        parts = _read_parts(path, text_columns, streamed)
        schema = None
        # In memory, parts are joined as they come: the allocator would not give back the room of many.
        for part in parts if streamed else [stack(str(path), parts)]:
            if not self._parts_per_chunk or (streamed and self._cells_in_last_chunk >= CHUNK_CELLS):
                self._parts_per_chunk.append(0)
                self._chunk_starts.append(self._rows)
                self._cells_in_last_chunk = 0
            self._parts.append((number, part))
            self._parts_per_chunk[-1] += 1
            self._cells_in_last_chunk += stored_cells(part.block).size + len(part) * part.frame.width
            limits.DENSE_CELLS.check(self._cells_in_last_chunk, self._request.data.source)
            self._rows += part.span
            schema = _widen_schema(schema, part)
            if len(self) > 2:
                progress("Reading", self._rows, 0)
        return schema

    def _joined(self, parts: Iterator[RawTable]) -> RawTable:
        """Parts as one chunk with the columns and types of the whole input."""
        source = self._request.data.source
        chunk = stack(source, parts)
        if _types(chunk) != _types(self._schema):
            chunk = stack(source, [self._schema, chunk]) if chunk.span else self._schema
        return replace(chunk, notes=self._schema.notes)


def _drain(parts: deque[tuple[int, RawTable]]) -> Iterator[tuple[int, RawTable]]:
    """Each part is let go as it is joined, so that a table is never in memory twice."""
    while parts:
        yield parts.popleft()


def _read_parts(path: Path, text_columns: TextColumns, streamed: bool) -> Iterator[RawTable]:
    """One file's rows, a part at a time, by the reader of its format. Streaming raises the size limit."""
    source = str(path)
    # A pipe is taken for text, since its start can be read only once.
    if path.is_file():
        with read_errors(path), path.open("rb") as file:
            limits.DATA_BYTES.check(path.stat().st_size, path)
            magic = file.read(len(ZIP_MAGIC))
            if magic == parquet.MAGIC:
                return parquet.read_parquet(path, streamed=streamed)
            if magic == ZIP_MAGIC and (arrays := npz.read_npz(path)) is not None:
                return iter([arrays])
            if magic == npz.NPY_MAGIC:
                return iter([npz.read_npy(path)])
            if magic == ZIP_MAGIC and xlsx.is_workbook(path):
                sheet, notes = xlsx.first_sheet(path)
                rows = read_delimited(source, [sheet], sniff(sheet, source, separators=","), text_columns)
                return (replace(part, parsed=True).noting(*notes) for part in rows)
    rest = chunks(path, limits.DATA_BYTES if streamed else limits.UNPACKED_BYTES)
    start = next(rest, b"")
    text = prefetch(chain([start], rest))
    if zeek.is_log(start):
        parts = zeek.read_log(source, text)
    elif is_eve(start):
        parts = sensor_logs.read_events(source, text)
    elif arff.is_arff(start):
        parts = arff.read_arff(source, text, text_columns)
    elif jsonlines.is_json(start) or (start and format_suffix(path) in JSON_SUFFIXES):
        is_array = start.lstrip().startswith(b"[")
        parts = _read_array(source, text) if is_array else jsonlines.read_json(source, text)
    elif svmlight.is_svmlight(start):
        parts = svmlight.read_svmlight(source, text)
    else:
        dialect = sniff_log(start, source)
        lines = sensor_logs.without_fillers(sensor_of(dialect.names), text)
        parts = read_delimited(source, lines, dialect, text_columns)
    return (replace(zeek.split_joined_labels(part), dtypes={}, parsed=True) for part in prefetch(parts))


def _read_array(source: str, text: Iterable[bytes]) -> Iterator[RawTable]:
    """A JSON array is read as its records would be on lines of their own. Its rows have no line numbers."""
    lines = jsonlines.array_as_lines(source, text)
    read = sensor_logs.read_events if is_eve(lines) else jsonlines.read_json
    return (replace(part, lines=0 * part.lines) for part in read(source, [lines]))


def _widen_schema(schema: RawTable | None, part: RawTable) -> RawTable:
    """At most one row, with the columns, types and notes that `schema` and `part` would have together."""
    part = part.head(1)
    if schema is None:
        return part
    if len(schema) and _types(schema) == _types(part) and set(part.notes) <= set(schema.notes):
        return schema
    return stack(part.source, [schema, part]).head(1)


def _types(raw: RawTable) -> tuple[object, ...]:
    """Everything that the chunks of one input must have in common."""
    block = (raw.block_names, raw.block.dtype, type(raw.block))
    origin = (raw.named, raw.implicit_zeros, raw.index_bases, raw.dtypes, raw.parsed, raw.from_csv)
    return raw.columns, block, list(raw.frame.schema.items()), origin


def _spelled_like(first: RawTable, other: RawTable) -> RawTable:
    """Another file's columns under the first file's names. One with other features is refused."""

    def kind(raw: RawTable) -> tuple[str | None, bool, bool]:
        layout = recognise(raw)
        return layout.name if layout else None, raw.named, raw.implicit_zeros

    def key(name: str) -> str:
        canonical = cicflowmeter.canonical_key(name) if layout_name == "cicflowmeter" else None
        return canonical or name.strip().casefold()

    same_kind = kind(other) == kind(first)
    if same_kind and other.implicit_zeros:
        return other
    layout_name = kind(other)[0]
    expected = set(first.columns)
    found = set(other.columns)
    unmatched = {key(name): name for name in first.columns if name not in found}
    strangers = [name for name in other.columns if name not in expected]
    other = other.renamed({name: unmatched.pop(key(name)) for name in strangers if key(name) in unmatched})
    odd = [
        name for name in sorted(expected ^ set(other.columns)) if not roles.names_label_or_identifier(name)
    ]
    # Argus and Zeek files may have more fields or fewer, since the layout chooses their features.
    if not same_kind or (odd and layout_name not in ("argus", "zeek")):
        which = f": only one has {listing(odd, 4)}" if odd else ""
        raise InputError(
            f"{first.source} and {other.source} do not have the same columns{which}. "
            "Give only files that belong together."
        )
    return other
