"""An audit's result, and its folder on disk."""

import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from io import BytesIO
from pathlib import Path
from typing import BinaryIO, Literal, NotRequired, cast

import polars as pl
from typing_extensions import TypedDict

from redan.auditor.journal import folder_lock
from redan.auditor.rows import CHANCE_SCHEMA, SCHEMA, evaded_at, json_lines, maps_of, stack_chunks
from redan.core.output_kinds import result_outputs
from redan.core.outputs import atomic_write
from redan.report import text
from redan.report.displayable import Displayable
from redan.report.document import Document
from redan.report.folder import (
    damage_error,
    dump,
    parse_json,
    parse_record,
    read,
    read_errors,
    validate_record,
)
from redan.report.records import AuditRecord, AuditSummary, CurvePoint, EvadedRow
from redan.report.terminal import requirement_met, terminal_blocks

# A saved rows.jsonl is read about this much at a time.
READ_BYTES = 4 * 2**20


class Result(Displayable):
    """`record` is what result.json holds, and `rows` what rows.jsonl does."""

    def __init__(
        self, record: AuditRecord, rows: pl.DataFrame | Callable[[], Iterable[pl.DataFrame]]
    ) -> None:
        self.record = record
        self._rows = rows

    def chunks(self) -> Iterator[pl.DataFrame]:
        """The rows a few thousand at a time, for a result that is too large for `rows`."""
        return iter([self._rows] if isinstance(self._rows, pl.DataFrame) else self._rows())

    @cached_property
    def rows(self) -> pl.DataFrame:
        """Every row, loaded on first use."""
        return stack_chunks(list(self.chunks()))

    @cached_property
    def statuses(self) -> pl.DataFrame:
        """The `row` and `status` of every row, which fit in memory where `rows` may not."""
        chunks = self._rows.statuses() if isinstance(self._rows, _SavedRows) else self.chunks()
        return pl.concat(chunk.select("row", "status") for chunk in chunks)

    def __reduce__(self) -> tuple[object, ...]:
        return Result, (self.record, self.rows)

    @property
    def summary(self) -> AuditSummary:
        return self.record["summary"]

    @property
    def curve(self) -> list[CurvePoint]:
        return self.record["curve"]

    @property
    def threshold(self) -> float:
        return self.record["threshold"]

    @property
    def budget(self) -> float:
        return self.record["budget"]

    @property
    def passed(self) -> bool:
        """Whether the share of malicious rows proven caught meets `require`. True if none was given."""
        return requirement_met(self.record)

    def lines(self) -> list[str]:
        """Unlike the whole document, these need none of the rows."""
        return text.lines(terminal_blocks(self.record))

    def document(self) -> Document:
        return self._document(self._lines())

    def _document(self, lines: Iterable[bytes]) -> Document:
        from redan.report import audit, evasions

        shown = evaded_at(self.chunks(), evasions.listed_positions(self.record))
        evaded = (cast(EvadedRow, row) for _, _, rows in shown for row in rows.iter_rows(named=True))
        return audit.document(self.record, evaded, lines)

    def _lines(self, copy_to: BinaryIO | None = None) -> Iterator[bytes]:
        """The lines of rows.jsonl."""
        for chunk in self.chunks():
            lines = json_lines(chunk)
            if copy_to:
                copy_to.write(lines)
            yield from BytesIO(lines)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write result.json, rows.jsonl and report.html, or leave the folder as it was."""
        with folder_lock(Path(folder)):
            self.write(Path(folder))

    def write(self, folder: Path) -> None:
        """As `save`, for a caller that holds the folder's `folder_lock`."""
        with atomic_write(*result_outputs(folder, "audit")) as (rows, page, record):
            lines = self._lines(copy_to=rows)
            dump(page, record, self.record, self._document(lines))
            # The page takes only as many as it has room for.
            for _ in lines:
                pass

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> "Result":
        """Read what `save` wrote. The rows of a large result stay on disk until they are used."""
        record_path, path = Path(folder, "result.json"), Path(folder, "rows.jsonl")
        record = validate_record(read(record_path), AuditRecord, record_path)
        with read_errors(path):
            saved = _SavedRows(path)
            if sum(map(len, saved.lines())) != record["summary"]["malicious"]:
                raise damage_error(path, "it does not have the rows that result.json counts")
            return cls(record, saved if path.stat().st_size > READ_BYTES else next(saved()))


class _StoredStatus(TypedDict):
    row: int
    status: Literal["missed", "evaded", "proven", "open"]


class _StoredRow(_StoredStatus):
    """A line of rows.jsonl. Against a random model it also has the keys of `CHANCE_SCHEMA`."""

    lower: float
    upper: float | None
    edits: dict[str, float | str | None]
    attack: str | None
    queries: int | None
    old: NotRequired[dict[str, float | str | None]]


class _SavedRows:
    """A rows.jsonl. It stays open, so that a later audit in its folder cannot put other rows in its place."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.file = path.open("rb")
        self.lock = threading.Lock()
        weakref.finalize(self, self.file.close)

    def lines(self) -> Iterator[list[bytes]]:
        at = 0
        while True:
            with self.lock:
                self.file.seek(at)
                lines = self.file.readlines(READ_BYTES)
                at = self.file.tell()
            if not lines:
                return
            yield lines

    def statuses(self) -> Iterator[pl.DataFrame]:
        """Only `row` and `status`, without making an object of each edit."""
        with read_errors(self.path):
            for lines in self.lines():
                rows = parse_record(_as_array(lines), list[_StoredStatus], self.path)
                yield pl.DataFrame(rows, {key: SCHEMA[key] for key in _StoredStatus.__annotations__})

    def __call__(self) -> Iterator[pl.DataFrame]:
        with read_errors(self.path):
            for lines in self.lines():
                rows = validate_record(parse_json(_as_array(lines), self.path), list[_StoredRow], self.path)
                schema = SCHEMA | (CHANCE_SCHEMA if "chance" in rows[0] else {})
                cells = {key: [row.get(key) for row in rows] for key in schema if key in rows[0]}
                maps = maps_of({key: cells[key] for key in ("edits", "old") if key in cells})
                yield pl.DataFrame(
                    maps[key] if key in maps else pl.Series(key, column, schema[key], strict=False)
                    for key, column in cells.items()
                )


def _as_array(lines: list[bytes]) -> bytes:
    return b"[" + b",".join(lines) + b"]"
