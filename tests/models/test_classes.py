import numpy as np
import pytest

from redan.core.errors import InputError
from redan.models.classes import malicious_classes
from redan.models.detector import Options


@pytest.mark.parametrize(
    ("labels", "options", "expected"),
    [
        ([0, 1], {}, [0, 1]),
        (np.array([-1.0, 1.0]), {}, [0, 1]),
        ([False, True], {}, [0, 1]),
        ([b"B", b"S"], {}, [0, 1]),
        (["attack", "normal"], {}, [1, 0]),
        (["dos", "normal", "probe"], {"malicious": ("DoS",)}, [1, 0, 1]),
        (["Bot", " BENIGN", "DDoS"], {}, [1, 0, 1]),
        ([0, 1], {"malicious": ("S",), "benign": ("B",)}, [0, 1]),
        ([0, 1], {"malicious": ("0",)}, [1, 0]),
        (["x", "y", "z"], {"benign": ("y",), "malicious": ("x",)}, [1, 0, 1]),
        ([0, 1, 2], {"benign": ("0", "2.0")}, [0, 1, 0]),
    ],
)
def test_flagged_classes(labels, options, expected):
    assert malicious_classes(labels, Options(**options)).tolist() == expected


@pytest.mark.parametrize(
    ("labels", "options"),
    [
        ([1, 2], {}),
        ([0, 1, 2], {}),
        (["cat", "dog"], {}),
        ([1], {}),
        ([0, 1], {"malicious": ("0", "1")}),
        ([0, 1], {"malicious": ("2",), "benign": ("1",)}),
    ],
)
def test_unclear_classes_are_listed(labels, options):
    with pytest.raises(InputError, match=f"'{labels[-1]}'"):
        malicious_classes(labels, Options(**options))
