"""A function names no columns, so it gets the caller's frame as it is wherever that matters."""

import numpy as np
import pandas as pd
import pytest

from redan.api.arguments import model_options
from redan.data import Labels, table_from
from redan.models.detector import Options
from redan.models.inputs import open_inputs

ROWS = np.arange(300)
FRAME = pd.DataFrame(
    {"sha256": [f"{row:064x}" for row in ROWS], "dst_port": ROWS, "a": ROWS % 2, "b": ROWS % 3}
)
WHOLE = ("sha256=", "dst_port", "a", "b")


def opened(function):
    return open_inputs(
        function, table_from(FRAME, ROWS % 2), model_options(FRAME, Labels(), Options(), False, 1)
    )


@pytest.mark.parametrize(
    ("function", "names"),
    [
        (lambda frame: frame.iloc[:, 1] / 300, WHOLE),
        (lambda frame: frame["dst_port"] / 300, WHOLE),
        (lambda frame: frame["b"] / 2, ("a", "b")),
    ],
)
def test_scores_are_those_on_the_callers_frame(function, names):
    aligned = opened(function)
    assert aligned.table.names == names
    np.testing.assert_array_equal(aligned.detector.score(aligned.table.X), function(FRAME))


def test_a_function_of_the_features_alone_gets_those():
    aligned = opened(lambda frame: frame.to_numpy() @ [0.5, 0.25])
    np.testing.assert_array_equal(aligned.detector.score(aligned.table.X), FRAME["a"] / 2 + FRAME["b"] / 4)
