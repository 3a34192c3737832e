"""The one way to write a user's file: atomically, and only over Redan's earlier output of the same kind.

A command builds its `Output`s, passes them to `check_outputs` before it does any work, and writes them
within `replacing`. The kinds are in `output_kinds`.
"""

import filecmp
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from redan.core import receipts
from redan.core.errors import InputError
from redan.core.scratch import ScratchFile


def _never(path: Path) -> bool:
    return False


@dataclass(frozen=True)
class OutputKind:
    """A kind of file that Redan writes, and how an earlier one is told from any other file."""

    # A noun phrase that can follow "it is not".
    description: str
    # Whether the file's contents show it to be of this kind.
    recognise: Callable[[Path], bool] = _never
    # Whether each file gets a receipt, which identifies it for as long as it is not edited.
    receipt: bool = False
    # Whether an unidentified file is likely to be what is about to be written. It is then refused only
    # once the new bytes are known, and differ.
    may_be_identical: Callable[[Path], bool] = _never


@dataclass(frozen=True)
class Output:
    """A file to write."""

    path: Path
    kind: OutputKind

    def is_replaceable(self) -> bool:
        """Whether writing here loses nothing but an earlier output of the same kind."""
        if not self.path.exists() or self.path.stat().st_size == 0 or self.kind.recognise(self.path):
            return True
        return self.kind.receipt and receipts.is_valid(self.path, self.kind.description)


def check_outputs(*outputs: Output, inputs: Iterable[str | os.PathLike[str]] = ()) -> None:
    """Refuse outputs that cannot be written, or that would destroy `inputs`, each other or any other file."""
    in_use = {_identity(Path(path)) for path in inputs}
    for output in outputs:
        with _blaming(output):
            _check_place(output.path)
            if _identity(output.path) in in_use:
                raise _refusal(output, "this command also uses that file. Choose another name.")
            if not (output.is_replaceable() or output.kind.may_be_identical(output.path)):
                raise _foreign_file(output)
            in_use.add(_identity(output.path))


@contextmanager
def replacing(*outputs: Output) -> Iterator[list[BinaryIO]]:
    """Yield an open file for each output. Once all are written, move them into place, in order.

    If the block fails, or the process is killed within it, every output stays as it was.
    """
    check_outputs(*outputs)
    with ExitStack() as stack:
        scratches = []
        for output in outputs:
            with _blaming(output):
                scratches.append(ScratchFile(_real(output.path)))
            stack.callback(scratches[-1].close)
        with _blaming(*outputs, unless_named=True):
            yield [scratch.file for scratch in scratches]

        for output, scratch in zip(outputs, scratches, strict=True):
            with _blaming(output):
                written = scratch.finish()
                # Checked again, since the work may have taken hours.
                if not (output.is_replaceable() or filecmp.cmp(written, output.path, shallow=False)):
                    raise _foreign_file(output)
            if os.name == "posix":
                # Freeing a large file takes seconds. Held open, it is freed after the last rename.
                with suppress(OSError):
                    stack.enter_context(output.path.open("rb"))
        with _blaming(*outputs):
            for scratch in scratches:
                scratch.name()
            for scratch in scratches:
                scratch.commit()
    for output in outputs:
        if output.kind.receipt:
            receipts.issue(output.path, output.kind.description)


def write_output(output: Output, content: bytes) -> None:
    """Write one output whose bytes are at hand."""
    with replacing(output) as (file,):
        file.write(content)


def _check_place(target: Path) -> None:
    path = _real(target)
    folder = next(parent for parent in path.parents if os.path.lexists(parent))
    if os.path.abspath(target).startswith(("/dev/std", "/dev/fd/", "/proc/self/fd/")):
        # It leads to whatever file the shell is appending to, which would be replaced.
        reason = "it is a stream. Give the name of a file."
    elif os.path.lexists(path) and not path.is_file():
        reason = "it is not a plain file. Give the name of a file."
    elif not folder.is_dir():
        reason = f"{folder} is a file, not a folder. Choose another name."
    elif not os.access(folder, os.W_OK | os.X_OK):
        reason = f"the folder {folder} is read-only. Choose a writable place."
    elif path.exists() and not os.access(path, os.W_OK):
        reason = "it is read-only. Choose another name."
    else:
        return
    raise InputError(f"Cannot write {target}: {reason}")


def _refusal(output: Output, reason: str) -> InputError:
    return InputError(f"Cannot write {output.path}: {reason}")


def _foreign_file(output: Output) -> InputError:
    return _refusal(
        output,
        f"it exists, and is not {output.kind.description}. "
        "Choose another name for the output, or move that file away.",
    )


@contextmanager
def _blaming(*outputs: Output, unless_named: bool = False) -> Iterator[None]:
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
        return _real(path)
    return status.st_dev, status.st_ino


def _real(path: Path) -> Path:
    """As `Path.resolve`, which raises on a loop of links."""
    return Path(os.path.realpath(path))
