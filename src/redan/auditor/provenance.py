"""What identifies an audit's inputs: digests of its model, data and rules, and the libraries' versions."""

import hashlib
import json
import sys
from functools import cache
from importlib.metadata import version

import numpy as np

from redan.auditor.baseline import BaselineScores
from redan.data import digest
from redan.models.inputs import AlignedModel
from redan.models.libraries import libraries
from redan.report.records import Digests
from redan.rules.schema import Rules

# The libraries whose versions every result records, beside the model's own.
_LIBRARIES = ("numpy", "scipy", "numba", "polars")
# The first rows of a table, which with its size identify it whichever columns a model reads.
SOURCE_ROWS = 100


def digests(aligned: AlignedModel, baseline: BaselineScores, rules: Rules) -> Digests:
    """The last three let models that read other columns of one table be compared."""

    def of_json(value: object) -> str:
        return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()

    full = aligned.full_table
    first = full.first_chunk()
    head = first.take(np.arange(min(len(first), SOURCE_ROWS)))
    return {
        "model": aligned.detector.digest or baseline.digest(),
        "data": digest(aligned.table),
        "columns": of_json(aligned.table.names),
        "source": of_json([digest(head), full.counts]),
        "rules": of_json(rules.model_dump(exclude={"budget"})),
    }


def reading_key(reading: AlignedModel) -> list[object]:
    """How the model was read, so that one reading's journal is never taken for another's."""
    options = reading.options
    choices: list[object] = [options.zeros, options.rounds, options.precision, options.unset]
    choices += [options.objective, options.base_score]
    types = sorted(map(str, set(options.data.dtypes.values())))
    return [_own_version(), *choices, options.malicious, options.benign, types, reading.detector.notes]


def versions() -> dict[str, str]:
    names = [name for name in (*_LIBRARIES, *libraries()) if name in sys.modules]
    loaded = {name: str(getattr(sys.modules[name], "__version__", "unknown")) for name in names}
    return {"redan": _own_version(), "python": sys.version.split()[0]} | loaded


@cache
def _own_version() -> str:
    return version("redan")
