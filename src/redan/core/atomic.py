"""Writes that either finish or leave what was there."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from redan.core.errors import InputError


@contextmanager
def replacing(*targets: Path) -> Iterator[list[Path]]:
    """Yield a scratch path for each target, and move them all into place once all are written.

    A scratch name ends as its target's does, for writers that choose a format by suffix.
    """
    check_outputs(*targets)
    final = [_real(target) for target in targets]
    scratch = [path.with_name(f".{secrets.token_hex(4)}.{path.name}") for path in final]
    try:
        for path in final:
            path.parent.mkdir(parents=True, exist_ok=True)
        yield scratch
        for path in scratch:
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        for path, target in zip(scratch, final, strict=True):
            if target.exists():
                path.chmod(target.stat().st_mode)
            path.replace(target)
    except OSError as error:
        raise InputError(
            f"Cannot write {targets[0]}: {error.strerror or error}. Choose a writable place with free space."
        ) from error
    finally:
        for path in scratch:
            if os.path.lexists(path):
                path.unlink()


def check_outputs(*targets: Path, inputs: tuple[Path, ...] = ()) -> None:
    """Refuse, before any work is done, outputs that cannot be written or that would destroy other files."""
    taken = set(map(_real, inputs))
    for target in targets:
        path = _real(target)
        if os.path.abspath(target).startswith(("/dev/std", "/dev/fd/")):
            # It leads to whatever file the shell is appending to, which would be replaced.
            raise InputError(f"Cannot write {target}: it is a stream. Give the name of a file.")
        if path in taken:
            raise InputError(f"Cannot write {target}: this command also uses that file. Choose another name.")
        if os.path.exists(path) and not path.is_file():
            raise InputError(f"Cannot write {target}: it is not a plain file. Give the name of a file.")
        folder = next(parent for parent in path.parents if os.path.exists(parent))
        if not folder.is_dir():
            raise InputError(f"Cannot write {target}: {folder} is a file, not a folder. Choose another name.")
        taken.add(path)


def _real(path: Path) -> Path:
    """As `Path.resolve`, which raises on a loop of links."""
    return Path(os.path.realpath(path))
