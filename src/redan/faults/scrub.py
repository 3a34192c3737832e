"""Clearing the low bits of a model's weights, and with them whatever they might hide."""

from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any

import numpy as np

from redan.core.arrays import Floats, Matrix
from redan.core.errors import InputError
from redan.models.forms import Chain, Forest, Kernel, Layer, Lowered, Lstm
from redan.models.saved import Model
from redan.models.trees import float32_at_most
from redan.training.splits import row_groups

# Bits of a float64's fraction, and how many of them to try keeping. 10 is as many as float16 has.
FRACTION = 52
KEPT = (10, 12, 14, 16, 20, 23, 28, 36, 44)
# The stored points of a kernel machine are left out: its proofs rest on their exact distances.
_WEIGHTS: dict[type, tuple[str, ...]] = {
    Layer: ("weights", "bias"),
    Forest: ("value",),
    Kernel: ("dual",),
    Chain: ("start", "transitions", "emissions"),
    Lstm: ("inputs", "recurrent", "bias", "head"),
}
# Scores may move by this share of their spread. It guards against rows that all lie far from the threshold.
_DRIFT = 0.01


@dataclass(frozen=True)
class Scrubbed:
    model: Model
    weights: int
    # Bits of each weight's fraction that are left.
    kept: int
    rows: int
    changed: int
    # The rows that played no part in choosing `kept`, and the verdicts that changed among them.
    unseen: int
    changed_unseen: int


def scrub(model: Model, X: Matrix, kept: int | None = None) -> Scrubbed:
    """Round every weight to `kept` bits of fraction: by default, the fewest that spare half of the rows."""
    if kept is not None and not 0 <= kept <= FRACTION:
        raise InputError(f"A weight cannot keep {kept} bits. Give a number from 0 to {FRACTION}.")
    before, seen = model.lowered.score(X), np.zeros(X.shape[0], bool)
    if np.isnan(before).all():
        raise InputError("The model can score none of the rows, so no verdicts can be compared. Fill them.")

    def changed(old: Floats, new: Floats) -> Any:
        return ((old > model.threshold) != (new > model.threshold)) | (np.isnan(old) != np.isnan(new))

    def spares(bits: int) -> bool:
        old, new = before[seen], _rounded(model.lowered, bits)[0].score(X[np.flatnonzero(seen)])
        known = before[np.isfinite(before)]
        return not (changed(old, new) | (np.abs(new - old) > _DRIFT * np.ptp(known))).any()

    if kept is None:
        # Equal rows stay on one side, or the other half would not be unseen.
        seen = row_groups(X) % 2 == 0
        kept = next(filter(spares, KEPT), FRACTION)
    lowered, weights = _rounded(model.lowered, kept)
    if not weights:
        raise InputError(f"{model.description} has no weights, only stored rows. Leave --scrub out.")
    moved = changed(before, lowered.score(X))
    # A hardened model's report speaks of the weights as they were.
    recipe = {name: value for name, value in model.recipe.items() if name != "report"} | {"kept_bits": kept}
    counts = (int(marks.sum()) for marks in (moved, ~seen, moved & ~seen))
    return Scrubbed(replace(model, lowered=lowered, recipe=recipe), weights, kept, len(seen), *counts)


def _rounded(lowered: Lowered, kept: int) -> tuple[Lowered, int]:
    sizes: list[int] = []

    def round_off(values: Floats) -> Floats:
        sizes.append(values.size)
        fraction, exponent = np.frexp(values)
        # Adding 0 clears the sign of a zero, which is one more spare bit.
        return np.ldexp(np.round(np.ldexp(fraction, kept + 1)), exponent - kept - 1) + 0.0

    return _rebuilt(lowered, round_off), sum(sizes)


def _rebuilt(part: Any, round_off: Callable[[Floats], Floats]) -> Any:
    if isinstance(part, tuple):
        return tuple(_rebuilt(item, round_off) for item in part)
    if not is_dataclass(part) or isinstance(part, type):
        return part
    new = {field.name: _rebuilt(getattr(part, field.name), round_off) for field in fields(part)}
    new |= {name: round_off(new[name]) for name in _WEIGHTS.get(type(part), ())}
    if isinstance(part, Layer):
        new |= {"gross": None, "gross_bias": None}
    if isinstance(part, Forest):
        # Thresholds keep what float32 can tell apart. Cells that no row reads are cleared whole.
        leaf = part.feature < 0
        new["threshold"] = np.where(leaf, 0, float32_at_most(part.threshold))
        new["value"], new["missing_left"] = np.where(leaf, new["value"], 0), part.missing_left & ~leaf
        new |= {name: np.where(leaf, -1, new[name]) for name in ("left", "right")}
    return replace(part, **new)
