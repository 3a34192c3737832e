"""One step of the bit search against evaluating the model once for each candidate, and the damage done.

python -m benchmarks bit-search [KIND...]

Re-evaluation is timed on a random sample of the candidates and scaled to all of them. It is vectorised over
the same distinct rows, and keeps what a flip cannot change: the kernel matrix, the layers before the flipped
one, and the other HMM. Times are process CPU time on one thread.
"""

import argparse
import time
from collections.abc import Callable, Sequence

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.support.common import TABLES, data_folder, print_row
from redan.data import read_table
from redan.faults.search import NEAR_CHANCE, BitSearch, FlipState
from redan.faults.target import ErrorCounts, FaultTarget, fault_target
from redan.training.fit import fit
from redan.training.splits import split

TARGETS = {"svm": 100, "nystrom": 100, "rbf": 100, "mlp": 1000, "hmm": 20, "xgboost": None}
SAMPLE, FLIPS, BEAM = 200, 80, 4


def seconds(job: Callable[[], object], repeats: int = 9) -> float:
    job()
    taken = []
    for _ in range(repeats):
        started = time.process_time()
        job()
        taken.append(time.process_time() - started)
    return float(np.median(taken))


def speeds(search: BitSearch, state: FlipState) -> tuple[float, float]:
    """Seconds to score every candidate: incrementally, and by re-evaluation, whose damages must agree."""
    fast, damages = seconds(lambda: search.estimates(state)), search.estimates(state)[0]
    sample = np.random.default_rng(0).choice(len(damages), SAMPLE, replace=False)
    subject, taken = search.target, 0.0
    for position in sample:
        at, index, bit = search.flip_at(position)
        memory = [words.flipped(index, bit) if k == at else words for k, words in enumerate(state.memory)]
        started = time.process_time()
        errors = subject.errors(subject.run(memory, state.forward).margin)
        taken += time.process_time() - started
        if sum(errors) != damages[position]:
            raise SystemExit(f"Candidate {position}: {sum(errors)} errors, not {damages[position]}.")
    return fast, taken / SAMPLE * len(damages)


def to_chance(subject: FaultTarget, errors: Sequence[ErrorCounts]) -> object:
    accuracies = [subject.accuracy(own) for own in errors]
    reached = (k for k, own in enumerate(accuracies, 1) if own <= subject.constant_guess + NEAR_CHANCE)
    return next(reached, f"over {len(errors)} ({accuracies[-1]:.1%})")


def main() -> None:
    threadpool_limits(1)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", help="the kinds of model; by default, all")
    kinds = parser.parse_args().kinds
    table = read_table(sorted(data_folder().glob(TABLES["drebin215"])))
    parts = split(table)
    test = table.take(parts.test)
    print(
        f"Drebin-215: {len(test):,} distinct held-out rows, int8. Re-evaluation: a sample of {SAMPLE} bits.\n"
    )
    head = ["model", "bits", "one step, ms", "re-evaluating, s", "times faster", "after 5 flips", "target"]
    print_row([*head, "flips to chance: greedy", "look-ahead", f"beam of {BEAM}"], header=True)
    for kind in kinds or TARGETS:
        model = fit(table.take(parts.train), kind)
        subject = fault_target(model.detector(), test.X, test.y, test.names, model.threshold)
        memory = subject.stored("int8")
        search = BitSearch(subject, memory, [at for at, words in enumerate(memory) if words], 7)
        fast, slow = speeds(search, search.start())
        # A damaged model has more rows near its threshold, so fewer can be passed over.
        later = speeds(search, search.run(5).best)
        narrow, wide = (search.run(FLIPS, beam) for beam in (1, BEAM))
        fronts = ([subject.errors(margin) for _, margin in paths.frontier] for paths in (narrow, wide))
        flips = [to_chance(subject, errors) for errors in (narrow.greedy.errors[1:], *fronts)]
        timing = [f"{1000 * fast:,.2f}", f"{slow:,.2f}", f"{slow / fast:,.0f}", f"{later[1] / later[0]:,.0f}"]
        print_row([kind, f"{search.offsets[-1]:,}", *timing, TARGETS.get(kind) or "-", *flips])
