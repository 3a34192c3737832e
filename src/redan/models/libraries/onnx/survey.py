"""Inspecting and editing an ONNX graph without running it."""

from typing import Any, TypeAlias

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from redan.core import limits
from redan.core.errors import InputError, first_line
from redan.core.text import plural

# A node's attributes by name. Each operator's specification gives their types.
Attributes: TypeAlias = dict[str, Any]

STANDARD_DOMAINS = ("", "ai.onnx", "ai.onnx.ml")
# The values of `post_transform`, by their numbers in onnxruntime's TreeEnsemble. The specification has
# 1 and 2 the other way round.
TRANSFORMS = ("NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO", "PROBIT")
# Operators after which a weighted sum is still a weighted sum.
_KEEP_SUM = {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Cast", "Add", "ArrayFeatureExtractor"}


def attributes(node: NodeProto) -> Attributes:
    """A node's attributes, with text decoded, tensors as arrays, and no `_as_tensor` in their names."""

    def plain(value: object) -> object:
        if isinstance(value, list) and value and isinstance(value[0], bytes):
            return [plain(item) for item in value]
        if isinstance(value, TensorProto):
            return numpy_helper.to_array(value)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    return {
        attribute.name.removesuffix("_as_tensor"): plain(helper.get_attribute_value(attribute))
        for attribute in node.attribute
    }


def class_labels(node: NodeProto) -> list[object]:
    """The classes that a classifier or a ZipMap lists; none for any other node."""
    for attribute in node.attribute:
        if attribute.name.startswith("classlabels_") and (attribute.strings or attribute.ints):
            return [text.decode(errors="replace") for text in attribute.strings] or list(attribute.ints)
    return []


def graph_labels(graph: GraphProto) -> list[object]:
    """The classes of the columns of scores, or none if the graph does not name them."""
    try:
        labels = _last_labels(graph)
    except Exception as error:
        raise InputError(f"The ONNX model is damaged: {first_line(error)}. Export it again.") from error
    limits.CLASSES.check(len(labels), "The ONNX model")
    return labels


def _last_labels(graph: GraphProto) -> list[object]:
    """The last list of classes, since the inner classifiers of an ensemble may number them their own way."""
    operator_of = {name: node.op_type for node in graph.node for name in node.output}
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for node in reversed(graph.node):
        if labels := class_labels(node):
            return labels
        looks_up = node.op_type in ("ArrayFeatureExtractor", "Gather") and node.input[0] in constants
        if looks_up and operator_of.get(node.input[1]) == "ArgMax":
            return np.ravel(numpy_helper.to_array(constants[node.input[0]])).tolist()
    return []


def remove_zipmaps(graph: GraphProto) -> None:
    """Give out each ZipMap's matrix in place of its list of dictionaries, which is slow to build."""
    outputs = {output.name: output for output in graph.output}
    for node in graph.node:
        if node.op_type == "ZipMap" and node.output and node.output[0] in outputs:
            node.op_type = "Identity"
            node.domain = ""
            node.ClearField("attribute")
            outputs[node.output[0]].type.CopyFrom(helper.make_tensor_type_proto(TensorProto.FLOAT, None))


def with_output(model: ModelProto, tensor: str) -> ModelProto:
    """A copy of the model that gives out this tensor too."""
    copy = ModelProto()
    copy.CopyFrom(model)
    copy.graph.output.append(helper.make_empty_tensor_value_info(tensor))
    return copy


def ends_in_sum(graph: GraphProto, output: str) -> bool:
    """Whether the output is a weighted sum, which no probability is."""
    wanted = {output}
    for node in reversed(graph.node):
        if wanted.intersection(node.output):
            if node.op_type in ("Gemm", "MatMul", "LinearRegressor"):
                return True
            if node.op_type in _KEEP_SUM:
                wanted.update(node.input)
    return False


def has_softmax(graph: GraphProto) -> bool:
    """Whether any node applies a softmax, as an operator or as a classifier's transform."""
    transforms = (
        attribute for node in graph.node for attribute in node.attribute if attribute.name == "post_transform"
    )
    return any(node.op_type in ("Softmax", "LogSoftmax") for node in graph.node) or any(
        transform.s == b"SOFTMAX" or transform.i == TRANSFORMS.index("SOFTMAX") for transform in transforms
    )


def describe(graph: GraphProto) -> str:
    """The model's size for people: its trees, or else its operators."""
    trees = sum(
        len(set(attribute.ints))
        for node in graph.node
        for attribute in node.attribute
        if attribute.name in ("nodes_treeids", "tree_roots")
    )
    limits.TREES.check(trees, "The ONNX model")
    return f"ONNX, {plural(trees, 'tree') if trees else plural(len(graph.node), 'operator')}"
