"""The small expressions of feature engineering that a column may be a monotone function of."""

from collections.abc import Callable
from functools import cache
from typing import Literal, NamedTuple

import numpy as np

from redan.core.arrays import Floats, Ints

Operands = Literal["one", "pair", "ordered pair", "pair and third", "triple", "two pairs"]
# There are many ways to choose two pairs, so only the first variables of a list take part.
_MOST_IN_TWO_PAIRS = 7


class Shape(NamedTuple):
    """A small expression of feature engineering: a formula with a {} for each operand, and its function."""

    template: str
    evaluate: Callable[..., Floats]
    operands: Operands


SINGLE = Shape("{}", lambda a: a, "one")
DISTANCE = Shape("abs({} - {})", lambda a, b: np.abs(a - b), "pair")
# The first few shapes are the four operations of arithmetic.
PLAIN_SHAPES = 4
# Each shape but DISTANCE must move one way with each operand, where none is negative.
# Simplest first. A share a / (a + b) and a difference of logarithms are monotone in a / b.
COMPOUND = (
    Shape("{} + {}", lambda a, b: a + b, "pair"),
    Shape("{} - {}", lambda a, b: a - b, "pair"),
    Shape("{} * {}", lambda a, b: a * b, "pair"),
    Shape("{} / {}", lambda a, b: a / b, "ordered pair"),
    Shape("{} / ({} + 1)", lambda a, b: a / (b + 1), "ordered pair"),
    Shape("({} + 1) / ({} + 1)", lambda a, b: (a + 1) / (b + 1), "ordered pair"),
    Shape("{} / max({}, 1)", lambda a, b: a / np.maximum(b, 1), "ordered pair"),
    Shape("{} / max({} - 1, 1)", lambda a, b: a / np.maximum(b - 1, 1), "ordered pair"),
    Shape("{} / ({} + 1e-6)", lambda a, b: a / (b + 1e-6), "ordered pair"),
    Shape("{} / ({} + 0.001)", lambda a, b: a / (b + 0.001), "ordered pair"),
    Shape("{0} / ({0} + {1} + 1)", lambda a, b: a / (a + b + 1), "ordered pair"),
    Shape("({0} - {1}) / ({0} + {1} + 1)", lambda a, b: (a - b) / (a + b + 1), "pair"),
    DISTANCE,
    Shape("min({}, {})", np.minimum, "pair"),
    Shape("max({}, {})", np.maximum, "pair"),
    Shape("{0} * {0} + {1} * {1}", lambda a, b: a * a + b * b, "pair"),
    Shape("log1p({}) * log1p({})", lambda a, b: np.log1p(a) * np.log1p(b), "pair"),
    Shape("({} + {}) / {}", lambda a, b, c: (a + b) / c, "pair and third"),
    Shape("({} + {}) / ({} + 1)", lambda a, b, c: (a + b) / (c + 1), "pair and third"),
    Shape("{2} / ({0} + {1} + 1)", lambda a, b, c: c / (a + b + 1), "pair and third"),
    Shape("{2} / ({0} + {1} - 1)", lambda a, b, c: c / (a + b - 1), "pair and third"),
    Shape("{} * {} / {}", lambda a, b, c: a * b / c, "pair and third"),
    Shape("{} + {} + {}", lambda a, b, c: a + b + c, "triple"),
    Shape("({} + {}) / ({} + {})", lambda a, b, c, d: (a + b) / (c + d), "two pairs"),
)


@cache
def operand_choices(operands: Operands, count: int) -> Ints:
    """Every way to choose such operands from `count` variables, one to a column."""
    if operands == "two pairs":
        a, b, c, d = ways = np.indices([min(count, _MOST_IN_TWO_PAIRS)] * 4)
        return ways[:, (a < b) & (c < d) & (a != c) & (a != d) & (b != c) & (b != d)]
    if operands in ("triple", "pair and third"):
        a, b, c = ways = np.indices([count] * 3)
        return ways[:, (a < b) & (b < c if operands == "triple" else (a != c) & (b != c))]
    if operands == "one":
        return np.arange(count)[None]
    a, b = ways = np.indices([count] * 2)
    return ways[:, a < b if operands == "pair" else a != b]
