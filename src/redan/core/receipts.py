"""Receipts: evidence that Redan wrote a file whose format has no room for a mark, such as a CSV table.

A receipt holds the output's kind and the SHA-256 of its bytes, so any edit voids it. It is an extended
attribute of the file, or, on file systems that have none, an entry in the user's cache folder.
"""

import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from redan.core.cache import private_folders

_ATTRIBUTE = "user.redan.receipt"


def issue(path: Path, kind: str) -> None:
    """Record that the file at `path` is Redan's output of this kind. Failing costs only a later refusal."""
    with suppress(OSError):
        receipt = _receipt(path, kind)
        with suppress(OSError, AttributeError):  # Only Linux has `os.setxattr`.
            os.setxattr(path, _ATTRIBUTE, receipt)
            return
        for entry in _cache_entries(path):
            with suppress(OSError):
                entry.write_bytes(receipt)
                return


def is_valid(path: Path, kind: str) -> bool:
    """Whether the file at `path` is still as Redan wrote it, as an output of this kind."""
    return any(stored == _receipt(path, kind) for stored in _stored(path))


def _stored(path: Path) -> Iterator[bytes]:
    with suppress(OSError, AttributeError):
        yield os.getxattr(path, _ATTRIBUTE)
    for entry in _cache_entries(path):
        with suppress(OSError):
            yield entry.read_bytes()


def _receipt(path: Path, kind: str) -> bytes:
    with path.open("rb") as file:
        return f"{kind} {hashlib.file_digest(file, 'sha256').hexdigest()}".encode()


def _cache_entries(path: Path) -> Iterator[Path]:
    name = hashlib.sha256(os.fsencode(os.path.realpath(path))).hexdigest()
    return (folder / name for folder in private_folders("receipts"))
