"""The command's standard output and error, made to fail cleanly on a closed pipe or a full disk."""

import io
import os
import sys
from typing import TYPE_CHECKING, TextIO

from redan.core.errors import InputError

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer


class ReaderGone(BrokenPipeError):
    """Standard output's reader has closed the pipe. It has no errno, or Typer would exit with status 1."""


class _StandardStream(io.FileIO):
    """After a write fails, the stream leads to the null device, so that the failure is met only once."""

    is_output = False

    def write(self, data: "ReadableBuffer") -> int:
        try:
            return super().write(data)
        except OSError as error:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.fileno())
            if not self.is_output:
                # Progress that cannot be shown is no reason to stop.
                return super().write(data)
            if isinstance(error, BrokenPipeError):
                raise ReaderGone from None
            raise InputError(
                f"Cannot write to standard output: {error.strerror}. Send it to a place with free space."
            ) from None


def guard_standard_streams() -> None:
    """Guard the streams that are redirected, and make standard output take any text."""
    if _is_redirected(sys.stdout, sys.__stdout__):
        sys.stdout = _guarded(sys.stdout, is_output=True)
    if _is_redirected(sys.stderr, sys.__stderr__):
        sys.stderr = _guarded(sys.stderr, is_output=False)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A column's name need not fit the locale's encoding, and a rules file is UTF-8 whatever that is.
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")


def _is_redirected(stream: TextIO | None, original: TextIO | None) -> bool:
    return stream is not None and stream is original and not stream.isatty()


def _guarded(stream: TextIO, *, is_output: bool) -> TextIO:
    stream.flush()
    raw = _StandardStream(stream.fileno(), "w", closefd=False)
    raw.is_output = is_output
    unbuffered = getattr(stream, "write_through", False)  # As `python -u` asks.
    return io.TextIOWrapper(
        io.BufferedWriter(raw), stream.encoding, stream.errors, line_buffering=unbuffered or not is_output
    )
