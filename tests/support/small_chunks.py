"""Making every reader and spool work in very small chunks."""

from redan.core import spool
from redan.data import reading, streams
from redan.data.formats import parquet


def small_chunks(monkeypatch, size):
    """Read files about `size` bytes at a time, and keep every chunk but the first on disk."""
    monkeypatch.setattr(streams, "CHUNK_BYTES", size)
    monkeypatch.setattr(parquet, "SLICE_CELLS", size // 4)
    monkeypatch.setattr(reading, "CHUNK_CELLS", 1)
    monkeypatch.setattr(spool, "HELD_BYTES", 1)
