"""The `.redan` file: a safetensors file whose header holds versioned JSON and a checksum. No pickle."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load, save

from redan.core import limits, signing
from redan.core.errors import InputError

FORMAT = 1


@dataclass(frozen=True)
class Contents:
    """What a `.redan` file holds: the `kind` of detector, its description in JSON, and its arrays."""

    kind: str
    meta: dict[str, Any]
    arrays: Mapping[str, NDArray[Any]]
    # Of the file that it was read from, if that was a protected one.
    protection: signing.Protection | None = None

    def digest(self) -> str:
        """SHA-256 over the JSON and over every array's name, type, shape and bytes."""
        sha = hashlib.sha256(json.dumps([self.kind, self.meta], sort_keys=True).encode())
        for name, array in sorted(self.arrays.items()):
            sha.update(f"{name} {array.dtype.str} {array.shape}".encode())
            sha.update(array.tobytes())
        return sha.hexdigest()


def pack(contents: Contents) -> bytes:
    """The bytes of a `.redan` file."""
    header = {"format": FORMAT, "kind": contents.kind, "meta": contents.meta, "sha256": contents.digest()}
    arrays = {name: np.asarray(array, order="C") for name, array in contents.arrays.items()}
    return save(arrays, metadata={"redan": json.dumps(header)})


def is_container(head: bytes) -> bool:
    """Whether a file that starts with these 64 bytes is a `.redan` file."""
    return head[8:].startswith(b'{"__metadata__":{"redan"') or signing.is_sealed(head)


def is_container_file(path: Path) -> bool:
    """Whether this is a `.redan` file. What is wrong with any other path is left for its loader to say."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return is_container(file.read(64))
    return False


def unpack(path: Path, allow_unsigned: bool = False) -> Contents:
    """Read and verify a `.redan` file, repairing what was read if it is protected.

    Where a model key is set, the file must be signed with it, unless `allow_unsigned`.
    """
    remedy = "Restore it from a copy, or train it again."
    key = signing.model_key()
    protection = None
    try:
        limits.MODEL_BYTES.check(path.stat().st_size, path)
        # One reading serves the checks and the arrays, so that the file cannot change in between.
        with path.open("rb") as file:
            data = file.read(path.stat().st_size)
        if signing.is_sealed(data):
            data, protection = signing.unseal(data, key, path)
        if not allow_unsigned:
            signing.require_signed(protection, key, path)
        arrays = load(data)
        # A safetensors file starts with the length of its JSON header, in 8 bytes.
        header_end = 8 + int.from_bytes(data[:8], "little")
        header = json.loads(json.loads(data[8:header_end])["__metadata__"]["redan"])
        if header["format"] != FORMAT:
            raise InputError(f"{path} has format {header['format']!r}, not {FORMAT}. Upgrade Redan.")
        contents = Contents(kind=header["kind"], meta=header["meta"], arrays=arrays, protection=protection)
        checksum = header["sha256"]
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from error
    except (SafetensorError, json.JSONDecodeError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is damaged or is not a .redan file. {remedy}") from error
    if contents.digest() != checksum:
        raise InputError(f"{path} is damaged: its checksum does not match. {remedy}")
    return contents
