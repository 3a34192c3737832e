"""Rounding a model's weights to fewer mantissa bits, which erases any data hidden in the low ones."""

from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any

import numpy as np

from redan.core.arrays import Bools, Floats, Matrix
from redan.core.errors import InputError
from redan.core.text import plural
from redan.models.forms import Chain, Forest, Kernel, Layer, Lowered, Lstm
from redan.models.saved import Model
from redan.models.trees import float32_at_most
from redan.training.splits import row_groups

MANTISSA_BITS = 52
# The precisions to try, lowest first. float16 has 10 bits, and float32 has 23.
_PRECISIONS = (10, 12, 14, 16, 20, 23, 28, 36, 44)
# The stored points of a kernel machine are left out: its proofs rest on their exact distances.
_WEIGHT_FIELDS: dict[type, tuple[str, ...]] = {
    Layer: ("weights", "bias"),
    Forest: ("value",),
    Kernel: ("dual",),
    Chain: ("start", "transitions", "emissions"),
    Lstm: ("inputs", "recurrent", "bias", "head"),
}
# Scores may move by this share of their range. Verdicts alone say little if no row is near the threshold.
_SCORE_TOLERANCE = 0.01


@dataclass(frozen=True)
class ScrubResult:
    model: Model
    # How many weights were rounded, and the mantissa bits that are left in each.
    weights: int
    kept: int
    # How many rows there are, and how many of their verdicts changed.
    rows: int
    changed: int
    # The same for the rows that played no part in choosing `kept`.
    unseen: int
    changed_unseen: int

    def paragraphs(self) -> list[str]:
        unseen = f" ({self.changed_unseen:,} of the {self.unseen:,} that did not set the bits to keep)"
        return [
            f"Scrubbed {plural(self.weights, 'weight')}, keeping {self.kept} of {MANTISSA_BITS} fraction "
            f"bits in each. Verdicts changed on {self.changed:,} of {plural(self.rows, 'row')}"
            f"{unseen if self.unseen < self.rows else ''}.",
            "Earlier proofs were about the old weights: audit the new file.",
        ]


def scrub(model: Model, X: Matrix, keep_bits: int | None = None) -> ScrubResult:
    """Round every weight to `keep_bits`: by default, the fewest that change nothing on half of the rows."""
    before = model.lowered.score(X)
    if np.isnan(before).all():
        raise InputError("The model can score none of the rows, so no verdicts can be compared. Fill them.")

    def verdict_changes(old: Floats, new: Floats) -> Bools:
        return ((old > model.threshold) != (new > model.threshold)) | (np.isnan(old) != np.isnan(new))

    def is_harmless(bits: int) -> bool:
        old = before[seen]
        new = _round_weights(model.lowered, bits)[0].score(X[np.flatnonzero(seen)])
        tolerance = _SCORE_TOLERANCE * np.ptp(before[np.isfinite(before)])
        return not (verdict_changes(old, new) | (np.abs(new - old) > tolerance)).any()

    seen = np.zeros(X.shape[0], bool)
    if keep_bits is None:
        # Equal rows stay on one side, or the other half would not be unseen.
        seen = row_groups(X) % 2 == 0
        keep_bits = next(filter(is_harmless, _PRECISIONS), MANTISSA_BITS)
    lowered, weights = _round_weights(model.lowered, keep_bits)
    if not weights:
        raise InputError(f"{model.description} has no weights, only stored rows. Leave --scrub out.")
    changed = verdict_changes(before, lowered.score(X))
    # A hardened model's report speaks of the weights as they were.
    recipe = {name: value for name, value in model.recipe.items() if name != "report"}
    return ScrubResult(
        model=replace(model, lowered=lowered, recipe=recipe | {"kept_bits": keep_bits}),
        weights=weights,
        kept=keep_bits,
        rows=len(seen),
        changed=int(changed.sum()),
        unseen=int((~seen).sum()),
        changed_unseen=int((changed & ~seen).sum()),
    )


def _round_weights(lowered: Lowered, bits: int) -> tuple[Lowered, int]:
    """The model with its weights rounded to `bits` mantissa bits, and how many weights it has."""
    sizes: list[int] = []

    def round_off(values: Floats) -> Floats:
        sizes.append(values.size)
        fraction, exponent = np.frexp(values)
        # Adding 0 clears the sign of a zero, which is one more spare bit.
        return np.ldexp(np.round(np.ldexp(fraction, bits + 1)), exponent - bits - 1) + 0.0

    return _map_weights(lowered, round_off), sum(sizes)


def _map_weights(part: Any, round_off: Callable[[Floats], Floats]) -> Any:
    """A copy of nested dataclasses and tuples, with `round_off` applied to every array of weights."""
    if isinstance(part, tuple):
        return tuple(_map_weights(item, round_off) for item in part)
    if not is_dataclass(part) or isinstance(part, type):
        return part
    new = {field.name: _map_weights(getattr(part, field.name), round_off) for field in fields(part)}
    new |= {name: round_off(new[name]) for name in _WEIGHT_FIELDS.get(type(part), ())}
    if isinstance(part, Layer):
        new |= {"gross": None, "gross_bias": None}
    if isinstance(part, Forest):
        # Thresholds keep what float32 can tell apart. Entries that no row reads are cleared whole.
        leaf = part.feature < 0
        new["threshold"] = np.where(leaf, 0, float32_at_most(part.threshold))
        new["value"] = np.where(leaf, new["value"], 0)
        new["missing_left"] = part.missing_left & ~leaf
        new |= {name: np.where(leaf, -1, new[name]) for name in ("left", "right")}
    return replace(part, **new)
