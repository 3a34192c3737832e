"""Veritas's own robustness search (dtai-veritas 0.3.1), with its time limit counted in CPU time."""

import json
import time
from typing import Any

import numpy as np
import veritas
import xgboost

SECONDS, GAP = 2.0, 0.01


class _CpuTimedSteps:
    """A `veritas.Search` whose `step_for` is not cut short by other work on the machine."""

    def __init__(self, search: Any) -> None:
        self._search = search

    def __getattr__(self, name: str) -> Any:
        return getattr(self._search, name)

    def step_for(self, seconds: float, steps: int) -> None:
        end = time.process_time() + seconds
        while self._search.steps(steps) == veritas.StopReason.NONE and time.process_time() < end:
            pass


class _RobustnessSearch(veritas.VeritasRobustnessSearch):
    def get_search(self, delta: float) -> _CpuTimedSteps:
        return _CpuTimedSteps(super().get_search(delta))

    def get_step_time(self) -> float:
        return (self.max_time - time.process_time() + self.start_time_p) / (self.num_steps - self.i)


def convert(booster: xgboost.Booster, X: np.ndarray) -> Any:
    """The model in Veritas's form, checked on the rows."""
    # Its converter reads leaves from `base_weights`, which the published files do not fill in.
    document = json.loads(booster.save_raw("json"))
    for tree in document["learner"]["gradient_booster"]["model"]["trees"]:
        tree["base_weights"] = tree["split_conditions"]
    filled = xgboost.Booster(model_file=bytearray(json.dumps(document).encode()))
    trees = veritas.get_addtree(filled, silent=True)
    margins = booster.inplace_predict(X, predict_type="margin")
    np.testing.assert_allclose(trees.eval(X).ravel(), margins, atol=1e-3)
    return trees


def search(trees: Any, row: np.ndarray, budget: float) -> tuple[float, np.ndarray]:
    """The largest change that Veritas proves safe, infinite if that is the budget; and its examples."""
    run = _RobustnessSearch(
        row,
        budget,
        trees,
        None,
        max_time=SECONDS,
        search_guard=1e-6,
        stop_condition=lambda lower, upper: lower >= (1 - GAP) * upper,
        silent=True,
    )
    lower = run.search()[1]
    return np.inf if lower >= budget else lower, np.array(run.generated_examples).reshape(-1, len(row))
