"""The Stackelberg game of "MTDeep": the defender commits to a mix of models, and the attacker knows it."""

import numpy as np

from redan.core.arrays import Floats


def commit(reward: Floats, gain: Floats) -> tuple[Floats, float]:
    """The defender's best mix of rows, and its value, when the attacker takes the column of most gain.

    `reward` is the defender's and `gain` the attacker's. One linear program for each column finds the best
    mix that leaves that column a best response, so ties favour the defender.
    """
    from scipy.optimize import linprog

    rows, columns = reward.shape
    solved = [
        linprog(
            -reward[:, j],
            A_ub=(gain - gain[:, [j]]).T,
            b_ub=np.zeros(columns),
            A_eq=np.ones((1, rows)),
            b_eq=[1],
        )
        for j in range(columns)
    ]
    best = min((each for each in solved if each.success), key=lambda each: each.fun)
    return np.maximum(best.x, 0), -float(best.fun)


def strategy(clean: Floats, attacked: Floats, alpha: float) -> tuple[Floats, float]:
    """The mix of models that is most accurate when the share `alpha` of queries is the attacker's.

    `clean` is each model's accuracy, and `attacked` that of each model under each attack.
    """
    return commit((1 - alpha) * clean[:, None] + alpha * attacked, -attacked)
