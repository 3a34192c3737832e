"""The fractional knapsack: an upper bound on what any affordable set of flips gains."""

from redan.core.arrays import Floats
from redan.search.flips.hooks import compiled

# The factor by which callers widen the result, to allow for rounding in its sums.
ROUND_UP = 1 + 1e-9
# The selection sort stops here, and all the budget that is left is valued at the best remaining rate.
_MAX_PICKS = 24


@compiled
def fractional_knapsack(gain: Floats, price: Floats, count: int, budget: float) -> float:
    """At least the most that `budget` buys of the first `count` items. It overwrites those in both arrays."""
    total = 0.0
    for pick in range(count):
        best = pick
        for k in range(pick + 1, count):
            if gain[k] * price[best] > gain[best] * price[k]:
                best = k
        if price[best] > budget or (pick >= _MAX_PICKS and price[best] > 0):
            return total + min(gain[best] * budget / price[best], gain[pick:count].sum())
        total += gain[best]
        budget -= price[best]
        gain[best], price[best] = gain[pick], price[pick]
    return total
