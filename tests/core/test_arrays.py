"""Helpers on arrays."""

import numpy as np
import pytest

from redan.core.arrays import last_float


@pytest.mark.parametrize("halvings", [1, 3, 8])
def test_bisection_finds_the_last_float_however_many_halvings_share_a_call(halvings):
    limits = np.array([-np.inf, -1e300, -0.1, 0.0, 5e-324, 7.0, np.finfo(float).max])
    found = last_float(lambda cells: cells <= np.resize(limits, len(cells)), len(limits), halvings)
    np.testing.assert_array_equal(found, limits)
