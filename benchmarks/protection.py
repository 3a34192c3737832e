"""Protection on Drebin-215: repairs in the file and in memory, added bytes, and added prediction time.

Each model gets `--trials` trials of 1 to 30 flips (half of them of 30), in six equal groups: flips at
random, in a cluster, or chosen by the bit search, each in the file and in memory.
"""

import argparse
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from benchmarks.support.common import print_row, split
from redan.core.errors import InputError
from redan.data import table_from
from redan.faults.protect import protect
from redan.faults.scrub import scrub
from redan.faults.search import BitSearch
from redan.faults.target import fault_target
from redan.models.saved import Model, open_model
from redan.training.fit import fit

FLIPS = 30
SEARCHED_ROWS = 300


def arrays_in(part: Any) -> Iterator[Any]:
    if isinstance(part, np.ndarray):
        yield part.reshape(-1).view(np.uint8)
    elif isinstance(part, tuple) or is_dataclass(part) or sparse.issparse(part):
        for item in part if isinstance(part, tuple) else vars(part).values():
            yield from arrays_in(item)


def searched(model: Model, X: Any, y: Any) -> list[tuple[bytes, int]]:
    """The greedy search's flips in float32, each as a stored float64 and its matching bit."""
    subject = fault_target(model.detector(), X, y, [f"f{j}" for j in range(X.shape[1])], model.threshold)
    memory, tensors = subject.stored("float32"), subject.engine.tensors
    search = BitSearch(subject, memory, [len(tensors) - 1], 32)
    state, flips = search.start(), []
    for _ in range(FLIPS):
        damage, drift = search.estimates(state)
        flip = search.flip_at(np.lexsort((drift, damage))[-1])
        state = search.after(state, flip)
        word = tensors[flip.tensor_id].values.ravel()[flip.index].tobytes()
        flips.append((word, flip.bit + (29 if flip.bit < 30 else 32)))
    return flips


def bits_for(style: int, count: int, data: bytes, aimed: list[tuple[bytes, int]], rng: Any) -> Any:
    if style == 0:
        return rng.choice(8 * len(data), count, replace=False)
    if style == 1:
        span = rng.choice([32, 256, 4096])
        start = rng.choice([0, 8 * len(data) - span, *rng.integers(8 * len(data) - span, size=2)])
        return start + rng.choice(span, count, replace=False)
    return np.unique([8 * data.index(aimed[k][0]) + aimed[k][1] for k in rng.permutation(FLIPS)[:count]])


def repairs(path: Path, trials: int, aimed: list[tuple[bytes, int]]) -> int:
    """How many trials end with every byte as it was, and the right count of flips."""
    whole, live, rng, repaired = path.read_bytes(), open_model(path), np.random.default_rng(0), 0
    arrays, copy = list(arrays_in(live.lowered)), path.with_name("damaged.redan")
    held, starts = b"".join(arrays), np.cumsum([0, *map(len, arrays)])
    for trial in range(trials):
        in_file, count = trial % 2, min(rng.integers(1, 2 * FLIPS), FLIPS)
        bits = bits_for(trial % 3, count, whole if in_file else held, aimed, rng)
        parts = [np.frombuffer(whole, np.uint8).copy()] if in_file else arrays
        for bit in bits:
            at = 0 if in_file else np.searchsorted(starts, bit // 8, "right") - 1
            parts[at][bit // 8 - starts[at]] ^= 1 << int(bit % 8)
        try:
            if in_file:
                copy.write_bytes(parts[0])
                opened = open_model(copy)
                repaired += opened.protection.repaired == len(bits) and opened.pack() == whole
            else:
                repaired += live.watch.check() == len(bits) and b"".join(arrays) == held
        except InputError:
            continue
    return repaired


def slowdown(plain: Callable[[Any], Any], protected: Callable[[Any], Any], X: Any, seconds: float) -> str:
    """Calls take turns, so that both see the same noise, for long enough that checks fall due."""
    spent, end = np.zeros(2), time.monotonic() + seconds
    plain(X), protected(X)
    while time.monotonic() < end:
        for at in (0, 1, 1, 0):
            started = time.process_time()
            for _ in range(1 + 20 // len(X)):
                (plain, protected)[at](X)
            spent[at] += time.process_time() - started
    return f"{spent[1] / spent[0] - 1:+.1%}"


def load_time(path: Path) -> float:
    started = time.process_time()
    open_model(path)
    return 1000 * (time.process_time() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=["svm", "mlp", "xgboost"])
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--seconds", type=float, default=3, help="for each timing")
    options = parser.parse_args()
    X, y, X_test, y_test, _ = split("drebin215")
    times = ["predict, 1 row", "predict, 1,000 rows", "load ms, plain", "load ms, protected"]
    print_row(["model", "bytes", "added", "repaired", *times, "scrub: bits kept", "verdicts changed"], True)
    with tempfile.TemporaryDirectory() as folder:
        bare, path = Path(folder, "plain.redan"), Path(folder, "protected.redan")
        for kind in options.kinds:
            fit(table_from(X, y), kind).save(bare)
            path.write_bytes(protect(bare).file)
            plain, protected, size = open_model(bare), open_model(path), bare.stat().st_size
            added = path.stat().st_size - size
            aimed = searched(plain, X_test[:SEARCHED_ROWS], y_test[:SEARCHED_ROWS]) if options.trials else []
            cells = [kind, f"{size:,}", f"{added:,} ({added / size:.1%})"]
            cells.append(f"{repairs(path, options.trials, aimed):,} of {options.trials:,}")
            cells += [slowdown(plain.predict, protected.predict, X[:n], options.seconds) for n in (1, 1000)]
            cells += [f"{load_time(file):.1f}" for file in (bare, path)]
            scrubbed = scrub(plain, X_test)
            print_row([*cells, scrubbed.kept, f"{scrubbed.changed} of {scrubbed.rows:,}"])
