"""ONNX models, scored by onnxruntime."""

import hashlib
import json
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from redan.core.errors import InputError, require
from redan.models.classes import own_threshold
from redan.models.detector import Detector, NotLowerable, Options
from redan.models.forms import Lowered
from redan.models.graphs.reading import Reading, probes

NAME = "ONNX model"


def _libraries() -> tuple[Any, Any]:
    return require("onnx", "An ONNX model"), require("onnxruntime", "An ONNX model")


def open_file(path: Path, options: Options) -> Detector:
    _libraries()
    from redan.models.onnx.files import read_model

    digest = hashlib.sha256()
    return replace(adapt(read_model(path, digest.update), options), digest=digest.hexdigest())


def adapt(model: Any, options: Options) -> Detector:
    """A detector from a ModelProto or an InferenceSession."""
    onnx, runtime = _libraries()
    from redan.models.onnx import files, survey
    from redan.models.onnx.lowering import follow
    from redan.models.onnx.session import Runner, start

    if isinstance(model, onnx.ModelProto):
        model = files.self_contained(model)
        labels = survey.labels(model.graph)
        survey.unzip(model.graph)
        session = start(model)
    elif isinstance(model, runtime.InferenceSession):
        session, model = model, files.behind(model)
        labels = [] if model is None else survey.labels(model.graph)
    else:
        raise InputError(
            f"A {type(model).__name__} is no ONNX model. Pass a ModelProto or an InferenceSession."
        )
    run = Runner(session, options)
    linear = model is not None and survey.ends_in_sum(model.graph, run.output)
    reading = Reading.of(run, run.width, NAME, options, linear, labels or run.keys())
    threshold = _threshold(run, reading)
    if threshold is None and reading.kind == "mirrored":
        # onnxruntime gives a kernel SVM's two decision values in the opposite order to its classes.
        turned = replace(reading, flagged=reading.flagged[::-1], labels=reading.labels[::-1])
        if (threshold := _threshold(run, turned)) is not None:
            reading = turned

    @cache
    def lower() -> Lowered:
        if model is None:
            raise NotLowerable("its session does not hold the graph; pass the .onnx file instead")
        if set(session.get_providers()) - {"CPUExecutionProvider", "AzureExecutionProvider"}:
            raise NotLowerable("its session runs on an accelerator; pass the .onnx file instead")
        return reading.lower(follow(model, run.inputs, run.output))

    return Detector(
        "ONNX" if model is None else survey.describe(model.graph),
        reading.scorer(run, NAME),
        lower,
        threshold,
        reading.probability,
        run.names or _listed_names(session, run.width),
        run.width,
        reading.notes,
        source=model,
    )


def _listed_names(session: Any, width: int) -> tuple[str, ...] | None:
    """The columns as Redan's own exports list them in the metadata."""
    try:
        names = json.loads(session.get_modelmeta().custom_metadata_map.get("feature_names", ""))
    except (ValueError, RecursionError):
        return None
    texts = isinstance(names, list) and all(isinstance(name, str) for name in names)
    return tuple(names) if texts and len(set(names)) == len(names) == width else None


def _threshold(run: Any, reading: Reading) -> float | None:
    """The threshold behind the model's label output, if it has one that follows its scores."""
    threshold = own_threshold(reading.flagged, 0.5 if reading.probability else 0.0)
    if threshold is None or run.verdict is None:
        return None
    rows = probes(run.width)
    try:
        scores = reading.scorer(run, NAME)(rows)
        clear = np.abs(scores - threshold) > 1e-4
        labels = run.labels(rows[clear])
    except Exception:
        return None
    flagged = labels.astype(str) == str(reading.labels[int(np.argmax(reading.flagged))])
    return threshold if (flagged == (scores[clear] > threshold)).all() else None
