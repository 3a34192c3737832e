"""A content-addressed store on disk for compiled code. A failure to read or write it is only a cache miss.

Each entry is one file, named by its key and renamed into place, so processes need no lock and any number
of source versions can share a folder. Entries are removed least recently used first.
"""

import hashlib
import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# Room for every kernel of several versions of Redan.
MAX_BYTES = 256 << 20
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def private_folders(purpose: str) -> Iterator[Path]:
    """The user's own cache folders for `purpose`: under the home, then under the temporary folder.

    Each is made when it is reached. One that another user could write to is left out, since what it
    holds is run as code.
    """
    for find_root in (_home_root, _temporary_root):
        try:
            root = find_root()
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
            if _is_private(root):
                (root / purpose).mkdir(exist_ok=True)
                yield root / purpose
        except (OSError, RuntimeError):  # `Path.home` raises RuntimeError for a user without a home.
            continue


def _home_root() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "redan"


def _temporary_root() -> Path:
    # Windows has no user ids, and gives each user a temporary folder.
    user = os.geteuid() if os.name == "posix" else "user"
    return Path(tempfile.gettempdir()) / f"redan-cache-{user}"


def _is_private(folder: Path) -> bool:
    """Whether it is a real folder, and no link, that only this user can write to."""
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode):
        return False
    others_write = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return os.name != "posix" or (status.st_uid == os.geteuid() and not others_write)


def _folders() -> Iterator[Path]:
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        folder = Path(chosen) / "redan"
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
        yield folder
    yield from private_folders("kernels")


def load(key: str) -> bytes | None:
    """The entry stored under `key`, or None where it is missing, unreadable or damaged."""
    for folder in _folders():
        with suppress(OSError):
            stored = (folder / key).read_bytes()
            checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
            if checksum == hashlib.sha256(content).digest():
                with suppress(OSError):
                    os.utime(folder / key)
                return content
        if os.access(folder, os.W_OK):
            # `store` writes here, so later folders have nothing newer.
            break
    return None


def store(key: str, content: bytes) -> None:
    """Keep `content` under `key` in the first folder that can be written to, if there is room."""
    folder = next((folder for folder in _folders() if os.access(folder, os.W_OK)), None)
    if folder is None:
        return
    scratch = folder / f"{key}.{os.urandom(8).hex()}.part"
    with suppress(OSError):
        try:
            prune(folder)
            scratch.write_bytes(hashlib.sha256(content).digest() + content)
            scratch.replace(folder / key)
        finally:
            scratch.unlink(missing_ok=True)


def prune(folder: Path, *, max_bytes: int = MAX_BYTES) -> None:
    """Remove the least recently used entries of `folder`, until it holds at most `max_bytes`."""
    entries = []
    for path in folder.glob("*.kernel*"):
        with suppress(OSError):
            status = path.stat()
            entries.append((status.st_mtime, status.st_size, path))
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > max_bytes:
            with suppress(OSError):
                path.unlink()
