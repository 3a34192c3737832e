"""The parser of CSV and its relatives, a chunk of lines at a time.

The fallback reads every cell as text and finds out which columns are numbers. It runs on a file's first
lines, and after that only on chunks that the typed route declines. The typed route has Polars parse those
columns straight to numbers. Before either, a long run of 0/1 columns is cut directly out of the bytes.
"""

import csv
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import compress, starmap

import numpy as np
import polars as pl

from redan.core import limits
from redan.core.arrays import Bools, Ints
from redan.core.errors import InputError
from redan.core.text import plural
from redan.data import roles
from redan.data.cells import compact, is_missing, parse_number
from redan.data.formats.decimal_mark import DecimalMark
from redan.data.formats.dialect import Dialect
from redan.data.raw_table import RawTable
from redan.data.streams import decode, prefetch

# The columns' types are first inferred from about this much of a file.
_SAMPLE_BYTES = 2**14
# Polars would decompress a chunk that starts like zlib, gzip or Zstandard.
_COMPRESSED_STARTS = (b"x\x01", b"x^", b"x\x9c", b"x\xda", b"\x1f\x8b", b"\x28\xb5")


class TextColumns:
    """The columns that hold text, over all the chunks and files of an input. Case and padding aside."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        self._text = set(map(self._key, names))
        # The numeric columns of each chunk. Most chunks have the same.
        self._numeric: set[tuple[str, ...]] = set()

    def __contains__(self, name: str) -> bool:
        return self._key(name) in self._text

    def record(self, text: Iterable[str], numeric: tuple[str, ...]) -> None:
        """Note how one chunk's columns were read."""
        self._text.update(map(self._key, text))
        self._numeric.add(numeric)

    def also_read_as_numbers(self) -> list[str]:
        """Text columns that some chunk read as numbers, which loses spellings such as `01`."""
        return sorted({name for names in self._numeric for name in names if name in self})

    @staticmethod
    def _key(name: str) -> str:
        return name.strip().casefold()


def read_delimited(
    source: str, chunks: Iterable[bytes], dialect: Dialect, text_columns: TextColumns | None = None
) -> Iterator[RawTable]:
    """One raw table for each chunk of a file. `text_columns` is shared with the input's other files."""
    parser = _Parser(source, dialect, text_columns or TextColumns())
    body = _after_lines(_whole_records(chunks, source) if dialect.quoted else chunks, dialect.preamble)
    # The steps before and after Polars use one core each, so they run beside it.
    numbered = prefetch(map(parser.without_blank_lines, body))
    yield from map(_with_matrix, prefetch(starmap(parser.parse, numbered)))
    parser.decimal_mark.finish()


def _after_lines(chunks: Iterable[bytes], lines_to_skip: int) -> Iterator[bytes]:
    for chunk in chunks:
        while lines_to_skip and chunk:
            chunk = chunk[chunk.find(b"\n") + 1 :]
            lines_to_skip -= 1
        if chunk:
            yield chunk


def _with_matrix(raw: RawTable) -> RawTable:
    """Finish a table of the typed route, whose block is still Polars' frame."""
    if not isinstance(raw.block, pl.DataFrame):
        return raw
    return replace(raw, block=compact(raw.block.to_numpy(order="c", writable=True)))


def _whole_records(chunks: Iterable[bytes], source: str) -> Iterator[bytes]:
    """Join chunks that were cut inside a quoted cell. A lone quote, as in `5" disk`, joins only a few."""
    pending = b""
    for chunk in chunks:
        pending += chunk
        if b'"' not in pending or pending.count(b'"') % 2 == 0 or len(pending) > 2 * len(chunk):
            yield pending
            pending = b""
        limits.LINE_BYTES.check(len(pending), source)
    if pending:
        yield pending


class _Parser:
    """Parses one file's chunks in order.

    Columns go by their positions, since Polars reads some names as patterns. In the methods, `lines` are the
    numbers of a chunk's lines in the file, and `columns` the positions of the columns that it has.
    """

    def __init__(self, source: str, dialect: Dialect, text_columns: TextColumns) -> None:
        self.decimal_mark = DecimalMark(source, dialect.separator)
        self._source = source
        self._dialect = dialect
        self._separator = dialect.separator.encode()
        self._text_columns = text_columns
        self._lines_read = dialect.preamble
        self._types_inferred = False
        names = dialect.names
        self._outside_run = [at for at in range(len(names)) if at not in dialect.binary_run]
        # The columns in which text has been seen, and those kept as written whatever they hold.
        self._text = {at for at, name in enumerate(names) if name in text_columns}
        self._verbatim = {at for at in self._outside_run if roles.names_label_or_identifier(names[at])}
        # For each numeric column, the word that it was last seen to use for a missing cell.
        self._missing_words: dict[int, str] = {}
        # The columns with such a word and no number. They stay strings: later text may make the word a value.
        self._undecided: set[int] = set()

    def parse(self, chunk: bytes, lines: Ints) -> RawTable:
        """The rows of the next chunk, which is `without_blank_lines`. They still need `_with_matrix`."""
        dialect = self._dialect
        self.decimal_mark.observe(chunk, lines)
        raw = None
        if dialect.binary_run and chunk and self._text.isdisjoint(dialect.binary_run):
            raw = self._parse_with_binary_run(chunk, lines)
        if raw is None:
            raw = self._parse_columns(chunk, lines, list(range(len(dialect.names))))
        self._text_columns.record(
            (dialect.names[at] for at in self._text), raw.block_names if len(raw) else ()
        )
        raw = replace(
            raw, columns=dialect.names, named=bool(dialect.header), from_csv=True, notes=dialect.notes
        )
        return (
            raw.noting("Commas in numbers are read as decimal points.") if self.decimal_mark.is_comma else raw
        )

    @property
    def _strings(self) -> set[int]:
        """The columns that are not converted to numbers."""
        return self._text | self._verbatim | self._undecided

    def without_blank_lines(self, chunk: bytes) -> tuple[bytes, Ints]:
        """The other lines, and the number of each in the file."""
        data = np.frombuffer(chunk, np.uint8)
        # A chunk may be nothing but line feeds, so what is held for each line is kept small.
        ends = np.flatnonzero(data == ord("\n")).astype(np.int32)
        lengths = np.diff(ends, prepend=np.int32(-1))
        first_line = self._lines_read + 1
        self._lines_read += len(ends)
        blank = (lengths == 1) | ((lengths == 2) & (data[ends - 1] == ord("\r")))
        if not blank.any():
            return chunk, first_line + np.arange(len(ends))
        if self._dialect.quoted and b'"' in chunk:
            quotes_before = np.searchsorted(np.flatnonzero(data == ord('"')), ends)
            blank &= quotes_before % 2 == 0
        return data[np.repeat(~blank, lengths)].tobytes(), first_line + np.flatnonzero(~blank)

    def _parse_with_binary_run(self, chunk: bytes, lines: Ints) -> RawTable | None:
        """Cut the run of one-character cells out of each line. None unless every cell is 0, 1 or `?`."""
        names = self._dialect.names
        run = self._dialect.binary_run
        separator = self._separator
        run_bytes = 2 * len(run)
        columns_after = len(names) - run.stop
        runs = []
        remainders = []
        for line in chunk.split(b"\n")[:-1]:
            *before, rest = (line.removesuffix(b"\r") + separator).split(separator, run.start)
            after = rest[run_bytes:]
            cut_in_quotes = any(cell.count(b'"') % 2 for cell in before)
            if len(rest) < run_bytes or after.count(separator) != columns_after or cut_in_quotes:
                return None
            runs.append(rest[:run_bytes])
            # A dummy first cell keeps a row from looking empty when only the run is filled.
            remainders.append(separator.join([b"0", *before, after])[:-1])
        # A character and its separator, as one 16-bit number, less those of "0" and the separator.
        pairs = np.frombuffer(b"".join(runs), "<u2").reshape(len(runs), len(run))
        cells = pairs - np.uint16(separator[0] * 256 + ord("0"))
        if cells.max() <= 1:
            block = compact(cells.astype(np.uint8))
        elif ((cells <= 1) | (missing := cells == ord("?") - ord("0"))).all():
            block = compact(np.where(missing, np.nan, cells))
        else:
            return None
        others = self._parse_columns(b"\n".join([*remainders, b""]), lines, [run.start, *self._outside_run])
        frame = _with_matrix(others).spill(others.block_names).frame
        frame = pl.DataFrame([column for column in frame if column.name != names[run.start]])
        return replace(others, block=block, block_names=names[run.start : run.stop], frame=frame)

    def _parse_columns(self, chunk: bytes, lines: Ints, columns: list[int]) -> RawTable:
        if not self._types_inferred:
            self._types_inferred = True
            sample = chunk[: chunk.find(b"\n", _SAMPLE_BYTES) + 1]
            if sample and sample.count(b'"') % 2 == 0:
                self._parse_as_text(sample, lines[: sample.count(b"\n")], columns)
        typed = self._parse_typed(chunk, lines, columns)
        return self._parse_as_text(chunk, lines, columns) if typed is None else typed

    def _parse_typed(self, chunk: bytes, lines: Ints, columns: list[int]) -> RawTable | None:
        """The typed route. None unless every line is a row whose cells have the types known so far."""
        strings = self._strings
        if strings.issuperset(columns) or (self.decimal_mark.is_comma and b"." in chunk):
            return None
        frame = self._read_csv(
            chunk, len(lines), {at: pl.String if at in strings else pl.Float64 for at in columns}
        )
        # A row of separators alone, which is no row, leaves a null in every column.
        if frame is None or all(column.has_nulls() for column in frame):
            return None
        if decided := {
            at for at in self._undecided.intersection(columns) if not _all_missing(frame[str(at)])
        }:
            self._undecided -= decided
            return self._parse_typed(chunk, lines, columns)
        text = pl.DataFrame(
            [frame.drop_in_place(str(at)).alias(self._dialect.names[at]) for at in columns if at in strings]
        )
        numeric_names = [self._dialect.names[at] for at in columns if at not in strings]
        return replace(RawTable.of_matrix(self._source, frame, numeric_names, text), lines=lines)

    def _parse_as_text(self, chunk: bytes, lines: Ints, columns: list[int]) -> RawTable:
        """The fallback: read every cell as text, drop what is no row, and convert the numeric columns."""
        frame = self._read_csv(chunk, len(lines), dict.fromkeys(columns, pl.String))
        if frame is None:
            records, lines = self._split_records(chunk, lines, len(columns))
            frame = pl.DataFrame(records, {str(at): pl.String for at in columns}, orient="row")
        # One long column, so that the work does not grow with the number of columns.
        cells = pl.concat(frame.get_columns()).str.strip_chars().alias("cell")
        is_filled = (cells != "").fill_null(False).to_numpy().reshape(frame.width, frame.height).any(axis=0)
        is_header = self._repeats_header(frame, columns)
        keep = is_filled & ~is_header
        if not keep.all():
            cells = cells.filter(np.tile(keep, frame.width))
            frame = frame.filter(keep)
            lines = lines[keep]
        pointed = self.decimal_mark.with_points(cells, lines)
        numbers = self._infer_types(pointed, columns, frame.height)

        names = self._dialect.names
        is_numeric = [at not in self._strings for at in columns]
        text = []
        for place, at in enumerate(columns):
            if at in self._strings:
                written = frame.to_series(place)
                if self.decimal_mark.is_comma:
                    own = slice(place * frame.height, (place + 1) * frame.height)
                    written = pointed[own].zip_with((pointed[own] != cells[own]).fill_null(False), written)
                text.append(written.alias(names[at]))
        block = compact(np.array(numbers[is_numeric].T, order="C"))
        numeric_names = [names[at] for at in compress(columns, is_numeric)]
        return replace(
            RawTable.of_matrix(self._source, block, numeric_names, pl.DataFrame(text)),
            rows=np.flatnonzero(keep[is_filled]),
            lines=lines,
            skipped={"repeated header": int(is_header.sum())} if is_header.any() else {},
        )

    def _infer_types(self, cells: pl.Series, columns: list[int], height: int) -> np.ndarray:
        """Note the columns' types, and give the cells as numbers, one row of the result for each column."""
        shape = (len(columns), height)
        read = cells.to_frame().select(value=parse_number(pl.first()), missing=is_missing(pl.first()))
        no_number = read["value"].is_null().to_numpy().reshape(shape)
        is_text = no_number & ~read["missing"].to_numpy().reshape(shape)
        self._text.update(compress(columns, is_text.any(axis=1)))
        is_word = no_number & (cells != "").fill_null(False).to_numpy().reshape(shape)
        self._undecided = set()
        for place in np.flatnonzero(is_word.any(axis=1)).tolist():
            column = columns[place]
            if column not in self._text:
                self._missing_words[column] = cells[place * height + int(is_word[place].argmax())]
                if no_number[place].all():
                    self._undecided.add(column)
        return read["value"].to_numpy().reshape(shape)

    def _read_csv(
        self, chunk: bytes, height: int, types: dict[int, type[pl.DataType]]
    ) -> pl.DataFrame | None:
        """Polars' reading, with one row for each line. None if any line may be ragged or cannot be parsed."""
        if not 0 < height * len(types) <= len(chunk) or chunk.startswith(_COMPRESSED_STARTS):
            return None
        has_quotes = self._dialect.quoted and b'"' in chunk
        null_values = {
            str(at): word for at, word in self._missing_words.items() if types.get(at) == pl.Float64
        }
        try:
            frame = pl.read_csv(
                chunk,
                has_header=False,
                schema={str(at): dtype for at, dtype in types.items()},
                separator=self._dialect.separator,
                quote_char='"' if has_quotes else None,
                decimal_comma=self.decimal_mark.is_comma,
                null_values=null_values or None,
                # The lossy route takes half as long again on text cells.
                encoding="utf8" if chunk.isascii() else "utf8-lossy",
            )
        except pl.exceptions.PolarsError:
            return None
        # Polars does not see a quote that follows padding.
        if frame.height != height or (has_quotes and self._separator + b' "' in chunk):
            return None
        # It fills a short line with nulls, so then the separators are counted, unless quotes may hide some.
        if frame.to_series(-1).has_nulls() and (
            has_quotes or chunk.count(self._separator) != frame.height * (frame.width - 1)
        ):
            return None
        return frame

    def _split_records(self, chunk: bytes, lines: Ints, width: int) -> tuple[list[list[str | None]], Ints]:
        """The records and their lines, by Python's parser, which takes loose quoting and names a bad line."""
        records = []
        kept = []
        line = 0
        try:
            for line, cells in self._dialect.records(decode(chunk)):
                is_comment = cells and cells[0].startswith("#") and len(cells) != width
                if is_comment or not any(map(str.strip, cells)):
                    continue
                if len(cells) < width or any(map(str.strip, cells[width:])):
                    raise InputError(
                        f"{self._source}, line {lines[line - 1]}, has {plural(len(cells), 'cell')} where "
                        f"the table has {width:,} columns; it starts {cells[0][:40]!r}. Complete or delete "
                        f"that line, and quote any text that holds {self._dialect.separator!r}."
                    )
                records.append([cell or None for cell in cells[:width]])
                kept.append(line - 1)
        except csv.Error as error:
            raise InputError(
                f"{self._source}, line {lines[line]}, is not valid CSV ({error}). Check its quotes."
            ) from error
        return records, lines[np.array(kept, np.int64)]

    def _repeats_header(self, frame: pl.DataFrame, columns: list[int]) -> Bools:
        """Which rows are the header again, as where files have been joined."""
        same = np.full(frame.height, len(self._dialect.header) == len(columns))
        for place, at in enumerate(columns):
            if not same.any():
                break
            cells = frame.to_series(place).fill_null("").str.strip_chars(" \t\r\ufeff")
            same &= (cells == self._dialect.header[at].strip()).to_numpy()
        return same


def _all_missing(column: pl.Series) -> bool:
    return column.unique().to_frame().select(is_missing(pl.first()).all()).item()
