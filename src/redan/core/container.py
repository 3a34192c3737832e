"""The `.redan` file: a safetensors file whose header holds versioned JSON and a checksum. No pickle."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from redan.core import limits
from redan.core.errors import InputError

FORMAT = 1


@dataclass(frozen=True)
class Contents:
    kind: str
    meta: dict[str, Any]
    arrays: Mapping[str, NDArray[Any]]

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
    return head[8:].startswith(b'{"__metadata__":{"redan"')


def unpack(path: Path) -> Contents:
    """Read and verify a `.redan` file."""
    remedy = "Restore it from a copy, or train it again."
    try:
        limits.MODEL_BYTES.check(path.stat().st_size, path)
        with safe_open(path, framework="np") as file:
            header = json.loads(file.metadata()["redan"])
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if header["format"] != FORMAT:
            raise InputError(f"{path} has format {header['format']!r}, not {FORMAT}. Upgrade Redan.")
        contents, checksum = Contents(header["kind"], header["meta"], arrays), header["sha256"]
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from error
    except (SafetensorError, json.JSONDecodeError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is damaged or is not a .redan file. {remedy}") from error
    if contents.digest() != checksum:
        raise InputError(f"{path} is damaged: its checksum does not match. {remedy}")
    return contents
