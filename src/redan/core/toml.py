"""Reading a user's TOML file."""

import tomllib
from pathlib import Path
from typing import Any

from redan.core import limits
from redan.core.errors import InputError


def read_toml(path: Path, remedy: str = "Check the path.") -> dict[str, Any]:
    """The file's tables. `remedy` is what to do about a file that cannot be opened."""
    try:
        limits.RULES_BYTES.check(path.stat().st_size, path)
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. {remedy}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"Cannot read {path}: it is not UTF-8 text. Save it as UTF-8.") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}. Mend that line.") from error
