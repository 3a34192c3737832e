"""The private names of PyTorch, Keras, LightGBM and onnxruntime still mean what Redan takes them to."""

from types import SimpleNamespace

import keras
import lightgbm
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper

from redan.models.detector import NotLowerable
from redan.models.libraries.keras import _compat as keras_names
from redan.models.libraries.lightgbm import _compat as lightgbm_names
from redan.models.libraries.onnx import _compat as onnx_names
from redan.models.libraries.torch import _compat as torch_names

pytestmark = pytest.mark.filterwarnings("ignore")


def test_an_aten_call_gets_its_name_and_its_default_arguments():
    assert torch_names.aten_call(torch.ops.aten.add.Tensor, ("a", "b"), {}) == ("add", ["a", "b", 1])
    assert torch_names.aten_call(torch.ops.aten.add.Tensor, ("a", "b"), {"alpha": 2})[1] == ["a", "b", 2]
    assert torch_names.aten_call(max, (1, 2), {}) is None


def test_a_compiled_module_gives_its_original():
    module = torch.nn.Linear(2, 1)
    assert torch_names.original_module(torch.compile(module, backend="eager")) is module
    assert torch_names.original_module(module) is module


@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
def test_hooks_are_seen(register):
    module = torch.nn.Linear(2, 1)
    assert not torch_names.has_hooks(module)
    getattr(module, register)(lambda *_: None)
    assert torch_names.has_hooks(module)


@pytest.mark.parametrize("training", [False, True])
def test_a_keras_layer_that_is_called_in_training_mode_is_seen(training):
    layer = keras.layers.Dropout(0.5)
    layer(keras.Input((2,)), training=training)
    assert keras_names.is_called_in_training_mode(layer) == training


def test_a_keras_layer_without_the_private_name_is_not_lowered():
    with pytest.raises(NotLowerable, match="version of Keras"):
        keras_names.is_called_in_training_mode(SimpleNamespace())


def test_what_keras_defines_is_told_from_what_a_user_does():
    class Dense(keras.layers.Dense):
        pass

    rows = keras.Input((2,))
    total = keras.Model(rows, rows + rows).operations[-1]
    assert keras_names.is_built_in(keras.layers.Dense)
    assert keras_names.is_built_in(keras.activations.relu)
    assert not keras_names.is_built_in(Dense)
    assert keras_names.is_plain_operation(total)
    assert not keras_names.is_plain_operation(keras.layers.Add())


def test_a_saved_lightgbm_model_has_its_text_and_its_fitting_state():
    model = lightgbm.LGBMClassifier(n_estimators=1, n_jobs=1, verbose=-1).fit(np.eye(4), [0, 1, 0, 1])
    assert model.booster_.__getstate__()[lightgbm_names.MODEL_TEXT].startswith("tree")
    assert set(lightgbm_names.FITTING_STATE) <= set(vars(model))


def test_a_session_says_what_it_was_made_from(tmp_path):
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "relu", [x], [y])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)
    content, path = model.SerializeToString(), tmp_path / "model.onnx"
    path.write_bytes(content)
    assert onnx_names.model_source(onnxruntime.InferenceSession(content)) == content
    assert onnx_names.model_source(onnxruntime.InferenceSession(path)) == path
    assert onnx_names.model_source(SimpleNamespace()) is None
