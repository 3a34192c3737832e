"""The moment at which a job with a time limit must stop."""

import math
import time


class Deadline:
    """`seconds` from now, or never."""

    def __init__(self, seconds: float | None = None) -> None:
        self._at = math.inf if seconds is None else time.monotonic() + seconds

    @property
    def seconds_left(self) -> float | None:
        """None where there is no limit, as a `timeout` argument takes it."""
        return None if self._at == math.inf else max(0.0, self._at - time.monotonic())

    @property
    def passed(self) -> bool:
        return time.monotonic() >= self._at


NEVER = Deadline()
