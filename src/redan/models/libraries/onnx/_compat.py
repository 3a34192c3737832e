"""The private names of onnxruntime that Redan uses. Without them, a session is scored but not lowered."""

from pathlib import Path

from onnxruntime import InferenceSession


def model_source(session: InferenceSession) -> Path | bytes | None:
    """The file or the bytes that a session was made from, if it still says."""
    if path := getattr(session, "_model_path", None):
        return Path(path)
    return getattr(session, "_model_bytes", None)
