"""Resuming an audit: a lock on its folder, and an append-only, checksummed journal of its search."""

import hashlib
import json
import os
import struct
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from redan.core.errors import InputError
from redan.rules.edits import Proposals
from redan.search.problem import Findings

FOLDER = ".resume"
# A record is its checksum; its chunk, first row and flag; the lengths of its arrays; and the arrays.
_SUM = struct.Struct("<I")
_HEAD = struct.Struct("<6Q")


@contextmanager
def folder_lock(folder: Path) -> Iterator[None]:
    """Keep other audits from writing to `folder`. The system lets go however the process ends."""
    made = list(takewhile(lambda path: not path.exists(), [folder, *folder.parents]))
    with ExitStack() as stack:
        with _write_errors(folder):
            folder.mkdir(parents=True, exist_ok=True)
            if os.name == "posix":
                import fcntl

                stack.callback(os.close, handle := os.open(folder, os.O_RDONLY))
                try:
                    # Some network file systems have no locks.
                    fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise InputError(
                        f"Another audit is writing to {folder}. Wait for it, or give another --out."
                    ) from None
                except OSError:
                    pass
        try:
            yield
        finally:
            with suppress(OSError):
                for path in made:
                    path.rmdir()


def forget(folder: Path) -> None:
    """Delete the folder's journals, once a finished result stands in it."""
    with suppress(OSError):
        for path in journals_in(folder):
            path.unlink()
        (folder / FOLDER).rmdir()


def journals_in(folder: Path) -> list[Path]:
    """The journals of unfinished audits. Their names are digests, and other files are not Redan's."""
    return list((folder / FOLDER).glob("[0-9a-f]" * 64))


@contextmanager
def _write_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot write to {folder}: {error.strerror}. Make it writable, with free space, and repeat the "
            "command: it goes on from the rows that are finished."
        ) from error


class _Entry(NamedTuple):
    """The findings of one batch: its chunk, its first row, and whether any edit had no score so far."""

    chunk: int
    first: int
    unscored: bool
    findings: Findings


class Journal:
    """What a search has found, appended as it is found. Its name is the digest of all that it depends on.

    It holds proposals, not evasions: the referee judges them again after a resume.
    """

    def __init__(self, folder: Path, inputs: object) -> None:
        name = hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()
        self.folder = folder
        self.rows = 0
        # Where each chunk's first record starts, and where its last one ends.
        self._spans: dict[int, tuple[int, int]] = {}
        with _write_errors(folder):
            (folder / FOLDER).mkdir(exist_ok=True)
            self._file = (folder / FOLDER / name).open("a+b", buffering=0)
            start = self._file.seek(0)
            while record := _read(self._file):
                end = self._file.tell()
                first_start = self._spans[record.chunk][0] if record.chunk in self._spans else start
                self._spans[record.chunk] = first_start, end
                self.rows += len(record.findings.lower)
                start = end
            # A kill or a full disk may have cut the last record short.
            self._file.truncate(start)

    def recall(self, chunk: int) -> tuple[dict[int, Findings], bool]:
        """A chunk's findings by their first rows, and whether the model gave no score for some edit."""
        start, end = self._spans.get(chunk, (0, 0))
        found = {}
        unscored = False
        self._file.seek(start)
        while self._file.tell() < end and (record := _read(self._file)):
            if record.chunk == chunk:
                found[record.first] = record.findings
                unscored |= record.unscored
        return found, unscored

    def add(self, chunk: int, first: int, unscored: bool, findings: Findings) -> None:
        """Append the findings of the batch that starts at the row `first` of a chunk."""
        edits = findings.proposals
        data = _HEAD.pack(chunk, first, unscored, len(findings.lower), len(edits.row), len(edits.column))
        data += np.concatenate([findings.lower, edits.value]).astype("<f8").tobytes()
        data += np.concatenate([edits.row, edits.start, edits.column]).astype("<i8").tobytes()
        data = _SUM.pack(zlib.crc32(data)) + data
        with _write_errors(self.folder):
            while data:
                data = data[self._file.write(data) :]

    def sync(self) -> None:
        """Make what is written outlast a power cut too."""
        with _write_errors(self.folder):
            os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


def _read(file: IO[bytes]) -> _Entry | None:
    """The next record, unless it is missing or damaged."""
    start = file.read(_SUM.size + _HEAD.size)
    if len(start) < _SUM.size + _HEAD.size:
        return None
    chunk, first, unscored, rows, proposals, cells = _HEAD.unpack_from(start, _SUM.size)
    sizes = [rows, cells, proposals, proposals + 1, cells]
    body = file.read(min(8 * sum(sizes), os.fstat(file.fileno()).st_size))
    if len(body) != 8 * sum(sizes) or _SUM.unpack_from(start) != (zlib.crc32(start[_SUM.size :] + body),):
        return None
    lower, value, row, offsets, column = np.split(np.frombuffer(body, "<i8"), np.cumsum(sizes[:-1]))
    edits = Proposals(row, offsets, column, value.view("<f8"))
    return _Entry(chunk, first, bool(unscored), Findings(lower.view("<f8"), edits))
