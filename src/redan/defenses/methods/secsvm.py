"""Sec-SVM: a linear SVM whose weights are bounded, so that no single edit moves the score far.

After "Yes, Machine Learning Can Be More Secure! A Case Study on Android Malware Detection".
"""

import numpy as np

from redan.core.arrays import Floats
from redan.defenses.bits import Bits
from redan.defenses.task import Fit, Method, Task
from redan.models.forms import Layer, Linear

COLUMNS = 2**20
# The weight of the loss against the squared length of the weights.
C = 0.1
# The hinge is made quadratic over this width (the Huber hinge), so that L-BFGS-B can minimise it.
SMOOTHING = 0.1


def fit(task: Task, bound: float) -> Fit:
    """Train with every weight between -`bound` and `bound`."""
    from scipy.optimize import Bounds, minimize

    bits = Bits.of(task, COLUMNS).against(task.threat, task.budgets[-1])
    penalty = C * task.detection_weights
    X = bits.X.astype(float)
    sign = 2.0 * bits.y - 1

    def loss(values: Floats) -> tuple[float, Floats]:
        """The objective and its gradient. The last value is the bias."""
        weights = values[:-1]
        hinge = np.maximum(1 - sign * (X @ weights + values[-1]), 0)
        slope = np.minimum(hinge / SMOOTHING, 1)
        total = np.square(weights).sum() / 2 + penalty @ (slope * (hinge - slope * SMOOTHING / 2))
        pull = penalty * sign * slope
        return total, np.append(weights - X.T @ pull, -pull.sum())

    low, high = bits.limits(bound)
    limits = Bounds(np.append(low, -np.inf), np.append(high, np.inf))
    start = np.zeros(len(low) + 1)
    best = minimize(loss, start, jac=True, method="L-BFGS-B", bounds=limits, options={"maxiter": 300}).x
    # Float32 values, so that an export can hold them exactly.
    best = best.astype(np.float32).astype(float)
    return Fit(bits.widened(Linear(Layer(best[:-1, None], best[-1:]))))


METHODS = [
    Method(
        "sec-svm",
        "Sec-SVM",
        fit,
        settings=({"bound": 0.1}, {"bound": 0.25}, {"bound": 0.5}),
        suits=("binary",),
        competes=("binary",),
    )
]
