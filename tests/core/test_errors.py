import pytest

from redan.core.errors import InputError, require


def test_the_install_command_can_be_pasted_into_any_shell():
    with pytest.raises(InputError, match=r"pip install 'redan\[onnx\]'$"):
        require("no_such_module", "An ONNX model", "redan[onnx]")
