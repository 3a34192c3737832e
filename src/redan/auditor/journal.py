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

import numpy as np

from redan.core.errors import InputError
from redan.rules.edits import Proposals
from redan.search.problem import Findings

FOLDER = ".resume"
# A record follows its length and its checksum.
_FRAME = struct.Struct("<QI")
# A search's record is its chunk, first row and flag; the lengths of its arrays; and the arrays.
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
            "command: it goes on from the work that is finished."
        ) from error


class RecordFile:
    """An append-only file of checksummed records, named by the digest of the `inputs` that they depend on."""

    def __init__(self, folder: Path, inputs: object) -> None:
        name = hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()
        self.folder = folder
        with _write_errors(folder):
            (folder / FOLDER).mkdir(exist_ok=True)
            self._file = (folder / FOLDER / name).open("a+b", buffering=0)

    def read(self, start: int = 0) -> Iterator[tuple[int, bytes]]:
        """Each record from the offset `start`, with its own offset. The file is cut at a damaged one."""
        size = os.fstat(self._file.fileno()).st_size
        self._file.seek(start)
        while len(frame := self._file.read(_FRAME.size)) == _FRAME.size:
            length, checksum = _FRAME.unpack(frame)
            # A power cut can leave zeros, which would pass for empty records.
            if not 0 < length <= size or zlib.crc32(record := self._file.read(length)) != checksum:
                break
            yield start, record
            start += _FRAME.size + length
        self.truncate(start)

    def append(self, record: bytes) -> None:
        data = _FRAME.pack(len(record), zlib.crc32(record)) + record
        with _write_errors(self.folder):
            while data:
                data = data[self._file.write(data) :]

    def truncate(self, size: int) -> None:
        with _write_errors(self.folder):
            self._file.truncate(size)

    def sync(self) -> None:
        """Make what is written outlast a power cut too."""
        with _write_errors(self.folder):
            os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()
        with suppress(OSError):
            if not os.path.getsize(self._file.name):
                os.unlink(self._file.name)
                (self.folder / FOLDER).rmdir()


class Journal(RecordFile):
    """What a search has found, appended as it is found.

    It holds proposals, not evasions: the referee judges them again after a resume.
    """

    def __init__(self, folder: Path, inputs: object) -> None:
        super().__init__(folder, inputs)
        self.rows = 0
        # Where each chunk's first record and its last one start.
        self._spans: dict[int, tuple[int, int]] = {}
        for start, record in self.read():
            chunk, _, _, rows, _, _ = _HEAD.unpack_from(record)
            self._spans[chunk] = self._spans.get(chunk, (start,))[0], start
            self.rows += rows

    def recall(self, chunk: int) -> tuple[dict[int, Findings], bool]:
        """A chunk's findings by their first rows, and whether the model gave no score for some edit."""
        found: dict[int, Findings] = {}
        any_unscored = False
        if chunk not in self._spans:
            return found, any_unscored
        first_start, last_start = self._spans[chunk]
        for start, record in self.read(first_start):
            owner, first, unscored, rows, proposals, cells = _HEAD.unpack_from(record)
            if owner == chunk:
                ends = np.cumsum([rows, cells, proposals, proposals + 1])
                lower, value, row, offsets, column = np.split(
                    np.frombuffer(record, "<i8", -1, _HEAD.size), ends
                )
                found[first] = Findings(lower.view("<f8"), Proposals(row, offsets, column, value.view("<f8")))
                any_unscored |= bool(unscored)
            if start == last_start:
                break
        return found, any_unscored

    def add(self, chunk: int, first: int, unscored: bool, findings: Findings) -> None:
        """Append the findings of the batch that starts at the row `first` of a chunk."""
        edits = findings.proposals
        data = _HEAD.pack(chunk, first, unscored, len(findings.lower), len(edits.row), len(edits.column))
        data += np.concatenate([findings.lower, edits.value]).astype("<f8").tobytes()
        data += np.concatenate([edits.row, edits.start, edits.column]).astype("<i8").tobytes()
        self.append(data)
