"""A neural network's weights, as its own library holds them."""

from collections.abc import Callable, Mapping
from functools import partial
from inspect import unwrap

from redan.core.arrays import Floats
from redan.models.forms import Lowered
from redan.models.graphs.symbolic import matrices_apart
from redan.models.parameters import LibraryParameters


def graph_parameters(
    lower: Callable[[], Lowered], arrays: Callable[[], Mapping[str, Floats]]
) -> LibraryParameters:
    """`lower` is the detector's. Its cache is bypassed, since an audit has no use for this lowered form."""
    return LibraryParameters(arrays=arrays, lower=partial(matrices_apart, unwrap(lower)))
