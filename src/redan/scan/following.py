"""A log that is still being written, followed by name through rotation and truncation."""

import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from redan.core.errors import InputError
from redan.data.streams import reading
from redan.scan.logs import PIECE, Parser, Tally
from redan.scan.records import Records

_TAIL, _LONGEST_LINE = 256, 2**20
# So many unreadable lines with no record among them end the watch, which would otherwise see nothing.
_HOPELESS = 100


def follow(path: Path, tally: Tally) -> Iterator[Records | None]:
    """The records from the file's start on, without end. None says that there is nothing new just now."""
    with reading(path):
        if not stat.S_ISREG(path.stat().st_mode):
            raise InputError(f"Cannot follow {path}: it is not a plain file. Name the live conn.log.")
        parser = Parser(str(path), tally)
        while True:
            try:
                file = path.open("rb", buffering=0)
            except FileNotFoundError:
                yield None
                continue
            with file:
                for records in _until_replaced(path, file, parser):
                    if tally.unreadable >= _HOPELESS and not tally.records:
                        raise tally.refusal(path)
                    yield records
            parser.restart()


def _until_replaced(path: Path, file: BinaryIO, parser: Parser) -> Iterator[Records | None]:
    partial, tail, replaced = b"", b"", False
    while True:
        place = file.tell()
        block = file.read(PIECE)
        # A file that was emptied may have grown past this place again, so its size alone does not tell.
        file.seek(place - len(tail))
        if file.read(len(tail)) != tail:
            return
        file.seek(place + len(block))
        if block:
            if not place and block.startswith(b"\x1f\x8b"):
                raise InputError(f"Cannot follow {path}: it is compressed. Leave out --follow.")
            tail = (tail + block[-_TAIL:])[-_TAIL:]
            # A writer that keeps its place in an emptied file leaves zeros before it.
            lines, end, partial = (partial + block.lstrip(b"\0")).rpartition(b"\n")
            partial = partial[:_LONGEST_LINE]
            yield from parser.feed(lines.removeprefix(b"\xef\xbb\xbf") + end)
        elif replaced:
            yield from parser.feed(partial + b"\n")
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
