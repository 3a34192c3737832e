"""Every feature through the command, Python and HTTP, at a small size and at ten times it, beside its peer.

    python -m benchmarks all-commands [WORD...]

A command is cold: a new process, with its kernels compiled before. Python and HTTP are warm. Each figure is
one run with default settings, on every core. CPU time includes all child processes, servers too.
"""

import argparse
import compileall
import os
import resource
import subprocess
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import chdir
from pathlib import Path
from typing import NamedTuple

import psutil

import redan
from benchmarks.support.command_jobs import JOBS, Way, Work
from benchmarks.support.common import data_folder, print_row


class Took(NamedTuple):
    wall: float
    cpu: float


class Timing(NamedTuple):
    way: Way
    ours: Took
    peer: Took | None


def _cpu() -> float:
    ended = resource.getrusage(resource.RUSAGE_CHILDREN)
    running = sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children(recursive=True))
    return time.process_time() + ended.ru_utime + ended.ru_stime + running


def took(work: Work, scale: float = 1, **settings: str) -> Took:
    cpu, wall = _cpu(), time.perf_counter()
    if callable(work):
        work()
    else:
        words = list(map(str, work))
        done = subprocess.run(words, capture_output=True, text=True, env=os.environ | settings)
        if done.returncode:
            raise SystemExit(f"{' '.join(words)} failed:\n{done.stderr}")
    return Took(scale * (time.perf_counter() - wall), scale * (_cpu() - cpu))


def warm_up(ways: Callable[[int], Iterator[Way]], size: int) -> None:
    """Imports, and the compilation that the commands then find in the cache."""
    for way in ways(size):
        if way.through == "Python":
            took(way.work)
            return


def timings(ways: Callable[[int], Iterator[Way]], size: int) -> list[Timing]:
    return [Timing(way, took(way.work), way.peer and took(way.peer, way.scale)) for way in ways(size)]


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 else f"{value:.1f}" if value >= 1 else f"{value:.2g}"


def _seconds(took: Took) -> str:
    return f"{_figure(took.wall)} ({_figure(took.cpu)})"


def cells(small: Timing, large: Timing, clock: str) -> list[str]:
    def ratio(over: Took, under: Took) -> str:
        return _figure(getattr(over, clock) / getattr(under, clock))

    own = [small.way.through, _seconds(small.ours), _seconds(large.ours), ratio(large.ours, small.ours)]
    if small.peer is None or large.peer is None:
        return [*own, "", "", ""]
    ratios = f"{ratio(small.peer, small.ours)}, {ratio(large.peer, large.ours)}"
    return [*own, small.way.peer_name, f"{_seconds(small.peer)}, {_seconds(large.peer)}", ratios]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="*", help="run only the jobs whose name holds one of these")
    parser.add_argument("--clock", choices=["wall", "cpu"], default="wall", help="of the ratios")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the inputs here, for the next run")
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    names = [name for name in JOBS if any(word.lower() in name.lower() for word in given.words or [""])]
    if not names:
        parser.error(f"no job matches. They are: {'; '.join(JOBS)}.")
    os.environ["REDAN_DATA"] = str(data_folder().resolve())
    # pip does this for a wheel, but not for a checkout.
    compileall.compile_dir(Path(redan.__file__).parent, quiet=1)
    if given.keep:
        given.keep.mkdir(parents=True, exist_ok=True)
    head = ["job", "small size", "through", "small, s (CPU)", "ten times it", "growth", "peer", "its times"]
    print_row([*head, "Redan is faster by"], header=True)
    with tempfile.TemporaryDirectory() as scratch, chdir(given.keep or scratch):
        for name in names:
            size, unit, ways = JOBS[name]
            warm_up(ways, size)
            title = [name, f"{size:,} {unit}"]
            for small, large in zip(timings(ways, size), timings(ways, 10 * size), strict=True):
                print_row([*title, *cells(small, large, given.clock)])
                title = ["", ""]
