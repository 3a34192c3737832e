"""NumPy's NPY format, and NPZ, dense or as SciPy saves a sparse matrix. Nothing is ever unpickled."""

import json
import tokenize
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO

import numpy as np
import polars as pl
from scipy import sparse

from redan.core import limits
from redan.core.arrays import Matrix
from redan.core.compression import check_unpacked
from redan.core.errors import InputError, listing
from redan.data.cells import compact
from redan.data.memory import from_columns, label_series, numeric_matrix
from redan.data.raw_table import RawTable, clean_names
from redan.data.streams import read_errors
from redan.data.table import default_names

Arrays = Mapping[str, np.ndarray]

NPY_MAGIC = b"\x93NUM"
# The usual keys of each array, the likeliest first.
_MATRIX_KEYS = ("X", "x", "features", "data", "arr_0")
_LABEL_KEYS = ("y", "Y", "labels", "label", "target", "arr_1")
_NAME_KEYS = ("names", "feature_names", "columns")
# Redan's own entry: names, text columns and the order of both, as JSON. NumPy would pad each to the longest.
_METADATA_KEY = "redan"
# A sparse matrix takes this much for each row, however empty it is.
_BYTES_PER_SPARSE_ROW = 8
# What NumPy, SciPy and Polars raise on arrays that do not fit together.
_MALFORMED = (
    ValueError,
    KeyError,
    TypeError,
    AttributeError,
    MemoryError,
    RuntimeError,
    pl.exceptions.PolarsError,
)


def read_npz(path: Path) -> RawTable | None:
    """The table in a ZIP archive of arrays. None for an archive of anything else."""
    size = path.stat().st_size
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
    if not all(member.filename.endswith(".npy") for member in members):
        return None
    check_unpacked(sum(member.file_size for member in members), size, path)
    try:
        with np.load(path, allow_pickle=False) as arrays:
            return _from_arrays(str(path), arrays, size)
    except InputError:
        raise
    except _MALFORMED as error:
        raise InputError(
            f"{path} is damaged or holds pickled objects ({error}). Save it again with "
            "np.savez(path, X=X, y=y), as arrays of numbers or str."
        ) from error


def are_rows_and_labels(paths: Sequence[Path]) -> bool:
    """Whether the files are two NPY arrays, of which one has a single column, as in `X.npy y.npy`."""
    if len(paths) != 2 or not all(map(_is_npy, paths)):
        return False
    return sum(_is_column(_mapped(path)) for path in paths) == 1


def read_npy(*paths: Path) -> RawTable:
    """The table in one array, or in two that `are_rows_and_labels`. An array of records has named columns."""
    X, *y = sorted((np.array(_mapped(path)) for path in paths), key=_is_column)
    source = str(paths[0])
    if not X.dtype.names:
        return _from_arrays(source, dict(zip("Xy", (X, *y), strict=False)), X.nbytes)
    if X.ndim != 1 or any(X[name].ndim != 1 for name in X.dtype.names):
        raise InputError(f"{source} nests arrays in its records. Save rows by columns instead.")
    labels = {"label": label_series(y[0], len(X), source).to_numpy()} if y else {}
    return replace(from_columns({name: X[name] for name in X.dtype.names} | labels), source=source)


def _is_npy(path: Path) -> bool:
    if not path.is_file():
        return False
    with read_errors(path), path.open("rb") as file:
        return file.read(len(NPY_MAGIC)) == NPY_MAGIC


def _is_column(array: np.ndarray) -> bool:
    return not array.dtype.names and array.shape[1:] in ((), (1,))


def _mapped(path: Path) -> np.ndarray:
    """The array, mapped into memory, so that a header that claims more than the file holds costs nothing."""
    limits.DATA_BYTES.check(path.stat().st_size, path)
    try:
        return np.load(path, mmap_mode="r", allow_pickle=False)
    except (*_MALFORMED, EOFError, OverflowError, SyntaxError, tokenize.TokenError) as error:
        raise InputError(
            f"{path} is damaged or holds pickled objects ({error}). Save it again with np.save, as an array "
            "of numbers or str."
        ) from error


def write_npz(raw: RawTable, y: np.ndarray | None, file: IO[bytes]) -> None:
    """Write a raw table whose frame is all text. `scipy.sparse.load_npz` opens a sparse one."""
    X = raw.block
    arrays = {"X": X}
    if sparse.issparse(X):
        arrays = {"format": "csr", "shape": X.shape, "data": X.data, "indices": X.indices, "indptr": X.indptr}
    metadata = {
        "names": raw.block_names,
        "text": raw.frame.to_dict(as_series=False),
        "order": raw.columns,
        "open_ended": raw.implicit_zeros,
        "named": raw.named,
    }
    arrays[_METADATA_KEY] = np.frombuffer(json.dumps(metadata).encode(), np.uint8)
    if y is not None:
        arrays["y"] = y
    np.savez_compressed(file, **arrays)


def _from_arrays(source: str, arrays: Arrays, size: int) -> RawTable:
    def first_of(keys: tuple[str, ...]) -> np.ndarray | None:
        return next((arrays[key] for key in keys if key in arrays), None)

    is_sparse = "shape" in arrays and "data" in arrays
    stored = _sparse_matrix(source, arrays, size) if is_sparse else first_of(_MATRIX_KEYS)
    if stored is None:
        raise InputError(
            f"{source} holds {listing(arrays)} but no 'X'. Save it with np.savez(path, X=X, y=y)."
        )
    X = compact(numeric_matrix(stored, source))
    if _METADATA_KEY in arrays:
        return _from_own_file(source, X, arrays[_METADATA_KEY].tobytes())
    height, width = X.shape
    written = first_of(_NAME_KEYS)
    names = default_names(width) if written is None else clean_names(written.astype(str).ravel().tolist())
    if len(names) != width:
        raise InputError(f"{source} has {width:,} columns but {len(names):,} names. Give one for each.")
    frame = None
    if (y := first_of(_LABEL_KEYS)) is not None:
        unused_name = clean_names([*names, "label"])[-1]
        frame = label_series(y, height, source).alias(unused_name).to_frame()
    raw = RawTable.of_matrix(source, X, names, frame)
    return replace(raw, named=written is not None, dtypes=dict.fromkeys(names, stored.dtype))


def _sparse_matrix(source: str, arrays: Arrays, size: int) -> Matrix:
    """The entries of `scipy.sparse.save_npz`, checked, since SciPy trusts its indices."""
    storage = arrays["format"].astype(str).item() if "format" in arrays else "csr"
    height, width = map(int, arrays["shape"])
    limits.COLUMNS.check(width, source)
    check_unpacked(_BYTES_PER_SPARSE_ROW * height, size, source)
    if storage == "coo":
        coordinates = tuple(arrays["coords"]) if "coords" in arrays else (arrays["row"], arrays["col"])
        return sparse.coo_array((arrays["data"], coordinates), shape=(height, width))
    if storage not in ("csr", "csc"):
        raise InputError(f"{source} holds a {storage!r} matrix. Save X.tocsr() instead.")
    constructor = sparse.csr_array if storage == "csr" else sparse.csc_array
    X = constructor((arrays["data"], arrays["indices"], arrays["indptr"]), shape=(height, width))
    X.check_format(full_check=True)
    return X


def _from_own_file(source: str, X: Matrix, metadata_json: bytes) -> RawTable:
    """The raw table that `write_npz` was given."""
    metadata = json.loads(metadata_json)
    text = [pl.Series(name, cells, pl.String) for name, cells in metadata["text"].items()]
    # Polars refuses a name that is no string.
    names = pl.Series(metadata["names"], dtype=pl.String).to_list()
    raw = RawTable.of_matrix(source, X, names, pl.DataFrame(text))
    order = tuple(metadata["order"])
    shapes_fit = len(names) == X.shape[1] and all(len(column) == len(raw) for column in text)
    if not shapes_fit or sorted(order) != sorted(raw.columns) or len(set(order)) != len(order):
        raise ValueError("its columns do not fit together")
    return replace(
        raw, columns=order, implicit_zeros=bool(metadata["open_ended"]), named=bool(metadata["named"])
    )
