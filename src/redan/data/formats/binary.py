"""Parquet and NumPy's NPZ. Neither is ever unpickled."""

import json
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np
import polars as pl
from scipy import sparse

from redan.core import limits
from redan.core.arrays import Matrix
from redan.core.compression import check_unpacked
from redan.core.errors import InputError, listing
from redan.data.cells import compact
from redan.data.formats.nested import flattened
from redan.data.memory import label_series, numeric_matrix
from redan.data.raw_table import RawTable, clean_names
from redan.data.streams import ZIP_MAGIC, reading
from redan.data.table import numbered

_MATRIX = ("X", "x", "features", "data", "arr_0")
_LABELS = ("y", "Y", "labels", "label", "target", "arr_1")
_NAMES = ("names", "feature_names", "columns")
# Redan's own entry: names, text columns and the order of both, as JSON. NumPy would pad each to the longest.
_REST = "redan"
# A Parquet file is streamed in slices of about this many cells.
SLICE_CELLS = 2**22
_MALFORMED = (
    ValueError,
    KeyError,
    TypeError,
    AttributeError,
    MemoryError,
    RuntimeError,
    pl.exceptions.PolarsError,
)


def read_binary(path: Path, streamed: bool) -> Iterator[RawTable] | None:
    """The parts of a Parquet or NPZ file; None for any other."""
    if not path.is_file():
        return None
    with reading(path), path.open("rb") as file:
        size = path.stat().st_size
        limits.DATA_BYTES.check(size, path)
        magic = file.read(4)
        file.seek(0)
        if magic == b"PAR1":
            return _parquet(path, size, streamed)
        if magic != ZIP_MAGIC:
            return None
        members = zipfile.ZipFile(file).infolist()
        if not all(member.filename.endswith(".npy") for member in members):
            return None
        check_unpacked(sum(member.file_size for member in members), size, path)
        file.seek(0)
        try:
            return iter([_npz(str(path), np.load(file, allow_pickle=False), size)])
        except InputError:
            raise
        except _MALFORMED as error:
            cause = "holds pickled objects" if "allow_pickle" in str(error) else f"is damaged ({error})"
            raise InputError(
                f"{path} {cause}. Save it again with np.savez(path, X=X, y=y), as arrays of numbers or str."
            ) from error


def _parquet(path: Path, size: int, streamed: bool) -> Iterator[RawTable]:
    try:
        scan = pl.scan_parquet(path.absolute(), glob=False, hive_partitioning=False)
        width, height = len(scan.collect_schema()), scan.select(pl.len()).collect().item()
        limits.COLUMNS.check(width, path)
        check_unpacked(width * height, size, path, limits.DATA_BYTES if streamed else limits.UNPACKED_BYTES)
        step = max(height, 1)
        if streamed and width * height > 0:
            # A list counts for all its cells.
            first = flattened(str(path), scan.head(1).collect())
            # The columns that lists of strings become are sorted, which takes all the rows.
            step = step if first.open_ended else max(1, SLICE_CELLS // max(1, len(first.columns)))
        for start in range(0, max(height, 1), step):
            yield flattened(str(path), scan.slice(start, step).collect())
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"{path} is damaged or cut short ({cause}). Copy or export it again.") from error


def _npz(source: str, arrays: Mapping[str, Any], size: int) -> RawTable:
    def first(keys: tuple[str, ...]) -> Any:
        return next((arrays[key] for key in keys if key in arrays), None)

    X = _sparse(arrays, source, size) if "shape" in arrays and "data" in arrays else first(_MATRIX)
    if X is None:
        raise InputError(
            f"{source} holds {listing(arrays)} but no 'X'. Save it with np.savez(path, X=X, y=y)."
        )
    dtype = X.dtype
    X = compact(numeric_matrix(X, source))
    if _REST in arrays:
        return _restored(source, X, json.loads(arrays[_REST].tobytes()))
    written, y = first(_NAMES), first(_LABELS)
    names = numbered(X.shape[1]) if written is None else tuple(written.astype(str).ravel().tolist())
    if len(names) != X.shape[1]:
        raise InputError(f"{source} has {X.shape[1]:,} columns but {len(names):,} names. Give one for each.")
    names = clean_names(names)
    frame = (
        None
        if y is None
        else label_series(y, X.shape[0], source).alias(clean_names([*names, "label"])[-1]).to_frame()
    )
    dtypes = dict.fromkeys(names, dtype)
    return replace(RawTable.of_matrix(source, X, names, frame), named=written is not None, dtypes=dtypes)


def _sparse(arrays: Mapping[str, Any], source: str, size: int) -> Matrix:
    """The entries of `scipy.sparse.save_npz`, checked, since SciPy trusts its indices."""
    form = arrays["format"].astype(str).item() if "format" in arrays else "csr"
    height, width = map(int, arrays["shape"])
    limits.COLUMNS.check(width, source)
    check_unpacked(8 * height, size, source)
    if form == "coo":
        where = tuple(arrays["coords"]) if "coords" in arrays else (arrays["row"], arrays["col"])
        return sparse.coo_array((arrays["data"], where), shape=(height, width))
    if form not in ("csr", "csc"):
        raise InputError(f"{source} holds a {form!r} matrix. Save X.tocsr() instead.")
    kind = sparse.csr_array if form == "csr" else sparse.csc_array
    X = kind((arrays["data"], arrays["indices"], arrays["indptr"]), shape=(height, width))
    X.check_format(full_check=True)
    return X


def _restored(source: str, X: Matrix, rest: dict[str, Any]) -> RawTable:
    columns = [pl.Series(name, cells, pl.String) for name, cells in rest["text"].items()]
    sheet = RawTable.of_matrix(
        source, X, pl.Series(rest["names"], dtype=pl.String).to_list(), pl.DataFrame(columns)
    )
    order = tuple(rest["order"])
    fits = len(sheet.block_names) == X.shape[1] and all(len(column) == len(sheet) for column in columns)
    if not fits or sorted(order) != sorted(sheet.columns) or len(set(order)) != len(order):
        raise ValueError("its columns do not fit together")
    return replace(sheet, columns=order, open_ended=bool(rest["open_ended"]), named=bool(rest["named"]))


def write_npz(sheet: RawTable, y: np.ndarray | None, file: IO[bytes]) -> None:
    """Write a sheet whose frame is text. `scipy.sparse.load_npz` opens a sparse one."""
    X = sheet.block
    arrays: dict[str, Any]
    if sparse.issparse(X):
        arrays = {"format": "csr", "shape": X.shape, "data": X.data, "indices": X.indices, "indptr": X.indptr}
    else:
        arrays = {"X": X}
    rest = {
        "names": sheet.block_names,
        "text": sheet.frame.to_dict(as_series=False),
        "order": sheet.columns,
        "open_ended": sheet.open_ended,
        "named": sheet.named,
    }
    arrays[_REST] = np.frombuffer(json.dumps(rest).encode(), np.uint8)
    np.savez_compressed(file, **(arrays if y is None else arrays | {"y": y}))
