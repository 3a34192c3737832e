"""Atomic file replacement: write to a scratch file beside the target, then rename it into place.

On Linux the scratch file has no name until it is complete (O_TMPFILE), so it vanishes however the process
ends. Elsewhere it has a hidden name and is locked. The next write to the same target then removes any such
file whose lock is free.
"""

import glob
import os
import secrets
import sys
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

# Leaves room for the prefix within the usual limit of 255 bytes to a name.
_NAME_CHARACTERS = 60


class ScratchFile:
    """The next contents of `target`. Write to `file`; `finish`, `name`, `commit`; `close`."""

    def __init__(self, target: Path, *, anonymous: bool = True) -> None:
        self.target = target
        ending = target.name[-_NAME_CHARACTERS:]
        self._path = target.with_name(f".{secrets.token_hex(4)}.{ending}")
        target.parent.mkdir(parents=True, exist_ok=True)
        for leftover in target.parent.glob(f".{'[0-9a-f]' * 8}.{glob.escape(ending)}"):
            _remove_if_abandoned(leftover)

        mode = target.stat().st_mode & 0o777 if target.exists() else 0o666
        descriptor = _open_anonymous(target.parent, mode) if anonymous else None
        self._named = descriptor is None
        if descriptor is None:
            flags = os.O_RDWR | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
            descriptor = os.open(self._path, flags, mode)
        self.descriptor = descriptor
        self._is_open = True
        with suppress(OSError):
            _lock(descriptor)
        # A writer may close `file`. The descriptor, which keeps an anonymous file alive, stays open.
        self.file: BinaryIO = open(descriptor, "wb", closefd=False)  # noqa: SIM115

    def finish(self) -> Path:
        """Put all that was written on disk, and return a path that reads it."""
        self.file.close()
        os.fsync(self.descriptor)
        return self._path if self._named else Path(f"/proc/self/fd/{self.descriptor}")

    def name(self) -> None:
        """Give the finished file its hidden name. This is the last step that can run out of space."""
        if not self._named:
            folder = os.open(self._path.parent, os.O_PATH)
            try:
                # Only with a folder's descriptor does Python call linkat, which can follow this link.
                os.link(f"/proc/self/fd/{self.descriptor}", self._path.name, dst_dir_fd=folder)
            finally:
                os.close(folder)
            self._named = True
        if self.target.exists():
            self._path.chmod(self.target.stat().st_mode & 0o777)

    def commit(self) -> None:
        """Rename the named file to its target."""
        if sys.platform == "win32":
            # Windows cannot rename an open file.
            self._close_descriptor()
        self._path.replace(self.target)

    def close(self) -> None:
        """Discard the file, unless it was committed."""
        with suppress(OSError):
            self.file.close()
        self._close_descriptor()
        with suppress(OSError):
            self._path.unlink()

    def _close_descriptor(self) -> None:
        if self._is_open:
            self._is_open = False
            os.close(self.descriptor)


def _open_anonymous(folder: Path, mode: int) -> int | None:
    """A new file without a name, or None where the system or the file system has no such files."""
    if not hasattr(os, "O_TMPFILE") or not os.path.isdir("/proc/self/fd"):
        return None
    try:
        return os.open(folder, os.O_TMPFILE | os.O_RDWR, mode)
    except OSError:
        return None


def _lock(descriptor: int) -> None:
    """Take the file's lock, or raise OSError. Windows needs none: it removes no file that is open."""
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _remove_if_abandoned(path: Path) -> None:
    with suppress(OSError):
        with path.open("r+b") as file:
            _lock(file.fileno())
        path.unlink()
