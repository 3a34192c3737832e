"""How many threads to use."""

import os
from numbers import Integral

from redan.core.errors import InputError


def thread_count(jobs: int | None) -> int:
    """`jobs`, or every core that this process may use where it is None or -1."""
    if jobs is None or jobs == -1:
        return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if not isinstance(jobs, Integral) or jobs < 1:
        raise InputError(f"jobs is {jobs!r}. Give 1 or more, or leave it out to use every core.")
    return int(jobs)
