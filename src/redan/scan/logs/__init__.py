"""Connection logs of any sensor as connection records."""

from redan.scan.logs.reading import (
    ConnectionReader,
    Paths,
    ReadCounts,
    log_files,
    oldest_first,
    read_log,
    read_pieces,
)

__all__ = ["ConnectionReader", "Paths", "ReadCounts", "log_files", "oldest_first", "read_log", "read_pieces"]
