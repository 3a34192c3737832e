"""Columns of category codes, which a network's embeddings look up. Its form holds for valid codes only."""

import numpy as np

from redan.core.arrays import Ints
from redan.models.detector import NotLowerable
from redan.models.forms import Dense, Form, activations
from redan.models.forms.composite import simple_forms
from redan.rules.threat import Threat


def last_codes(form: Form) -> Ints:
    """For each column, the highest code that an embedding of it knows; -1 if none reads it."""
    last = np.full(form.width, -1)
    for part in simple_forms(form):
        if isinstance(part, Dense):
            # A "code" unit is |cell - k|, for each code k.
            first = part.layers[0]
            units = np.flatnonzero(first.kinds == activations.CODE)
            np.maximum.at(
                last, np.abs(first.weights[:, units]).argmax(axis=0), -first.bias[units].astype(int)
            )
    return last


def require_valid_codes(form: Form, threat: Threat) -> None:
    """Decline the form if the rules let an embedded column take a value that is no code."""
    last = last_codes(form)
    holds_codes = threat.binary | (threat.integer & (threat.low >= 0) & (threat.high <= last))
    for column in np.flatnonzero((last >= 0) & ~threat.frozen & ~holds_codes):
        raise NotLowerable(
            f"it looks {threat.names[column]!r} up in an embedding, so the rules must freeze that column, "
            f"or give it `integer = true`, `min = 0` and `max = {last[column]}`"
        )
