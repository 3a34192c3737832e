"""Lowered forms: models as plain arrays, so that each algorithm is written once per form.

The field names of these classes are the format of `.redan` files (see `storage`).
"""

from redan.models.forms.argmax import Argmax
from redan.models.forms.base import Form, Lowered
from redan.models.forms.blend import Blend
from redan.models.forms.dense import Dense, Layer
from redan.models.forms.forest import Forest
from redan.models.forms.hmm import Chain, Hmm
from redan.models.forms.kernel import Kernel, Likeness
from redan.models.forms.linear import Linear
from redan.models.forms.linear_forest import LinearForest
from redan.models.forms.link import DOUBLE, SINGLE, Link, Step
from redan.models.forms.lstm import Lstm
from redan.models.forms.neighbours import Neighbours
from redan.models.forms.pool import Pool
from redan.models.forms.preprocessed import Argument, Preprocessed, Stage

__all__ = [
    "DOUBLE",
    "SINGLE",
    "Argmax",
    "Argument",
    "Blend",
    "Chain",
    "Dense",
    "Forest",
    "Form",
    "Hmm",
    "Kernel",
    "Layer",
    "Likeness",
    "Linear",
    "LinearForest",
    "Link",
    "Lowered",
    "Lstm",
    "Neighbours",
    "Pool",
    "Preprocessed",
    "Stage",
    "Step",
]
