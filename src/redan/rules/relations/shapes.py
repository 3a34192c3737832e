"""The small expressions that feature engineering builds from two to four columns."""

from collections.abc import Callable
from functools import cache
from itertools import combinations, permutations
from typing import Literal, NamedTuple

import numpy as np

from redan.core.arrays import Floats, Ints

Operands = Literal["one", "pair", "ordered pair", "pair and third", "triple", "two pairs"]
# There are many ways to choose two pairs, so only the first variables of a list take part.
_MOST_IN_TWO_PAIRS = 7


class Shape(NamedTuple):
    """An expression, as a formula with a {} for each operand and as a function of them."""

    template: str
    evaluate: Callable[..., Floats]
    operands: Operands


SINGLE = Shape("{}", lambda a: a, "one")
# Simplest first. A share a / (a + b) and a difference of logarithms are monotone in a / b.
COMPOUND = (
    Shape("{} + {}", lambda a, b: a + b, "pair"),
    Shape("{} - {}", lambda a, b: a - b, "pair"),
    Shape("{} * {}", lambda a, b: a * b, "pair"),
    Shape("{} / {}", lambda a, b: a / b, "ordered pair"),
    Shape("{} / ({} + 1)", lambda a, b: a / (b + 1), "ordered pair"),
    Shape("({} + 1) / ({} + 1)", lambda a, b: (a + 1) / (b + 1), "ordered pair"),
    Shape("{} / max({}, 1)", lambda a, b: a / np.maximum(b, 1), "ordered pair"),
    Shape("{} / ({} + 0.001)", lambda a, b: a / (b + 0.001), "ordered pair"),
    Shape("{0} / ({0} + {1} + 1)", lambda a, b: a / (a + b + 1), "ordered pair"),
    Shape("({0} - {1}) / ({0} + {1} + 1)", lambda a, b: (a - b) / (a + b + 1), "pair"),
    Shape("abs({} - {})", lambda a, b: np.abs(a - b), "pair"),
    Shape("min({}, {})", np.minimum, "pair"),
    Shape("max({}, {})", np.maximum, "pair"),
    Shape("log1p({}) * log1p({})", lambda a, b: np.log1p(a) * np.log1p(b), "pair"),
    Shape("({} + {}) / {}", lambda a, b, c: (a + b) / c, "pair and third"),
    Shape("({} + {}) / ({} + 1)", lambda a, b, c: (a + b) / (c + 1), "pair and third"),
    Shape("{2} / ({0} + {1} + 1)", lambda a, b, c: c / (a + b + 1), "pair and third"),
    Shape("{} * {} / {}", lambda a, b, c: a * b / c, "pair and third"),
    Shape("{} + {} + {}", lambda a, b, c: a + b + c, "triple"),
    Shape("({} + {}) / ({} + {})", lambda a, b, c, d: (a + b) / (c + d), "two pairs"),
)


@cache
def operand_choices(operands: Operands, count: int) -> Ints:
    """Every way to choose such operands from `count` variables, one to a row."""
    every = range(count)
    ways: list[tuple[int, ...]]
    match operands:
        case "one":
            ways = list(combinations(every, 1))
        case "pair":
            ways = list(combinations(every, 2))
        case "triple":
            ways = list(combinations(every, 3))
        case "ordered pair":
            ways = list(permutations(every, 2))
        case "pair and third":
            ways = [(*pair, third) for pair in combinations(every, 2) for third in every if third not in pair]
        case "two pairs":
            pairs = combinations(every[:_MOST_IN_TWO_PAIRS], 2)
            ways = [above + below for above, below in permutations(pairs, 2) if not {*above} & {*below}]
    return np.array(ways, np.int64)
