"""TabularBench's MOEVA on the flows that audit_flows.py hands over. Runs in TabularBench's own environment.

MOEVA searches the four free quantities only, within the budget, and the model's wrapper derives the other
columns. So every flow that it tries is valid, which spares it its hardest objective.
"""

import sys
import time
from pathlib import Path

import numpy as np
from tabularbench.attacks.moeva.moeva import Moeva2
from tabularbench.constraints.constraints import Constraints


def derive(free: np.ndarray) -> np.ndarray:
    seconds, packets, sent, received = free.astype(float).T
    total = sent + received
    return np.stack(
        [seconds, packets, sent, received, total, total / seconds, packets / seconds, total / packets], 1
    )


def main() -> None:
    folder = Path(sys.argv[1])
    given = np.load(folder / "given.npz")
    if (folder / "model.json").exists():
        from xgboost import Booster

        score = Booster({"nthread": 1}, model_file=folder / "model.json").inplace_predict
    else:
        layers = [(given[f"weights{k}"], given[f"bias{k}"]) for k in range(3)]

        def score(rows: np.ndarray) -> np.ndarray:
            for weights, bias in layers:
                margin = rows @ weights + bias
                rows = np.maximum(margin, 0)
            return 0.5 + 0.5 * np.tanh(margin[:, 0] / 2)

    def classify(free: np.ndarray) -> np.ndarray:
        scores = score(derive(free))
        return np.stack([1 - scores, scores], axis=1)

    prices, types = given["prices"], np.array(["real", "int", "int", "int"])
    attack = Moeva2(classify, None, "inf", lambda rows: rows * prices, seed=0, n_jobs=1)
    found, seconds = [], []
    # The first call also builds the reference directions, so it is made twice and timed once.
    for row in [given["rows"][0], *given["rows"]]:
        attack.constraints = Constraints(types, np.ones(4, bool), row, row + given["budget"] / prices, [])
        start = time.process_time()
        found.append(attack.generate(row[None], np.array([1]))[0])
        seconds.append(time.process_time() - start)
    np.savez(folder / "found.npz", found=np.array(found[1:]), seconds=sum(seconds[1:]))


if __name__ == "__main__":
    main()
