"""Reading connection logs as records, a piece at a time. A broken line is counted and passed over."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import polars as pl

from redan.core import limits
from redan.core.arrays import Bools
from redan.core.errors import InputError
from redan.core.text import plural
from redan.data.flows import zeek
from redan.data.flows.argus import EXPORT_COMMAND
from redan.data.flows.parser import LineBatch, LogHeader, LogParser
from redan.data.labels import AUTOMATIC, Labels
from redan.data.reading import files_in
from redan.data.streams import chunks
from redan.scan.logs.conversion import FIELDS, LogLabelColumns, columns_by_field, to_records
from redan.scan.records import Proto, Records, in_order

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
# The text that is parsed at once. A megabyte stays in the processor's cache.
PIECE_BYTES = 2**20
# A log that goes on is given up after this many lines, if not one of them is of use.
ENOUGH_LINES = 100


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
        "with its date, IP addresses, ports as numbers and a state. "
        f"With Argus, export with: {EXPORT_COMMAND}"
    )


def unknown_protocols(path: Path) -> InputError:
    """The refusal of a log in which the detector could never find a scan."""
    return InputError(
        f"No record of {path} has a protocol that Redan recognises, so no scan could be found. "
        "Write the protocols as tcp, udp and icmp, or as their numbers 6, 17 and 1."
    )


class ConnectionReader:
    """Turns the text of one log into records, and updates `counts`. Without `labels`, it reads none."""

    def __init__(self, source: str, counts: ReadCounts, labels: Labels | None = None) -> None:
        self._source = source
        self._counts = counts
        self._labels = labels
        self._parser = LogParser(source, strict=False, select=self._select, numeric_keys=zeek.NUMBERS)
        # For the current header: the column of each field, and the label columns.
        self._columns: dict[str, str] = {}
        self._label_columns: LogLabelColumns | None = None

    def restart(self) -> None:
        """Take a new file. If it has no header, the last one holds."""
        self._parser.restart()

    def feed(self, text: bytes) -> Iterator[Records]:
        """The records of the next lines. `text` ends with a line feed."""
        for batch in self._parser.feed(text):
            if len(records := self._records(batch)):
                yield records

    def _select(self, header: LogHeader) -> list[str]:
        columns = columns_by_field(header.columns, self._source)
        if header.separator is None:
            # Zeek's JSON leaves out what is unset, so its own names stand in for those not seen yet.
            columns = {name: spellings[0] for name, spellings in FIELDS.items()} | columns
        self._columns = columns
        selected = list(columns.values())
        if self._labels is not None:
            self._label_columns = LogLabelColumns.find(header.columns, self._labels, self._source)
            selected += self._label_columns.columns
            known = self._counts.label_columns
            known += [name for name in self._label_columns.names if name not in known]
        return list(dict.fromkeys(selected))

    def _records(self, batch: LineBatch) -> Records:
        cells = {name: batch.cells[column] for name, column in self._columns.items()}
        if batch.header.is_csv and batch.header.separator != ",":
            for name in cells.keys() & {"ts", "duration"}:
                cells[name] = cells[name].str.replace(",", ".", literal=True)
        records, readable = to_records(cells, self._source)
        if self._label_columns is not None:
            records["label"] = self._label_columns.classes(batch.cells)
        if not readable.all():
            self._count_unreadable(batch, ~readable & ~_is_management(cells["proto"]))
            records = records[readable]
        self._counts.records += len(records)
        self._counts.known_protocol += int(np.count_nonzero(records["proto"] != Proto.OTHER))
        return records

    def _count_unreadable(self, batch: LineBatch, unreadable: Bools) -> None:
        rows = batch.without_fillers(np.flatnonzero(unreadable).tolist())
        self._counts.unreadable += len(rows)
        if rows and not self._counts.first_unreadable:
            self._counts.first_unreadable = f"{self._source}, line {batch.first_line + rows[0]}"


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


def oldest_first(paths: Paths) -> Sequence[Path]:
    """The files by the time of their first records, which names need not follow. A pipe keeps the order."""

    def start_time(path: Path) -> float:
        reader = ConnectionReader(str(path), ReadCounts())
        pieces = (piece for text in chunks(path, limits.DATA_BYTES, 2**16) for piece in reader.feed(text))
        return next((float(np.median(piece["ts"] + piece["duration"])) for piece in pieces), 0.0)

    files = log_files(paths)
    return sorted(files, key=start_time) if len(files) > 1 and all(map(os.path.isfile, files)) else files


def read_pieces(paths: Paths, counts: ReadCounts, labels: Labels | None = None) -> Iterator[Records]:
    """The records of finished logs, which may be compressed, in the order in which they stand."""
    files = log_files(paths)
    for path in files:
        before = replace(counts)
        reader = ConnectionReader(str(path), counts, labels)
        for text in chunks(path, limits.DATA_BYTES, PIECE_BYTES):
            yield from reader.feed(text)
        records = counts.records - before.records
        if counts.unreadable - before.unreadable > max(records, 1):
            raise unreadable_log(path, counts)
        # A short file among others may well hold nothing but other protocols.
        if records >= ENOUGH_LINES and counts.known_protocol == before.known_protocol:
            raise unknown_protocols(path)
    if counts.records and not counts.known_protocol:
        raise unknown_protocols(files[0])


def read_log(paths: Paths, labels: Labels = AUTOMATIC, counts: ReadCounts | None = None) -> Records:
    """All the records of finished logs, in order of time. A log with no labels counts as benign."""
    counts = counts or ReadCounts()
    pieces = []
    for records in read_pieces(paths, counts, labels):
        limits.CONNECTIONS.check(counts.records, "The log")
        pieces.append(records)
    return in_order(*pieces)
