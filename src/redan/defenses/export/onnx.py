"""A model as an ONNX graph: `rows` in, `score` and `flagged` out. It computes in double precision."""

import json
from collections.abc import Callable
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import ArrayLike
from onnx import NodeProto, TensorProto, helper, numpy_helper

from redan.core.arrays import Bools, Floats
from redan.defenses.export.trees import plain_trees
from redan.models.forms import Dense, Forest, Layer, Linear, Lowered
from redan.models.saved import Model

_ACTIVATIONS = {"relu": "Relu", "tanh": "Tanh", "sigmoid": "Sigmoid"}


class _GraphBuilder:
    """The nodes and constants of a graph, as it is built."""

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []

    def add(self, operation: str, *inputs: ArrayLike, output: str = "", **attributes: Any) -> str:
        """Append a node and name its output. An input that is not a name becomes a constant."""
        names = []
        for value in inputs:
            if isinstance(value, str):
                names.append(value)
            else:
                names.append(f"c{len(self.constants)}")
                self.constants.append(numpy_helper.from_array(np.asarray(value), names[-1]))
        output = output or f"v{len(self.nodes)}"
        self.nodes.append(helper.make_node(operation, names, [output], **attributes))
        return output


def file_bytes(model: Model, zero_one: Bools) -> bytes:
    """The file's bytes. The model's link is one sigmoid, whose shift puts the threshold at margin 0."""
    lowered, form = model.lowered, model.lowered.form
    (sigmoid,) = lowered.link.steps
    graph = _GraphBuilder()
    # Float32 holds 0/1 cells exactly, and is what most callers have.
    cell = TensorProto.FLOAT if zero_one.all() else TensorProto.DOUBLE
    rows = graph.add("Cast", "rows", to=TensorProto.DOUBLE)
    if isinstance(form, Forest):
        margin = _forest(graph, rows, lowered, zero_one, form.bias + sigmoid.shift)
    else:
        margin = graph.add("Add", _layers(graph, rows, lowered), sigmoid.shift)
    graph.add("Sigmoid", margin, output="score")
    graph.add("Greater", margin, 0.0, output="flagged")
    body = helper.make_graph(
        graph.nodes,
        "detector",
        [helper.make_tensor_value_info("rows", cell, ["rows", form.width])],
        [
            helper.make_tensor_value_info("score", TensorProto.DOUBLE, ["rows", 1]),
            helper.make_tensor_value_info("flagged", TensorProto.BOOL, ["rows", 1]),
        ],
        graph.constants,
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 3)]
    document = helper.make_model(body, opset_imports=opsets, ir_version=8, producer_name="redan")
    names = {} if model.names is None else {"feature_names": json.dumps(model.names)}
    helper.set_model_props(document, {"threshold": str(model.threshold), **names, **model.metadata})
    return document.SerializeToString()


def _layers(graph: _GraphBuilder, rows: str, lowered: Lowered) -> str:
    """Add a linear model or a network, over only the columns that have weights. Returns its margin."""
    form = lowered.form
    assert isinstance(form, Linear | Dense)
    first, *rest = (form.layer,) if isinstance(form, Linear) else form.layers
    read = np.flatnonzero(first.weights.any(axis=1))
    if len(read) < form.width:
        rows = graph.add("Gather", rows, read, axis=1)
    rows = graph.add("Where", graph.add("IsNaN", rows), np.asarray(lowered.fill)[read], rows)
    for layer in (Layer(first.weights[read], first.bias, first.activation), *rest):
        rows = graph.add("Add", graph.add("MatMul", rows, layer.weights), layer.bias)
        if layer.activation != "identity":
            rows = graph.add(_ACTIVATIONS[str(layer.activation)], rows)
    if isinstance(form, Linear) and len(first.bias) > 1:
        rows = graph.add("ReduceMax", rows, axes=[1])
    return rows


def _forest(graph: _GraphBuilder, rows: str, lowered: Lowered, zero_one: Bools, shift: float) -> str:
    """Add a sum of trees and `shift`. Returns its margin."""
    trees = plain_trees(lowered, zero_one)
    feature, threshold, missing_left, left, right, value = (
        np.concatenate(part) for part in zip(*trees, strict=True)
    )
    tree = np.repeat(np.arange(len(trees)), [len(tree.left) for tree in trees])
    node = np.concatenate([np.arange(len(tree.left)) for tree in trees])
    leaf = left < 0
    total = graph.add(
        "TreeEnsembleRegressor",
        rows,
        domain="ai.onnx.ml",
        n_targets=1,
        base_values_as_tensor=numpy_helper.from_array(np.array([shift])),
        nodes_treeids=tree.tolist(),
        nodes_nodeids=node.tolist(),
        nodes_featureids=feature.tolist(),
        nodes_modes=np.where(leaf, "LEAF", "BRANCH_LEQ").tolist(),
        nodes_values_as_tensor=numpy_helper.from_array(threshold),
        nodes_missing_value_tracks_true=missing_left.astype(int).tolist(),
        nodes_truenodeids=np.maximum(left, 0).tolist(),
        nodes_falsenodeids=np.maximum(right, 0).tolist(),
        target_treeids=tree[leaf].tolist(),
        target_nodeids=node[leaf].tolist(),
        target_ids=[0] * int(leaf.sum()),
        target_weights_as_tensor=numpy_helper.from_array(value[leaf]),
    )
    return graph.add("Cast", total, to=TensorProto.DOUBLE)


def runner(data: bytes) -> Callable[[Floats], tuple[Floats, Bools]]:
    """Scores and verdicts as ONNX Runtime gives them for this file."""
    session = onnxruntime.InferenceSession(data, providers=["CPUExecutionProvider"])
    cell = np.float32 if session.get_inputs()[0].type == "tensor(float)" else np.float64

    def run(rows: Floats) -> tuple[Floats, Bools]:
        scores, flagged = session.run(["score", "flagged"], {"rows": rows.astype(cell)})
        return scores[:, 0], flagged[:, 0]

    return run
