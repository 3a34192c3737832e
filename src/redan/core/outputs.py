"""The one way to write a user's file: atomically, and only over Redan's earlier output of the same kind.

A command passes its `Output`s to `check_outputs` before any work, and writes them within `atomic_write`. The
files have no name until all are complete, so a killed process leaves none behind.

A format with no room for a mark, such as CSV, gets a *receipt*: its kind and SHA-256, which any edit voids.
That is an extended attribute of the file or, where the file system has none, an entry in the user's cache.
"""

import filecmp
import hashlib
import os
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from redan.core.cache import private_folders
from redan.core.errors import InputError

_RECEIPT_ATTRIBUTE = "user.redan.receipt"


@dataclass(frozen=True)
class OutputKind:
    """A kind of file that Redan writes, and how an earlier one is told from any other file."""

    # A noun phrase that can follow "it is not".
    description: str
    # Whether the file's contents show it to be of this kind.
    recognise: Callable[[Path], bool] = lambda path: False
    # Whether each file gets a receipt, which identifies it for as long as it is not edited.
    receipt: bool = False
    # Whether an unidentified file is likely to be what is about to be written. It is then refused only
    # once the new bytes are known, and differ.
    may_be_identical: Callable[[Path], bool] = lambda path: False


@dataclass(frozen=True)
class Output:
    """A file to write."""

    path: Path
    kind: OutputKind

    def is_replaceable(self) -> bool:
        """Whether writing here loses nothing but an earlier output of the same kind."""
        if not self.path.exists() or self.path.stat().st_size == 0:
            return True
        return self.kind.recognise(self.path) or self.has_receipt()

    def has_receipt(self) -> bool:
        """Whether the file is still as Redan wrote it."""
        with suppress(OSError, AttributeError):  # Only Linux has extended attributes in `os`.
            return os.getxattr(self.path, _RECEIPT_ATTRIBUTE) == self._receipt()
        with suppress(OSError, StopIteration):
            return self._cached_receipt().read_bytes() == self._receipt()
        return False

    def issue_receipt(self) -> None:
        """Failing costs only a later refusal."""
        with suppress(OSError, AttributeError):
            return os.setxattr(self.path, _RECEIPT_ATTRIBUTE, self._receipt())
        with suppress(OSError, StopIteration):
            self._cached_receipt().write_bytes(self._receipt())

    def _receipt(self) -> bytes:
        with self.path.open("rb") as file:
            return f"{self.kind.description} {hashlib.file_digest(file, 'sha256').hexdigest()}".encode()

    def _cached_receipt(self) -> Path:
        return next(private_folders("receipts")) / hashlib.sha256(bytes(_real_path(self.path))).hexdigest()


def check_outputs(*outputs: Output, inputs: Iterable[str | os.PathLike[str]] = ()) -> None:
    """Refuse outputs that cannot be written, or that would destroy `inputs`, each other or any other file."""
    in_use = {_identity(Path(path)) for path in inputs}
    for output in outputs:
        with _write_errors(output):
            _check_place(output.path, in_use)
            if not (output.is_replaceable() or output.kind.may_be_identical(output.path)):
                raise _foreign_file(output)
            in_use.add(_identity(output.path))


@contextmanager
def atomic_write(*outputs: Output) -> Iterator[list[BinaryIO]]:
    """Yield an open file for each output. Once all are written, move them into place, in order.

    If the block fails, or the process is killed within it, every output stays as it was.
    """
    check_outputs(*outputs)
    targets = [_real_path(output.path) for output in outputs]
    with ExitStack() as stack:
        with _write_errors(*outputs):
            unnamed = [stack.enter_context(_unnamed_file(target.parent)) for target in targets]
        with _write_errors(*outputs, unless_named=True), ExitStack() as writers:
            # A writer may close its file. The descriptor, which keeps the contents, stays open.
            yield [writers.enter_context(open(file.fileno(), "wb", closefd=False)) for file in unnamed]

        with _write_errors(*outputs):
            for file in unnamed:
                os.fsync(file.fileno())
            # The end of a long name is enough, and keeps within the limit on its length.
            hidden = [target.with_name(f".{secrets.token_hex(4)}.{target.name[-60:]}") for target in targets]
            for output, file, path in zip(outputs, unnamed, hidden, strict=True):
                stack.callback(path.unlink, missing_ok=True)
                _give_name(file, path)
                if output.path.exists():
                    shutil.copymode(output.path, path)
                    if os.name == "posix":
                        # Freeing a large file takes seconds. Held open, it is freed after the last rename.
                        stack.enter_context(output.path.open("rb"))
                # Checked again, since the work may have taken hours.
                if not (output.is_replaceable() or filecmp.cmp(path, output.path, shallow=False)):
                    raise _foreign_file(output)
            for path, target in zip(hidden, targets, strict=True):
                path.replace(target)
    for output in outputs:
        if output.kind.receipt:
            output.issue_receipt()


def write_output(output: Output, content: bytes) -> None:
    """Write one output whose bytes are at hand."""
    with atomic_write(output) as (file,):
        file.write(content)


def _unnamed_file(folder: Path) -> BinaryIO:
    folder.mkdir(parents=True, exist_ok=True)
    with suppress(OSError, AttributeError):
        # Linux can later link such a file into its folder. `tempfile` opens it so that it cannot.
        return open(os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666), "rb")
    return tempfile.TemporaryFile(dir=folder)


def _give_name(file: BinaryIO, path: Path) -> None:
    """Link an unnamed file to `path`, or copy it there where the system cannot."""
    with suppress(OSError, NotImplementedError):
        # Given a descriptor, which an absolute path ignores, Python calls linkat and follows the link.
        return os.link(f"/proc/self/fd/{file.fileno()}", path, src_dir_fd=file.fileno())
    file.seek(0)
    with path.open("xb") as copy:
        shutil.copyfileobj(file, copy)
        copy.flush()
        os.fsync(copy.fileno())


def _check_place(target: Path, in_use: set[object]) -> None:
    path = _real_path(target)
    folder = next(parent for parent in path.parents if os.path.lexists(parent))
    if os.path.abspath(target).startswith(("/dev/std", "/dev/fd/", "/proc/self/fd/")):
        # It leads to whatever file the shell is appending to, which would be replaced.
        reason = "it is a stream. Give the name of a file."
    elif os.path.lexists(path) and not path.is_file():
        reason = "it is not a plain file. Give the name of a file."
    elif _identity(target) in in_use:
        reason = "this command also uses that file. Choose another name."
    elif not folder.is_dir():
        reason = f"{folder} is a file, not a folder. Choose another name."
    elif not os.access(folder, os.W_OK | os.X_OK):
        reason = f"the folder {folder} is read-only. Choose a writable place."
    elif path.exists() and not os.access(path, os.W_OK):
        reason = "it is read-only. Choose another name."
    else:
        return
    raise InputError(f"Cannot write {target}: {reason}")


def _foreign_file(output: Output) -> InputError:
    return InputError(
        f"Cannot write {output.path}: it exists, and is not {output.kind.description}. "
        "Choose another name for the output, or move that file away."
    )


@contextmanager
def _write_errors(*outputs: Output, unless_named: bool = False) -> Iterator[None]:
    """Report an OSError as a failure to write. With `unless_named`, one that names a file is not ours."""
    try:
        yield
    except OSError as error:
        if unless_named and error.filename is not None:
            raise
        paths = ", ".join(str(output.path) for output in outputs)
        raise InputError(
            f"Cannot write {paths}: {error.strerror or error}. Choose a writable place with free space."
        ) from error


def _identity(path: Path) -> object:
    """Equal for any two names of one file, also where the file system ignores case."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return _real_path(path)
    return status.st_dev, status.st_ino


def _real_path(path: Path) -> Path:
    """As `Path.resolve`, which raises on a loop of links."""
    return Path(os.path.realpath(path))
