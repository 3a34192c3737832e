"""Opening model files, which are recognised by what they hold and never by their names."""

import codecs
import hashlib
import re
import zipfile
from dataclasses import replace
from pathlib import Path

from redan.core import container, limits, signing
from redan.core.errors import InputError, first_line
from redan.models import saved
from redan.models.detector import Detector, Options
from redan.models.files import packed, pickles
from redan.models.libraries import Library, libraries, require_missing

# How much of a file decides its format. A JSON model may start with a long list of feature names.
_HEAD_BYTES = 2**16
# Files that people take for models, and what to do about each.
_NEAR_MISSES = (
    (rb"binf", "is in XGBoost's old binary format. Load it in XGBoost 2 and call save_model('model.json')."),
    (rb"booster\[0\]", "is a dump in XGBoost's text format. Use save_model, or dump_format='json'."),
    (rb'\s*\{\s*"name"\s*:\s*"tree"', "is a dump, which LightGBM cannot load. Use save_model instead."),
    (rb"version https://git-lfs", "is a Git LFS pointer, not the model. Fetch it with: git lfs pull"),
    (rb"\Z", "is empty. Save the model again."),
)


def open_detector(path: Path, options: Options) -> Detector:
    """The model in a file. Whatever goes wrong is one InputError that names the file."""
    try:
        _require_file(path)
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
        raise InputError(
            f"{path} is damaged: {_damage(error)}. Restore it from a copy, or save it again."
        ) from error


def _require_file(path: Path) -> None:
    if path.is_file():
        return
    if path.is_dir():
        problem = "is a folder"
    elif path.exists():
        problem = "is not a file"
    else:
        problem = "does not exist"
    raise InputError(f"{path} {problem}. Give the path of a model file.")


def _damage(error: Exception) -> str:
    """What a parser's exception says about the file."""
    if isinstance(error, KeyError):
        return f"it lacks {error}"
    if isinstance(error, RecursionError):
        return "it is nested too deeply"
    return first_line(error)


def _open(path: Path, options: Options) -> Detector:
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    if container.is_container(head):
        return saved.open_model(path, options.allow_unsigned).detector(options)
    if not options.allow_unsigned:
        signing.require_signed(None, signing.model_key(), path)

    members = _archive_members(path) if head.startswith(packed.ZIP_MAGIC) else set()
    for library in libraries().values():
        is_its_archive = any(identifying <= members for identifying in library.archives)
        if library.open_file and (is_its_archive or _starts_like(library, head)):
            return library.open_file(path, options)
    if "data.pkl" in members:
        return pickles.open_pickle(path, options, from_torch=True)

    content = packed.first_bytes(path, head, _HEAD_BYTES)
    if pickles.is_pickle(content):
        return pickles.open_pickle(path, options, from_torch=content.startswith(pickles.LEGACY_TORCH_MAGIC))
    content = content.removeprefix(codecs.BOM_UTF8)
    for library in libraries().values():
        if library.open_bytes and _starts_like(library, content):
            return library.open_bytes(packed.all_bytes(path, head).removeprefix(codecs.BOM_UTF8), options)
    raise _unknown_format(path, content)


def _archive_members(path: Path) -> set[str]:
    """The names of the files in a ZIP archive, without their folders."""
    with zipfile.ZipFile(path) as archive:
        packed.check_archive(archive, path)
        return {name.rpartition("/")[2] for name in archive.namelist()}


def _starts_like(library: Library, content: bytes) -> bool:
    return bool(library.start) and re.match(library.start, content, re.DOTALL) is not None


def _unknown_format(path: Path, content: bytes) -> InputError:
    for pattern, advice in _NEAR_MISSES:
        if re.match(pattern, content):
            return InputError(f"{path} {advice}")
    formats = [".redan", *(library.files for library in libraries().values() if library.files)]
    return InputError(
        f"{path} is not a model file that Redan knows. "
        f"It reads {', '.join(formats[:-1])} and {formats[-1]} files."
    )
