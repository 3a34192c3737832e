"""Model files, recognised by what they hold and never by their names."""

import codecs
import hashlib
import importlib
import re
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from redan.core import container, limits, signing
from redan.core.errors import InputError, first_line
from redan.core.startup import without
from redan.models.detector import Detector, Options
from redan.models.files import packed, pickles
from redan.models.libraries import libraries
from redan.models.load import require_missing

_HEAD = 2**16
_ONNX = rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a\x42]"
# Files that people take for models, and what to do about each.
_NEAR_MISSES = (
    (rb"binf", "is in XGBoost's old binary format. Load it in XGBoost 2 and call save_model('model.json')."),
    (rb'booster\[0\]|\s*\[\s*\{\s*"nodeid"', "is a dump, which XGBoost cannot load. Use save_model instead."),
    (rb'\s*\{\s*"name"\s*:\s*"tree"', "is a dump, which LightGBM cannot load. Use save_model instead."),
    (rb"version https://git-lfs", "is a Git LFS pointer, not the model. Fetch it with: git lfs pull"),
    (rb"\Z", "is empty. Save the model again."),
)


def open_detector(path: Path, options: Options) -> Detector:
    """The model in a file. Whatever goes wrong is one InputError that names the file."""
    try:
        if not path.is_file():
            state = "is a folder" if path.is_dir() else "is not a file" if path.exists() else "does not exist"
            raise InputError(f"{path} {state}. Give the path of a model file.")
        limits.MODEL_BYTES.check(path.stat().st_size, path)
        detector = _open(path, options)
        if detector.digest:
            return detector
        with path.open("rb") as file:
            return replace(detector, digest=hashlib.file_digest(file, "sha256").hexdigest())
    except InputError as error:
        if str(path) in str(error):
            raise
        raise InputError(f"{path}: {error}") from error
    except PermissionError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
    except ImportError as error:
        require_missing(error, path)
        raise InputError(
            f"{path} needs a library that fails to load: {first_line(error)}. Install it."
        ) from error
    except MemoryError as error:
        raise InputError(
            f"{path} needs more memory than there is. Check that it is the model file."
        ) from error
    except Exception as error:
        # Parsers of damaged input fail in every way that there is.
        cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else cause
        raise InputError(f"{path} is damaged: {cause}. Restore it from a copy, or save it again.") from error


def _module(name: str) -> Any:
    return importlib.import_module(f"redan.models.{name}")


def _open(path: Path, options: Options) -> Detector:
    with path.open("rb") as file:
        head = file.read(_HEAD)
    if container.is_container(head):
        return _module("saved").open_model(path, options.allow_unsigned).detector(options)
    if not options.allow_unsigned:
        signing.require_signed(None, signing.model_key(), path)
    if head.startswith(b"PK\x03\x04"):
        return _open_archive(path, head, options)
    if re.match(_ONNX, head):
        return _module("onnx").open_file(path, options)
    if head.startswith(b"\x89HDF"):
        return _module("keras").open_file(path, options)
    inner = packed.start(path, head, _HEAD)
    if pickles.is_pickle(inner):
        return pickles.open_pickle(path, options, torch=inner.startswith(pickles.OLD_TORCH))
    return _open_by_start(path, head, inner.removeprefix(codecs.BOM_UTF8), options)


def _open_archive(path: Path, head: bytes, options: Options) -> Detector:
    with zipfile.ZipFile(path) as archive:
        packed.check_archive(archive, path)
        names = {name.rpartition("/")[2] for name in archive.namelist()}
    if "schema.json" in names:
        # skops lists scikit-learn's estimators by importing every module, its bridges to these among them.
        with without("torch", "dask", "cupy", "jax", "pytest"):
            reader = _module("files.skops")
        return reader.open_file(path, options)
    if names & {"archive_format", "serialized_exported_program.json"}:
        return _module("torch").open_file(path, options)
    if "data.pkl" in names:
        return pickles.open_pickle(path, options, torch=True)
    if {"config.json", "metadata.json"} <= names:
        return _module("keras").open_file(path, options)
    return _open_by_start(path, head, head, options)


def _open_by_start(path: Path, head: bytes, inner: bytes, options: Options) -> Detector:
    """`head` is the start of the file, and `inner` that of what it holds."""
    for library in libraries().values():
        if library.open_bytes and re.match(library.start, inner, re.DOTALL):
            return library.open_bytes(packed.whole(path, head).removeprefix(codecs.BOM_UTF8), options)
    for pattern, advice in _NEAR_MISSES:
        if re.match(pattern, inner):
            raise InputError(f"{path} {advice}")
    *most, last = ".redan", *(library.files for library in libraries().values() if library.files)
    raise InputError(
        f"{path} is not a model file that Redan knows. It reads {', '.join(most)} and {last} files."
    )
