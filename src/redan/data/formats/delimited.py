"""CSV and its relatives, a chunk at a time: by the quickest of three routes that the chunk allows."""

import csv
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import compress

import numpy as np
import polars as pl

from redan.core import limits
from redan.core.arrays import Ints
from redan.core.errors import InputError
from redan.core.text import counted
from redan.data.cells import compact, is_missing, number
from redan.data.formats.dialect import Dialect
from redan.data.raw_table import RawTable, stands_apart
from redan.data.streams import decode

_COMMA_DECIMAL = r"^\s*[-+]?(\d+|\d{1,3}(\.\d{3})+),\d+([eE][-+]?\d+)?\s*$"
_COMMA_NOTE = "Commas in numbers are read as decimal points."
# Polars would unpack a chunk that starts like zlib, gzip or Zstandard.
_PACKED = (b"x\x01", b"x^", b"x\x9c", b"x\xda", b"\x1f\x8b", b"\x28\xb5")
_THOUSANDS = r"^\s*[-+]?[1-9]\d{0,2},\d{3}\s*$"
_POINTED = r"^[-+]?[1-9]\d{0,2}(\.\d{3}){1,2}$"


@dataclass
class Typing:
    """How columns have been read, over all chunks and files. Letter case and padding do not count."""

    text: set[str] = field(default_factory=set)
    numeric: set[tuple[str, ...]] = field(default_factory=set)

    def mixed(self) -> list[str]:
        """Text columns that were also read as numbers, which loses spellings such as `01`."""
        return sorted({name for names in self.numeric for name in names if _key(name) in self.text})


def _key(name: str) -> str:
    return name.strip().casefold()


def read_delimited(
    source: str, chunks: Iterable[bytes], dialect: Dialect, typing: Typing | None = None
) -> Iterator[RawTable]:
    parser = _Parser(source, dialect, typing or Typing())
    above = dialect.preamble
    for chunk in _whole_records(chunks, source) if dialect.quoted else chunks:
        while above and chunk:
            chunk, above = chunk[chunk.find(b"\n") + 1 :], above - 1
        if chunk:
            yield parser.parse(chunk)


def _whole_records(chunks: Iterable[bytes], source: str) -> Iterator[bytes]:
    """Join chunks that were cut inside a quoted cell."""
    pending = b""
    for chunk in chunks:
        pending += chunk
        if b'"' not in pending or pending.count(b'"') % 2 == 0 or len(pending) > 2 * len(chunk):
            yield pending
            pending = b""
        limits.LINE_BYTES.check(len(pending), source)
    if pending:
        yield pending


def _all_missing(column: pl.Series) -> bool:
    return column.unique().to_frame().select(is_missing(pl.first()).all()).item()


class _Parser:
    """Parses one file's chunks in order. Polars gets positions for names: it reads some as patterns."""

    def __init__(self, source: str, dialect: Dialect, typing: Typing) -> None:
        self.source, self.dialect, self.typing = source, dialect, typing
        self.line = dialect.preamble
        self.separator = dialect.separator.encode()
        self.all = range(len(dialect.names))
        self.outer = [at for at in self.all if at not in dialect.bits]
        self.apart = {at for at in self.outer if stands_apart(dialect.names[at])}
        # The columns in which text has been seen.
        self.text = {at for at in self.all if _key(dialect.names[at]) in typing.text}
        self.begun = self.decimal_comma = False
        # For each numeric column, the word that it was last seen to use for a missing cell.
        self.nulls: dict[str, str] = {}
        # The columns with such a word and no number. They stay text: a later row may make the word a value.
        self.blank: set[int] = set()

    def parse(self, chunk: bytes) -> RawTable:
        chunk, lines = self._without_blank_lines(chunk)
        run = self.dialect.bits
        sheet = self._bits(chunk, lines) if run and chunk and self.text.isdisjoint(run) else None
        if sheet is None:
            sheet = self._general(chunk, lines, list(self.all))
        self.typing.text.update(_key(self.dialect.names[at]) for at in self.text)
        self.typing.numeric.update([sheet.block_names] if len(sheet) else [])
        notes = (*self.dialect.notes, _COMMA_NOTE) if self.decimal_comma else self.dialect.notes
        return replace(sheet, columns=self.dialect.names, named=bool(self.dialect.header), notes=notes)

    def _without_blank_lines(self, chunk: bytes) -> tuple[bytes, Ints]:
        """The other lines, and the number of each in the file."""
        data = np.frombuffer(chunk, np.uint8)
        ends = np.flatnonzero(data == ord("\n"))
        lengths = np.diff(ends, prepend=-1)
        lines = np.arange(len(ends)) + self.line + 1
        self.line += len(ends)
        blank = (lengths == 1) | ((lengths == 2) & (data[ends - 1] == ord("\r")))
        if not blank.any():
            return chunk, lines
        if self.dialect.quoted:
            blank &= np.searchsorted(np.flatnonzero(data == ord('"')), ends) % 2 == 0
        return data[np.repeat(~blank, lengths)].tobytes(), lines[~blank]

    def _bits(self, chunk: bytes, lines: Ints) -> RawTable | None:
        """Read a run of one-character cells straight from the bytes, where every line has the run."""
        run, separator = self.dialect.bits, self.separator
        length, before, after = 2 * len(run), run.start, len(self.all) - run.stop
        inner, outer = [], []
        for line in chunk.split(b"\n")[:-1]:
            *left, rest = (line.removesuffix(b"\r") + separator).split(separator, before)
            tail = rest[length:]
            if (
                len(rest) < length
                or tail.count(separator) != after
                or any(cell.count(b'"') % 2 for cell in left)
            ):
                return None
            inner.append(rest[:length])
            # The leading cell keeps a row from looking empty when only the run is filled.
            outer.append(separator.join([b"0", *left, tail])[:-1])
        pairs = np.frombuffer(b"".join(inner), "<u2").reshape(len(inner), len(run))
        cells = pairs - np.uint16(separator[0] * 256 + ord("0"))
        if cells.max() <= 1:
            block = compact(cells.astype(np.uint8))
        elif ((cells <= 1) | (unknown := cells == ord("?") - ord("0"))).all():
            block = compact(np.where(unknown, np.nan, cells))
        else:
            return None
        rest_of_row = self._general(b"\n".join([*outer, b""]), lines, [run.start, *self.outer])
        names = self.dialect.names
        loose = rest_of_row.spill(rest_of_row.block_names).frame
        frame = pl.DataFrame([column for column in loose if column.name != names[run.start]])
        return replace(rest_of_row, block=block, block_names=names[run.start : run.stop], frame=frame)

    def _general(self, chunk: bytes, lines: Ints, columns: list[int]) -> RawTable:
        if not self.begun:
            self.begun = True
            start = chunk[: chunk.find(b"\n", 2**14) + 1]
            if start and not start.count(b'"') % 2:
                self._careful(start, lines[: start.count(b"\n")], columns)
        return self._typed(chunk, lines, columns) or self._careful(chunk, lines, columns)

    def _polars(self, chunk: bytes, height: int, schema: dict[str, type[pl.DataType]]) -> pl.DataFrame | None:
        """The chunk with one row for each line, or None if any line may be ragged or cannot be parsed."""
        if not 0 < height * len(schema) <= len(chunk) or chunk.startswith(_PACKED):
            return None
        quotes = self.dialect.quoted and b'"' in chunk
        try:
            frame = pl.read_csv(
                chunk,
                has_header=False,
                schema=schema,
                separator=self.dialect.separator,
                quote_char='"' if quotes else None,
                decimal_comma=self.decimal_comma,
                null_values={at: word for at, word in self.nulls.items() if schema.get(at) == pl.Float64}
                or None,
                encoding="utf8-lossy",
            )
        except pl.exceptions.PolarsError:
            return None
        if frame.height != height or (quotes and self.separator + b' "' in chunk):
            return None
        if frame.to_series(-1).has_nulls() and (
            quotes or chunk.count(self.separator) != frame.height * (frame.width - 1)
        ):
            return None
        return frame

    def _typed(self, chunk: bytes, lines: Ints, columns: list[int]) -> RawTable | None:
        """The quick route, for clean rows whose types are known."""
        text = self.apart | self.blank | self.text
        if text.issuperset(columns) or (self.decimal_comma and b"." in chunk):
            return None
        frame = self._polars(
            chunk, len(lines), {str(at): pl.String if at in text else pl.Float64 for at in columns}
        )
        if frame is None or all(column.has_nulls() for column in frame):
            return None
        if filled := {at for at in self.blank.intersection(columns) if not _all_missing(frame[str(at)])}:
            self.blank -= filled
            return self._typed(chunk, lines, columns)
        names = self.dialect.names
        loose = pl.DataFrame([frame.drop_in_place(str(at)).alias(names[at]) for at in columns if at in text])
        block = compact(frame.to_numpy(order="c", writable=True))
        sheet = RawTable.of_matrix(self.source, block, [names[at] for at in columns if at not in text], loose)
        return replace(sheet, lines=lines)

    def _careful(self, chunk: bytes, lines: Ints, columns: list[int]) -> RawTable:
        """Read every cell as text, drop what is no row, then turn to numbers what can be."""
        schema: dict[str, type[pl.DataType]] = {str(at): pl.String for at in columns}
        frame = self._polars(chunk, len(lines), schema)
        if frame is None:
            cells, lines = self._split(chunk, lines, len(columns))
            frame = pl.DataFrame(cells, schema, orient="row")
        height, width = frame.shape
        # One long column, so that the work does not grow with the number of columns.
        flat = pl.concat(frame.get_columns()).str.strip_chars().alias("cell")
        filled = (flat != "").fill_null(False).to_numpy().reshape(width, height).any(axis=0)
        repeat = self._repeats_header(frame, columns)
        keep = filled & ~repeat
        if not keep.all():
            flat, lines = flat.filter(np.tile(keep, width)), lines[keep]
        return replace(
            self._converted(self._pointed(flat, lines), columns, len(lines)),
            rows=np.flatnonzero(keep[filled]),
            lines=lines,
            skipped={"repeated header": int(repeat.sum())} if repeat.any() else {},
        )

    def _converted(self, flat: pl.Series, columns: list[int], height: int) -> RawTable:
        """Columns, laid end to end, as numbers where they have no text. Later chunks gain from this."""
        read = flat.to_frame().select(value=number(pl.first()), missing=is_missing(pl.first()))
        unread, shape = read["value"].is_null(), (len(columns), height)
        wrong = (unread & ~read["missing"]).to_numpy().reshape(shape).any(axis=1)
        self.text.update(columns[place] for place in np.flatnonzero(wrong))
        words = (unread & (flat != "").fill_null(False)).to_numpy().reshape(shape)
        numberless, self.blank = unread.to_numpy().reshape(shape), set()
        for place in np.flatnonzero(words.any(axis=1)).tolist():
            if columns[place] not in self.text:
                self.nulls[str(columns[place])] = flat[place * height + int(words[place].argmax())]
                self.blank.update([columns[place]] if numberless[place].all() else [])
        names, text = self.dialect.names, self.apart | self.blank | self.text
        numeric = [at not in text for at in columns]
        block = compact(np.array(read["value"].to_numpy().reshape(shape)[numeric].T, order="C"))
        loose = [
            # Gathered, since a slice would keep the whole chunk's cells alive.
            flat.gather(np.arange(place * height, (place + 1) * height)).alias(names[at])
            for place, at in enumerate(columns)
            if at in text
        ]
        return RawTable.of_matrix(
            self.source, block, [names[at] for at in compress(columns, numeric)], pl.DataFrame(loose)
        )

    def _split(self, chunk: bytes, lines: Ints, width: int) -> tuple[list[list[str | None]], Ints]:
        """The slow route, for loose quoting and ragged lines, which it can name."""
        rows, kept, line = [], [], 0
        try:
            for line, cells in self.dialect.records(decode(chunk)):
                if not any(map(str.strip, cells)) or (cells[0].startswith("#") and len(cells) != width):
                    continue
                if len(cells) < width or any(map(str.strip, cells[width:])):
                    raise InputError(
                        f"{self.source}, line {lines[line - 1]}, has {counted(len(cells), 'cell')} where the "
                        f"table has {width:,} columns; it starts {cells[0][:40]!r}. Complete or delete that "
                        f"line, and quote any text that holds {self.dialect.separator!r}."
                    )
                rows.append([cell or None for cell in cells[:width]])
                kept.append(line - 1)
        except csv.Error as error:
            raise InputError(
                f"{self.source}, line {lines[line]}, is not valid CSV ({error}). Check its quotes."
            ) from error
        return rows, lines[np.array(kept, np.int64)]

    def _repeats_header(self, frame: pl.DataFrame, columns: list[int]) -> np.ndarray:
        header = self.dialect.header
        same = np.full(frame.height, len(header) == len(columns))
        for place, at in enumerate(columns):
            if not same.any():
                break
            cell = frame.to_series(place).fill_null("").str.strip_chars(" \t\r\ufeff")
            same &= (cell == header[at].strip()).to_numpy()
        return same

    def _pointed(self, flat: pl.Series, lines: Ints) -> pl.Series:
        """Cells with their decimal commas turned to points, if the file has them."""
        commas = flat.str.contains(_COMMA_DECIMAL).fill_null(False)
        if not self.decimal_comma:
            # "1,234" alone could be either; only a semicolon between cells settles it.
            sure = commas if self.dialect.separator == ";" else commas & ~flat.str.contains(_THOUSANDS)
            if self.dialect.separator == "," or not sure.any():
                return flat
            self.decimal_comma = True
        doubtful = flat.str.contains(_POINTED).arg_true()
        if len(doubtful):
            at = doubtful[0]
            raise InputError(
                f"{self.source}, line {lines[at % len(lines)]}, has {flat[at]!r} among numbers with decimal "
                "commas, so the point may mark thousands or decimals. Save it without thousands separators."
            )
        pointed = flat.str.replace_all(".", "", literal=True).str.replace(",", ".", literal=True)
        return pointed.zip_with(commas, flat)
