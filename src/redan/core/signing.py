"""The protected `.redan` file: signed by HMAC-SHA256, and repairable by Reed-Solomon.

Its parts are a magic number, the signature, the plain file, and the `ecc` trailer of all three. Without a
key the signature is zeros, which guards against faults but not against tampering.
"""

import hmac
import os
from dataclasses import dataclass
from pathlib import Path

from redan.core import ecc
from redan.core.errors import InputError, IntegrityError
from redan.core.text import plural

KEY, KEY_FILE = "REDAN_MODEL_KEY", "REDAN_MODEL_KEY_FILE"
_KEY_BYTES = range(16, 4097)
# The magic number. It is mostly noise, so that no other format's first bytes come near it.
MARK = b"\x89REDAN1\n" + bytes.fromhex("c7e19b5df2a4883ed6b90cf5a3719e4be82db6c59af0478d")
# The flipped bits, of the mark's 256, with which it is still recognised. Other files differ in about half.
_MARK_FLIPS = 48
_UNSIGNED = bytes(32)


@dataclass(frozen=True)
class Protection:
    """What opening a protected file showed."""

    path: Path
    # Flipped bits that were repaired.
    repaired: int = 0
    signed: bool = False
    # Whether the signature was checked, which takes the key.
    verified: bool = False

    @property
    def notes(self) -> tuple[str, ...]:
        """What the user should be told of it."""
        notes = []
        if self.repaired:
            bits = plural(self.repaired, "flipped bit")
            notes.append(
                f"Repaired {bits} on reading {self.path}. To write a clean copy, use `redan protect`."
            )
        if self.signed and not self.verified:
            notes.append(f"{self.path} is signed, but was not checked against tampering: set {KEY_FILE}.")
        return tuple(notes)


def model_key() -> bytes | None:
    """The key that the environment gives. A setting that is there but unusable never counts as no key."""
    given = [name for name in (KEY, KEY_FILE) if name in os.environ]
    if not given:
        return None
    if len(given) > 1:
        raise InputError(f"Both {KEY} and {KEY_FILE} are set. Unset one.")
    key = os.fsencode(os.environ[given[0]])
    if given == [KEY_FILE]:
        try:
            with open(key, "rb") as file:
                key = file.read(_KEY_BYTES.stop)
        except OSError as error:
            # The value is not shown: it may be the key itself, in the wrong variable.
            raise InputError(
                f"Cannot read the file that {KEY_FILE} names: {error.strerror}. Check it."
            ) from None
    if len(key) >= _KEY_BYTES.stop or len(key.strip()) not in _KEY_BYTES:
        raise InputError(
            f"The key in {given[0]} must have 16 to 4,096 bytes. Make one with: openssl rand -hex 32"
        )
    return key.strip()


def is_sealed(head: bytes) -> bool:
    """Whether a file that starts so is a protected one, even if its first bytes are damaged."""
    return len(head) >= len(MARK) and ecc.bits_apart(head[: len(MARK)], MARK) <= _MARK_FLIPS


def seal(plain: bytes, key: bytes | None) -> bytes:
    """The protected form of a plain `.redan` file. It is signed if there is a key."""
    data = MARK + (_UNSIGNED if key is None else _signature(plain, key)) + plain
    return data + ecc.trailer_for(data)


def unseal(sealed: bytes, key: bytes | None, path: Path) -> tuple[bytes, Protection]:
    """The plain file. With a key, a signature that is there must match; see also `require_signed`."""
    length = ecc.data_length(len(sealed))
    data, trailer = sealed[:length], sealed[length:]
    repaired = 0
    if not ecc.is_intact([data], trailer):
        try:
            data, _, repaired = ecc.repair(data, trailer)
        except ecc.BeyondRepair:
            raise IntegrityError(
                f"{path} is damaged beyond repair, or cut short. Restore it from a copy."
            ) from None
    if not data.startswith(MARK):
        raise InputError(f"{path} is protected in a way that this release lacks. Upgrade Redan.")
    start = len(MARK) + len(_UNSIGNED)
    signature, plain = data[len(MARK) : start], data[start:]
    signed = signature != _UNSIGNED
    if signed and key is not None and not hmac.compare_digest(signature, _signature(plain, key)):
        raise IntegrityError(
            f"{path} does not match its signature: it was altered, or signed with another key. "
            "Check the key, or restore the file from a copy."
        )
    return plain, Protection(path, repaired=repaired, signed=signed, verified=signed and key is not None)


def require_signed(protection: Protection | None, key: bytes | None, path: Path) -> None:
    """Whoever holds a key takes no file without a signature: stripping it would get round the check."""
    if key is not None and not (protection and protection.verified):
        raise IntegrityError(
            f"{path} is not signed, and a model key is set. If you trust the file, sign it with "
            f"`redan protect`; to open unsigned models, unset {KEY} and {KEY_FILE}."
        )


def _signature(plain: bytes, key: bytes) -> bytes:
    return hmac.digest(key, MARK + plain, "sha256")
