"""Reading connection logs as records, a piece at a time. A broken line is counted and passed over."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from redan.core import limits
from redan.core.arrays import Bools
from redan.core.errors import InputError, first_line
from redan.core.text import plural
from redan.data.flows import zeek
from redan.data.flows.argus import EXPORT_COMMAND
from redan.data.flows.parser import LineBatch, LogHeader, LogParser
from redan.data.flows.sensors import SIDES, SensorFormat, sensor_of
from redan.data.flows.times import WRITE_YEAR_FIRST, TimeReader, spreadsheet_doubt
from redan.data.formats import parquet
from redan.data.labels import AUTOMATIC, Labels
from redan.data.reading import files_in
from redan.data.streams import chunks, read_errors
from redan.scan.logs import states
from redan.scan.logs.conversion import FIELDS, LogLabelColumns, columns_by_field, sensor_in, to_records
from redan.scan.logs.joining import Joiner, turn_lone_replies
from redan.scan.records import Proto, Records, in_order

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
# The text that is parsed at once. A megabyte stays in the processor's cache.
PIECE_BYTES = 2**20
# Pieces whose lines are longer than this are joined to as many as `_MOST_JOINED` more.
_SHORT_LINE_BYTES, _MOST_JOINED = 160, 3
# A log that goes on is given up after this many lines, if not one of them is of use.
ENOUGH_LINES = 100
# The rows of a Parquet file that make about one piece of text.
_PARQUET_ROWS = 2**13


class FlowBatch(NamedTuple):
    """Consecutive records of a log."""

    records: Records
    # If they were asked for, all the log's columns, named as in a table of that log: a row for each record.
    cells: pl.DataFrame | None = None


@dataclass
class ReadCounts:
    """What has been read, over any number of files."""

    records: int = 0
    # The records whose protocol is TCP, UDP or ICMP.
    known_protocol: int = 0
    unreadable: int = 0
    # The file and line of the first line that could not be read.
    first_unreadable: str = ""
    # The columns that labels were read from.
    label_columns: list[str] = field(default_factory=list)

    def notes(self) -> list[str]:
        """What the user should know about the lines so far."""
        if not self.unreadable:
            return []
        lines = plural(self.unreadable, "line")
        return [f"Passed over {lines} with no readable IP connection; the first is {self.first_unreadable}."]


def unreadable_log(path: Path, counts: ReadCounts) -> InputError:
    """The refusal of a log in which most lines hold no record."""
    return InputError(
        f"Most lines of {path} cannot be read; the first is {counts.first_unreadable}. Each needs a time "
        "with its date, IP addresses, ports as numbers, and a state or counts. "
        f"With Argus, export with: {EXPORT_COMMAND}"
    )


def unknown_protocols(path: Path) -> InputError:
    """The refusal of a log in which the detector could never find a scan."""
    return InputError(
        f"No record of {path} has a protocol that Redan recognises, so no scan could be found. "
        "Write the protocols as tcp, udp and icmp, or as their numbers 6, 17 and 1."
    )


class ConnectionReader:
    """Turns the text of one log into records, and updates `counts`. Without `labels`, it reads none.

    `sensor` is the user's mapping of the log's columns. Without it, they are recognised.
    """

    def __init__(
        self,
        source: str,
        counts: ReadCounts,
        labels: Labels | None = None,
        *,
        keep_cells: bool = False,
        sensor: SensorFormat | None = None,
    ) -> None:
        self.mapping = self._sensor = sensor
        self.joiner = Joiner()
        self._times = TimeReader()
        self._has_read = False
        self._keep_cells = keep_cells
        self._source = source
        self.counts = counts
        self._labels = labels
        self._parser = LogParser(source, strict=False, select=self._select, numeric_keys=zeek.NUMBERS)
        # For the current header: the column of each field, and the label columns.
        self._columns: dict[str, str] = {}
        self._label_columns: LogLabelColumns | None = None

    def restart(self) -> None:
        """Take a new file. If it has no header, the last one holds."""
        self._parser.restart()

    def feed(self, text: bytes) -> Iterator[FlowBatch]:
        """The records of the next lines. `text` ends with a line feed."""
        for batch in self._parser.feed(text):
            if len((flows := self._flows(batch)).records):
                yield flows

    def finish(self) -> Iterator[FlowBatch]:
        """The one-way records that still wait for their replies. Call it when no more lines are at hand."""
        if len((flows := self._completed(*self.joiner.take(everything=True))).records):
            yield flows

    def _select(self, header: LogHeader) -> list[str]:
        if sensor := self.mapping or sensor_of(header.columns):
            self._sensor = sensor_in(header.columns, sensor, self._source)
            columns = dict(self._sensor.columns)
        else:
            columns = columns_by_field(header.columns, self._source)
            self._sensor = None
            if header.separator is None:
                # Zeek's JSON leaves out what is unset, so its own names stand in for those not seen yet.
                columns = {name: spellings[0] for name, spellings in FIELDS.items()} | columns
        self._columns = columns
        selected = list(columns.values())
        if self._keep_cells:
            selected = [*header.columns, *selected]
        if self._labels is not None:
            self._label_columns = LogLabelColumns.find(header.columns, self._labels, self._source)
            selected += self._label_columns.columns
            known = self.counts.label_columns
            known += [name for name in self._label_columns.names if name not in known]
        return list(dict.fromkeys(selected))

    def _flows(self, batch: LineBatch) -> FlowBatch:
        cells = {name: batch.cells[column] for name, column in self._columns.items()}
        if batch.header.is_csv and batch.header.separator != ",":
            for name in cells.keys() & {"ts", "duration"}:
                cells[name] = cells[name].str.replace(",", ".", literal=True)
        records, readable = to_records(cells, self._source, self._times, self._sensor)
        doubt = spreadsheet_doubt(cells["ts"]) if batch.header.is_csv and not self._has_read else None
        if doubt := doubt or self._times.doubt:
            raise InputError(f"In {self._source}, {doubt}. {WRITE_YEAR_FIRST}")
        self._has_read = True
        if self._label_columns is not None:
            records["label"] = self._label_columns.classes(batch.cells)
        if not readable.all():
            self._count_unreadable(batch, ~readable & ~_is_management(cells["proto"]))
            records = records[readable]
        self.counts.records += len(records)
        self.counts.known_protocol += int(np.count_nonzero(records["proto"] != Proto.OTHER))
        kept = batch.cells.filter(readable) if self._keep_cells else None
        if self._sensor is not None and self._sensor.one_way:
            self.joiner.add(records, kept)
            records, kept = self.joiner.take(everything=False)
        return self._completed(records, kept)

    def _completed(self, records: Records, cells: pl.DataFrame | None) -> FlowBatch:
        if self._sensor is not None:
            states.infer_flags(records, self._sensor)
            if self._sensor.one_way and cells is None:
                turn_lone_replies(records)
            states.complete(records, without_payload=() if self._sensor.sizes == "payload" else SIDES)
        return FlowBatch(records, cells)

    def _count_unreadable(self, batch: LineBatch, unreadable: Bools) -> None:
        rows = batch.without_fillers(np.flatnonzero(unreadable).tolist())
        self.counts.unreadable += len(rows)
        if rows and not self.counts.first_unreadable:
            self.counts.first_unreadable = f"{self._source}, line {batch.lines[rows[0]]}"


def _is_management(protocols: pl.Series) -> Bools:
    """Which lines are Argus's reports on itself, which `ra` prints among the flows."""
    return (protocols.cast(pl.String).str.strip_chars() == "man").fill_null(False).to_numpy()


def log_files(paths: Paths) -> tuple[Path, ...]:
    """The files named, and the connection logs of each folder in order of name."""
    files: list[Path] = []
    for path in map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths):
        # The names that logrotate gives, such as conn.log.1, have no suffix that says they are data.
        is_rotated = os.path.isdir(path) and any(path.rglob("conn.log[.-][0-9]*"))
        inside = sorted(path.rglob("conn.*log*")) if is_rotated else files_in([path])
        files += [file for file in inside if file.name.startswith("conn.")] or inside
    return tuple(files)


def log_text(path: Path, size: int) -> Iterator[bytes]:
    """A finished log's text, in pieces of whole lines and about `size` bytes. Parquet is given as CSV."""
    if path.is_file():
        with read_errors(path), path.open("rb") as file:
            if file.read(len(parquet.MAGIC)) == parquet.MAGIC:
                return _parquet_as_csv(path)
        return _with_enough_lines(chunks(path, limits.DATA_BYTES, size), size // _SHORT_LINE_BYTES)
    return chunks(path, limits.DATA_BYTES, size)


def _with_enough_lines(pieces: Iterator[bytes], lines: int) -> Iterator[bytes]:
    """The pieces, several at a time where lines are long. Each batch has a fixed cost, whatever it holds."""
    for piece in pieces:
        estimate = 1 + 16 * piece.count(b"\n", 0, len(piece) // 16)
        yield b"".join([piece, *islice(pieces, min(lines // estimate, _MOST_JOINED))])


def _parquet_as_csv(path: Path) -> Iterator[bytes]:
    try:
        table = pl.scan_parquet(path.absolute(), glob=False, hive_partitioning=False)
        table = table.select(~pl.selectors.nested()).with_columns(
            pl.selectors.duration().dt.total_microseconds() / 1e6
        )
        for number, frame in enumerate(table.collect_batches(chunk_size=_PARQUET_ROWS)):
            yield frame.write_csv(include_header=number == 0).encode()
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise InputError(f"Cannot read {path} as Parquet: {first_line(error)}. Export it again.") from error


def oldest_first(paths: Paths, sensor: SensorFormat | None = None) -> Sequence[Path]:
    """The files by the time of their first records, which names need not follow. A pipe keeps the order."""

    def start_time(path: Path) -> float:
        reader = ConnectionReader(str(path), ReadCounts(), sensor=sensor)
        texts = log_text(path, 2**16)
        pieces = (flows.records for text in texts for flows in (*reader.feed(text), *reader.finish()))
        return next((float(np.median(piece["ts"] + piece["duration"])) for piece in pieces), 0.0)

    files = log_files(paths)
    return sorted(files, key=start_time) if len(files) > 1 and all(map(os.path.isfile, files)) else files


def read_pieces(
    paths: Paths,
    counts: ReadCounts,
    labels: Labels | None = None,
    *,
    keep_cells: bool = False,
    sensor: SensorFormat | None = None,
) -> Iterator[FlowBatch]:
    """The records of finished logs, which may be compressed, in the order in which they stand."""
    files = log_files(paths)
    for path in files:
        before = replace(counts)
        reader = ConnectionReader(str(path), counts, labels, keep_cells=keep_cells, sensor=sensor)
        for text in log_text(path, PIECE_BYTES):
            yield from reader.feed(text)
        yield from reader.finish()
        records = counts.records - before.records
        if counts.unreadable - before.unreadable > max(records, 1):
            raise unreadable_log(path, counts)
        # A short file among others may well hold nothing but other protocols.
        if records >= ENOUGH_LINES and counts.known_protocol == before.known_protocol:
            raise unknown_protocols(path)
    if counts.records and not counts.known_protocol:
        raise unknown_protocols(files[0])


def read_log(
    paths: Paths,
    labels: Labels = AUTOMATIC,
    counts: ReadCounts | None = None,
    sensor: SensorFormat | None = None,
) -> Records:
    """All the records of finished logs, in order of time. A log with no labels counts as benign."""
    counts = counts or ReadCounts()
    pieces = []
    for records, _ in read_pieces(paths, counts, labels, sensor=sensor):
        limits.CONNECTIONS.check(counts.records, "The log")
        pieces.append(records)
    return in_order(*pieces)
