"""The reader of Parquet files."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import polars as pl

from redan.core import limits
from redan.core.compression import check_unpacked
from redan.core.errors import InputError
from redan.data.formats.nested import flatten
from redan.data.raw_table import RawTable

MAGIC = b"PAR1"
# A file is streamed in slices of about this many cells.
SLICE_CELLS = 2**22


def read_parquet(path: Path, *, streamed: bool) -> Iterator[RawTable]:
    """The file's rows: all at once, or a slice at a time if it is `streamed`."""
    source = str(path)
    try:
        scan = pl.scan_parquet(path.absolute(), glob=False, hive_partitioning=False)
        scan = scan.cast({pl.selectors.by_name(_nullable_floats(path), require_all=False): pl.Float64})
        width = len(scan.collect_schema())
        height = scan.select(pl.len()).collect().item()
        limits.COLUMNS.check(width, path)
        # Each cell counts as one byte, the least that it will take.
        limit = limits.DATA_BYTES if streamed else limits.UNPACKED_BYTES
        check_unpacked(width * height, path.stat().st_size, path, limit)
        step = max(height, 1)
        if streamed and width * height > 0:
            first_row = flatten(source, scan.head(1).collect())
            # The columns that lists of strings become are sorted, which takes all the rows.
            if not first_row.implicit_zeros:
                step = max(1, SLICE_CELLS // max(1, len(first_row.columns)))
        for start in range(0, max(height, 1), step):
            yield flatten(source, scan.slice(start, step).collect())
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"{path} is damaged or cut short ({cause}). Copy or export it again.") from error


def _nullable_floats(path: Path) -> list[str]:
    """The float32 columns that pandas loads in a nullable type, which scikit-learn widens to float64."""
    with suppress(ValueError, KeyError, TypeError), path.open("rb") as file:
        columns = json.loads(pl.read_parquet_metadata(file)["pandas"])["columns"]
        return [each["field_name"] for each in columns if each["numpy_type"] in ("Float32", "float[pyarrow]")]
    return []
