"""The failures that Redan reports, and the wording that they share."""

import difflib
import importlib
import shlex
import sys
from collections.abc import Iterable
from types import ModuleType


class InputError(ValueError):
    """Bad input. The message names the file, the cause and the remedy."""

    # The message as it was before `redan.api` spelled its options as keywords.
    command_message: str | None = None

    def for_command(self) -> str:
        """The message, with options spelled as the command takes them."""
        return self.command_message or str(self)


class IntegrityError(InputError):
    """A model is damaged beyond repair, or lacks the signature that a key calls for. It gives no answers."""


class ProofError(RuntimeError):
    """The referee confirmed an evasion below a proven bound: a bug in Redan, never in the input."""


# Modules that are used together, and what installs them all. Redan is on no package index, so a message
# never says `redan[extra]`, which could fetch a stranger's package.
TOGETHER = {
    ("onnx", "onnxruntime"): "onnx onnxruntime",
    ("gymnasium", "stable_baselines3"): "gymnasium stable-baselines3",
    ("fastapi", "uvicorn", "httptools", "prometheus_client", "msgspec"): (
        "fastapi uvicorn[standard] prometheus-client msgspec"
    ),
    ("distributed",): "dask[distributed]",
}


def install_command(module: str, pip: tuple[str, ...] = ("pip",)) -> str:
    """The shell command that installs a module, and those that it is used with."""
    packages = next((packages for modules, packages in TOGETHER.items() if module in modules), module)
    return shlex.join([*pip, "install", *packages.split()])


def require(module: str, purpose: str) -> ModuleType:
    """Import an optional library, or fail with the command that installs it for this very Python."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        command = install_command(module, (sys.executable, "-m", "pip"))
        raise InputError(f"{purpose} needs {module}. Install it with: {command}") from error


def listing(items: Iterable[object], most: int = 6) -> str:
    """Quote the first few items and count the rest."""
    every = [repr(str(item)) for item in items]
    rest = f" and {len(every) - most:,} more" if len(every) > most else ""
    return ", ".join(every[:most]) + rest


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence, led by a space, naming the choice closest to a mistyped word; empty if none is close."""
    folded = {choice.casefold(): choice for choice in choices}
    close = difflib.get_close_matches(word.casefold(), folded, n=1)
    return f" Did you mean {folded[close[0]]!r}?" if close else ""


def first_line(error: BaseException) -> str:
    """What another library's exception says, short enough to stand inside a sentence."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:200].rstrip(". ")
