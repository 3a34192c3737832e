"""Run many set-ups. Prints each that fails or is refused, then the totals, and exits with 1 if any failed."""

import argparse
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("KERAS_BACKEND", "torch")

from premises.trial import Totals, run


def main():
    parser = argparse.ArgumentParser(prog="python -m premises", description=__doc__)
    parser.add_argument("seeds", nargs="*", type=int, help="run only these seeds")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=100, help="the number of set-ups")
    parser.add_argument("--jobs", type=int, default=1, help="the number of processes")
    arguments = parser.parse_args()
    seeds = arguments.seeds or range(arguments.first, arguments.first + arguments.count)
    outcomes = []
    # Unlike a multiprocessing.Pool, an executor notices a worker that crashes.
    with ProcessPoolExecutor(arguments.jobs, get_context("spawn")) as pool:
        for outcome in pool.map(run, seeds):
            outcomes.append(outcome)
            title = f"seed {outcome.seed} ({outcome.description})"
            if outcome.failures:
                print(f"FAILED {title}, {len(outcome.failures)} times\n    {outcome.failures[0]}", flush=True)
            elif outcome.refusal:
                kind = "ordinary" if outcome.ordinary else "awkward"
                print(f"refused {kind} {title}\n    {outcome.refusal}", flush=True)
    totals = Totals(outcomes)
    print(totals)
    sys.exit(int(bool(totals.failed)))


if __name__ == "__main__":
    main()
