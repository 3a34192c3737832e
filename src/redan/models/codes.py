"""Columns of codes, which embeddings look up and CatBoost hashes. A form holds for valid codes only."""

from collections.abc import Iterable

import numpy as np

from redan.core.arrays import Ints, Matrix, take_columns, to_dense
from redan.models.detector import NotLowerable
from redan.models.forms import Dense, Form, activations
from redan.models.forms.composite import simple_forms
from redan.rules.threat import Threat

# The numbers whose CatBoost hashes are looked up: from -1 to the last port. Any other may share a known hash.
HASHED = range(-1, 2**16)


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


def require_known_hashes(columns: Ints, threat: Threat, chunks: Iterable[Matrix]) -> None:
    """Decline the form if one of these hashed columns has, or may be given, a number outside `HASHED`."""
    least, most = HASHED[0], HASHED[-1]
    is_bounded = threat.free & (
        threat.binary | threat.integer & (threat.low >= least) & (threat.high <= most)
    )
    is_known = (is_bounded | ~threat.movable)[columns]
    for X in chunks if len(columns) else ():
        cells = to_dense(take_columns(X, columns))
        is_known &= (np.isin(cells, HASHED) | np.isnan(cells)).all(axis=0)
    for column in columns[~is_known]:
        raise NotLowerable(
            f"it hashes {threat.names[column]!r} as a category, which Redan follows for whole numbers from "
            f"{least} to {most}. Give the column as text, or keep the data among those numbers and either "
            "freeze the column or give it `integer = true`, `min` and `max`"
        )
