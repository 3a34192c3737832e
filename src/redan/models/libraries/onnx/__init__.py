"""The adapter for ONNX models, which onnxruntime scores.

Where a graph has a label output, a row is flagged if and only if that label is malicious, unless the user
sets a threshold.
"""

import hashlib
from dataclasses import replace
from pathlib import Path

from redan.models.classes import follows_predict
from redan.models.detector import Detector, Options
from redan.models.libraries.onnx import files
from redan.models.libraries.onnx.graph import NAME, OnnxGraph
from redan.models.libraries.onnx.labels import detector_by_label


def open_file(path: Path, options: Options) -> Detector:
    """A detector from an ONNX file. Its digest covers any weights that are kept beside it."""
    digest = hashlib.sha256()
    model = files.read_model(path, on_read=digest.update)
    return replace(adapt(model, options), digest=digest.hexdigest())


def adapt(model: object, options: Options) -> Detector:
    """A detector from a ModelProto or an InferenceSession."""
    graph = OnnxGraph.of(model, options)
    # A lone output of integers that no comparison decides may be points, to which a threshold can apply.
    has_only_verdicts = graph.score_output is None and graph.decision is not None
    if graph.label_output is not None and (follows_predict(options) or has_only_verdicts):
        return detector_by_label(graph, graph.label_output)
    output = graph.score_output or graph.label_output
    assert output is not None
    interpretation = graph.interpretation(output)
    return graph.detector(
        output,
        interpretation,
        score=interpretation.scorer(graph.scores(output), NAME),
        threshold=interpretation.threshold,
        public=interpretation.public(graph.public_call(output)),
    )
