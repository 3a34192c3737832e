"""Following a growing log by name, through rotation and truncation, as `tail -F` does."""

import os
import stat
from codecs import BOM_UTF8
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from redan.core.errors import InputError
from redan.data.streams import read_errors
from redan.scan.logs.reading import (
    ENOUGH_LINES,
    PIECE_BYTES,
    ConnectionReader,
    ReadCounts,
    unknown_protocols,
    unreadable_log,
)
from redan.scan.records import Records

# So many of the bytes last read are compared with the file, to learn whether it has been rewritten.
_TAIL_BYTES = 256
# The rest of a longer line is dropped, so that a file with no line ends cannot fill the memory.
_MAX_LINE_BYTES = 2**20
_GZIP_MAGIC = b"\x1f\x8b"


def follow(path: Path, counts: ReadCounts) -> Iterator[Records | None]:
    """The records from the file's start on, without end. None says that there is nothing new just now."""
    with read_errors(path):
        if not stat.S_ISREG(path.stat().st_mode):
            raise InputError(f"Cannot follow {path}: it is not a plain file. Name the live conn.log.")
        reader = ConnectionReader(str(path), counts)
        while True:
            try:
                file = path.open("rb", buffering=0)
            except FileNotFoundError:
                yield None
                continue
            with file:
                for records in _until_replaced(path, file, reader):
                    if counts.unreadable >= ENOUGH_LINES and not counts.records:
                        raise unreadable_log(path, counts)
                    if counts.records >= ENOUGH_LINES and not counts.known_protocol:
                        raise unknown_protocols(path)
                    yield records
            reader.restart()


def _until_replaced(path: Path, file: BinaryIO, reader: ConnectionReader) -> Iterator[Records | None]:
    """As `follow`, until the open file is emptied, or `path` names another."""
    unfinished_line = tail = b""
    replaced = False
    while True:
        offset = file.tell()
        block = file.read(PIECE_BYTES)
        # A file that was emptied may have grown past this offset again, so its size alone does not tell.
        file.seek(offset - len(tail))
        if file.read(len(tail)) != tail:
            return
        file.seek(offset + len(block))
        if block:
            if offset == 0 and block.startswith(_GZIP_MAGIC):
                raise InputError(f"Cannot follow {path}: it is compressed. Leave out --follow.")
            tail = (tail + block[-_TAIL_BYTES:])[-_TAIL_BYTES:]
            # A writer that keeps its offset in an emptied file leaves zeros before it.
            lines, line_feed, rest = (unfinished_line + block.lstrip(b"\0")).rpartition(b"\n")
            unfinished_line = rest[:_MAX_LINE_BYTES]
            yield from (flows.records for flows in reader.feed(lines.removeprefix(BOM_UTF8) + line_feed))
        elif replaced:
            yield from (flows.records for flows in reader.feed(unfinished_line + b"\n"))
            return
        else:
            # The old file is read once more after the pause, for what was written as it was renamed.
            replaced = _is_replaced(path, file)
            yield None


def _is_replaced(path: Path, file: BinaryIO) -> bool:
    """Whether the name now belongs to another file, to which the writer has moved."""
    try:
        new = path.stat()
    except FileNotFoundError:
        return False
    return new.st_size > 0 and not os.path.samestat(new, os.fstat(file.fileno()))
