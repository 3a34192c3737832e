"""Connection logs as records, a piece at a time. A broken line is counted and passed over."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path

import numpy as np
import polars as pl

from redan.core import limits
from redan.core.errors import InputError, listing, suggestion
from redan.core.text import counted
from redan.data import Labels, roles
from redan.data.cells import to_text
from redan.data.formats.dialect import sniff
from redan.data.labels import AUTOMATIC, fold
from redan.data.reading import files_in
from redan.data.streams import chunks, decode
from redan.scan.records import AMOUNTS, Records, in_order
from redan.scan.sensors import FIELDS, converted, fields_in

Paths = str | PathLike[str] | Sequence[str | PathLike[str]]
PIECE = 2**20
# No sensor writes a longer line of JSON, and a parser could exhaust its stack on one.
_LONGEST_JSON = 2**13
_DIRECTIVES = re.compile(rb"(?:#[^\n]*\n)+")
_SCAN = re.compile(r"scan|recon")
_BENIGN = re.compile(r"^(0|false|benign|normal)$|from-normal")


@dataclass
class Tally:
    """What was read, over any number of files."""

    records: int = 0
    unreadable: int = 0
    # The file and line of the first that could not be read.
    first: str = ""
    # The columns that labels were read from.
    labels: list[str] = field(default_factory=list)

    def notes(self) -> list[str]:
        told = f"Passed over {counted(self.unreadable, 'line')} with no readable IP connection"
        return [f"{told}; the first is {self.first}."] if self.unreadable else []

    def refusal(self, path: Path) -> InputError:
        return InputError(
            f"Most lines of {path} cannot be read; the first is {self.first}. Each needs a time with "
            "its date, IP addresses, ports as numbers and a state. With Argus, export with: ra -n -u -Z b"
        )


class Parser:
    """Reads one file's text in order: Zeek's TSV or JSON, or any delimited table with a header."""

    def __init__(self, source: str, tally: Tally, labels: Labels | None = None) -> None:
        self._source, self._tally, self._labels = source, tally, labels
        self._line, self._known = 1, False
        # None for JSON.
        self._separator: str | None = None
        self._columns: list[str] = []
        self._fields: dict[str, str] = {}
        self._quoted = False
        # The keys of JSON records that hold numbers.
        self._numeric: set[str] = set()

    def restart(self) -> None:
        """Take a new file. With no header, as when a log was emptied under its writer, the last one holds."""
        self._line, self._known = 1, False

    def feed(self, text: bytes) -> Iterator[Records]:
        """The records of the next whole lines."""
        start = 0
        while start < len(text):
            if header := _DIRECTIVES.match(text, start):
                end = header.end()
                self._obey(header[0])
                self._line += header[0].count(b"\n")
            else:
                # A search for one byte is much the quicker.
                end = (text.find(b"#", start) > 0 and text.find(b"\n#", start) + 1) or len(text)
                if len(records := self._records(text[start:end])):
                    yield records
            start = end

    def _obey(self, directives: bytes) -> None:
        """Joined or rotated logs have a header in the middle, perhaps with other fields."""
        for line in decode(directives).splitlines():
            if line.startswith("#path") and not line[6:].startswith("conn"):
                raise InputError(f"{self._source} is Zeek's {line[6:46]!r} log. Give its conn.log.")
            if line.startswith("#fields") and line[7:8].isascii() and len(line) > 8:
                self._name(line[8:].split(line[7]), line[7], quoted=False)

    def _name(self, columns: list[str], separator: str, quoted: bool) -> None:
        self._fields = fields_in(columns, self._source)
        self._columns, self._separator, self._quoted, self._known = columns, separator, quoted, True

    def _records(self, text: bytes) -> Records:
        first = self._line
        self._line += text.count(b"\n")
        if not self._known and text.strip():
            try:
                skipped = self._recognise(text)
                text, first = text.split(b"\n", skipped)[-1], first + skipped
            except InputError:
                if not self._fields:
                    raise
            self._known = True
        if not text.strip():
            return in_order()
        frame = self._json(text) if self._separator is None else self._delimited(text)
        records, readable = converted({key: frame[name] for key, name in self._fields.items()}, self._source)
        if self._labels is not None:
            records["label"] = self._labelled(frame, self._labels)
        if not readable.all():
            lines = text.split(b"\n")
            bad = [at for at in np.flatnonzero(~readable).tolist() if not self._is_filler(lines[at])]
            self._tally.unreadable += len(bad)
            if bad and not self._tally.first:
                self._tally.first = f"{self._source}, line {first + bad[0]}"
            records = records[readable]
        self._tally.records += len(records)
        return records

    def _is_filler(self, line: bytes) -> bool:
        """An empty row, or the header once more."""
        header = self._quoted and all(name.encode() in line for name in self._fields.values())
        return header or not line.strip(b' \t\r,;|"')

    def _recognise(self, text: bytes) -> int:
        """Learn the layout from the first lines, and say how many of them are no records."""
        objects = filter(None, map(_object, text.split(b"\n", 20)[:20]))
        if record := {key: value for each in objects for key, value in each.items()}:
            # Zeek leaves out what is unset, so its own names stand in for those that this record lacks.
            self._fields = {key: names[0] for key, names in FIELDS.items()} | fields_in(record, self._source)
            self._columns = list(dict.fromkeys([*record, *self._fields.values()]))
            self._numeric = {name for name, value in record.items() if type(value) in (int, float)}
            self._numeric |= {self._fields[key] for key in AMOUNTS} - record.keys()
            self._separator, self._quoted = None, False
            return 0
        dialect = sniff(text, self._source)
        self._name(list(dialect.names), dialect.separator, quoted=True)
        return dialect.preamble

    def _wanted(self) -> list[str]:
        return list(dict.fromkeys([*self._fields.values(), *self._label_columns()]))

    def _delimited(self, text: bytes) -> pl.DataFrame:
        assert self._separator is not None
        # Positions stand for names, some of which Polars would read as patterns. The row that gives them also
        # fixes the width, whatever the first record's is.
        header = self._separator.join(map(str, range(len(self._columns)))).encode()
        places = {str(self._columns.index(name)): name for name in self._wanted()}
        try:
            frame = pl.read_csv(
                header + b"\n" + text,
                separator=self._separator,
                quote_char='"' if self._quoted else None,
                columns=list(places),
                infer_schema=False,
                truncate_ragged_lines=True,
                encoding="utf8-lossy",
            )
        except pl.exceptions.PolarsError as error:
            raise InputError(
                f"{self._source} is not valid CSV before line {self._line}. Check its quotes."
            ) from error
        frame = pl.DataFrame([frame[place].alias(name) for place, name in places.items()])
        if self._quoted and self._separator != ",":
            decimal = [self._fields[key] for key in ("ts", "duration") if key in self._fields]
            frame = frame.with_columns(frame[name].str.replace(",", ".", literal=True) for name in decimal)
        return frame

    def _json(self, text: bytes) -> pl.DataFrame:
        """One row for each line; of nulls, where it is no record."""
        schema = {name: pl.Float64 if name in self._numeric else pl.String for name in self._wanted()}
        ends = np.flatnonzero(np.frombuffer(text, np.uint8) == ord("\n"))
        if np.diff(ends, prepend=0).max() <= _LONGEST_JSON and text.startswith(b"{"):
            try:
                if (frame := pl.read_ndjson(text, schema=schema)).height == len(ends):
                    return frame
            except pl.exceptions.PolarsError:
                pass
        rows = [_object(line) or {} for line in text.split(b"\n")[:-1]]
        return pl.DataFrame(
            pl.Series(name, [ascii(row.get(name, "")).strip("'") for row in rows], pl.String)
            for name in schema
        )

    def _label_columns(self) -> list[str]:
        if self._labels is None:
            return []
        wanted = self._labels.column
        # IoT-23 joins its two labels to the last field with spaces.
        parts = {part: name for name in self._columns for part in re.split(" {2,}", name)}
        if wanted is not None and wanted not in parts:
            hint = suggestion(wanted, parts) or f" It has {listing(parts)}."
            raise InputError(f"{self._source} has no column {wanted!r}.{hint}")
        found = [wanted] if wanted else [part for part in parts if roles.names_label(part) or part == "type"]
        self._tally.labels = list(dict.fromkeys([*self._tally.labels, *found]))
        return list(dict.fromkeys(parts[part] for part in found))

    def _labelled(self, frame: pl.DataFrame, labels: Labels) -> np.ndarray:
        if not (names := self._label_columns()):
            return np.zeros(frame.height)
        cells = pl.DataFrame([to_text(frame[name]).fill_null("") for name in names])
        text = cells.select(pl.concat_str(pl.all(), separator="  ")).to_series()
        distinct = text.unique()
        codes = [_label([fold(part) for part in re.split(" {2,}", each)], labels) for each in distinct]
        return text.replace_strict(distinct, codes, return_dtype=pl.Int8).to_numpy()


def _label(values: list[str], labels: Labels) -> int:
    """1 for a scan, 0 for benign, and -1 for other attacks and the unlabelled."""
    if labels.malicious:
        scan = not set(map(fold, labels.malicious)).isdisjoint(values)
    else:
        scan = any(map(_SCAN.search, values)) or values in (["1"], ["true"], ["malicious"])
    if labels.benign:
        return 1 if scan else -set(map(fold, labels.benign)).isdisjoint(values)
    return 1 if scan else -(not any(map(_BENIGN.search, values)))


def _object(line: bytes) -> dict[str, object] | None:
    try:
        record = json.loads(decode(line))
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) else None


def log_files(paths: Paths) -> tuple[Path, ...]:
    """The files named, and a folder's connection logs in order of name."""
    files: list[Path] = []
    for path in map(Path, [paths] if isinstance(paths, str | PathLike) else paths):
        # The names that logrotate gives, such as conn.log.1, have no suffix that says they are data.
        rotated = os.path.isdir(path) and any(path.rglob("conn.log[.-][0-9]*"))
        inside = sorted(path.rglob("conn.*log*")) if rotated else files_in([path])
        files += [file for file in inside if file.name.startswith("conn.")] or inside
    return tuple(files)


def oldest_first(paths: Paths) -> Sequence[Path]:
    """The files by the time of their first records, which names need not follow. A pipe keeps the order."""

    def beginning(path: Path) -> float:
        parser = Parser(str(path), Tally())
        parts = (part for text in chunks(path, limits.DATA_BYTES, 2**16) for part in parser.feed(text))
        return next((float(np.median(part["ts"] + part["duration"])) for part in parts), 0.0)

    files = log_files(paths)
    return sorted(files, key=beginning) if len(files) > 1 and all(map(os.path.isfile, files)) else files


def pieces(paths: Paths, tally: Tally, labels: Labels | None = None) -> Iterator[Records]:
    """The records of finished logs, which may be compressed, as they stand in the files."""
    for path in log_files(paths):
        parser, before = Parser(str(path), tally, labels), (tally.records, tally.unreadable)
        for text in chunks(path, limits.DATA_BYTES, PIECE):
            yield from parser.feed(text)
        if tally.unreadable - before[1] > max(tally.records - before[0], 1):
            raise tally.refusal(path)


def read_log(paths: Paths, labels: Labels = AUTOMATIC, tally: Tally | None = None) -> Records:
    """All the records, in order of time. Those of a log with no labels count as benign."""
    tally, parts = tally or Tally(), []
    for records in pieces(paths, tally, labels):
        limits.CONNECTIONS.check(tally.records, "The log")
        parts.append(records)
    return in_order(*parts)
