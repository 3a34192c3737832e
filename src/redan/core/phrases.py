"""One edit in words, as an analyst would say it: "hold 2.1 s longer", "send 3 more packets"."""

import math
from collections.abc import Sequence

import numpy as np


def change_in_words(
    name: str, old: float, new: float, *, binary: bool, phrases: Sequence[str], only_falls: bool
) -> str:
    """`phrases` are the rules' `says`. In each, {} is the amount and (s) a plural ending."""
    rises = new > 0 if math.isnan(old) else new > old
    amount = _amount(1 if math.isnan(old) else abs(new - old))
    # A lone phrase is for the increase, unless the column can only decrease.
    index = 0 if rises or (only_falls and len(phrases) == 1) else 1
    if index < len(phrases):
        return phrases[index].replace("(s)", "" if amount == "1" else "s").replace("{}", amount)
    if binary:
        return f"{'add' if rises else 'remove'} {name}"
    return f"{'raise' if rises else 'lower'} {name} by {amount}"


def _amount(change: float) -> str:
    """Six digits, which hides the rounding of a subtraction; whole numbers in full."""
    if change >= 1e5:
        return f"{np.ceil(change):,.0f}" if change < 1e15 else f"{change:.6g}"
    return np.format_float_positional(change, 6, fractional=False, trim="-")
