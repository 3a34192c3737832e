"""Reading files, arrays and frames as tables of features, and matching them to a model's inputs."""

from redan.data.chunked import ChunkedTable
from redan.data.features import to_frame
from redan.data.hashing import digest
from redan.data.labels import Labels
from redan.data.matching import align
from redan.data.memory import table_from
from redan.data.reading import read_table, stream_table
from redan.data.table import HOST, TIME, BaseTable, Table, indicator
from redan.data.writing import write_table

__all__ = [
    "HOST",
    "TIME",
    "BaseTable",
    "ChunkedTable",
    "Labels",
    "Table",
    "align",
    "digest",
    "indicator",
    "read_table",
    "stream_table",
    "table_from",
    "to_frame",
    "write_table",
]
