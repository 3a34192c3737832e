"""What can be told of an ONNX graph without running it."""

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from redan.core import limits
from redan.core.errors import InputError, first_line

_PASSING = {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Cast", "Add", "ArrayFeatureExtractor"}


def attributes(node: Any) -> dict[str, Any]:
    """A node's attributes, with text decoded, tensors as arrays, and no `_as_tensor` in their names."""

    def plain(value: Any) -> Any:
        if isinstance(value, list) and value and isinstance(value[0], bytes):
            return [plain(item) for item in value]
        if isinstance(value, onnx.TensorProto):
            return numpy_helper.to_array(value)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    return {a.name.removesuffix("_as_tensor"): plain(helper.get_attribute_value(a)) for a in node.attribute}


def labels(graph: Any) -> list[Any]:
    """The classes of the output's columns, or none if the graph does not name them."""
    try:
        found = _labels(graph)
    except Exception as error:
        raise InputError(f"The ONNX model is damaged: {first_line(error)}. Export it again.") from error
    limits.CLASSES.check(len(found), "The ONNX model")
    return found


def _labels(graph: Any) -> list[Any]:
    producers = {name: node.op_type for node in graph.node for name in node.output}
    constants = {tensor.name: tensor for tensor in graph.initializer}
    # The last to name them wins: inner classifiers of an ensemble may count classes their own way.
    for node in reversed(graph.node):
        for attribute in node.attribute:
            if attribute.name.startswith("classlabels_") and (attribute.strings or attribute.ints):
                return [text.decode(errors="replace") for text in attribute.strings] or list(attribute.ints)
        looks_up = node.op_type in ("ArrayFeatureExtractor", "Gather") and node.input[0] in constants
        if looks_up and producers.get(node.input[1]) == "ArgMax":
            return np.ravel(numpy_helper.to_array(constants[node.input[0]])).tolist()
    return []


def unzip(graph: Any) -> None:
    """Give out a ZipMap's matrix in place of its list of dictionaries, which is slow to build."""
    outputs = {output.name: output for output in graph.output}
    for node in graph.node:
        if node.op_type == "ZipMap" and node.output and node.output[0] in outputs:
            node.op_type, node.domain = "Identity", ""
            node.ClearField("attribute")
            outputs[node.output[0]].type.CopyFrom(helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None))


def ends_in_sum(graph: Any, output: str) -> bool:
    """Whether the output is a weighted sum, which no probability is."""
    wanted = {output}
    for node in reversed(graph.node):
        if wanted.intersection(node.output):
            if node.op_type in ("Gemm", "MatMul", "LinearRegressor"):
                return True
            if node.op_type in _PASSING:
                wanted.update(node.input)
    return False


def describe(graph: Any) -> str:
    trees = 0
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.name in ("nodes_treeids", "tree_roots"):
            trees += len(set(attribute.ints))
    limits.TREES.check(trees, "The ONNX model")
    if trees:
        return f"ONNX, {trees:,} tree{'s' * (trees > 1)}"
    return f"ONNX, {len(graph.node):,} operator{'s' * (len(graph.node) > 1)}"
