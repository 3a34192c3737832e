"""Scan detectors whose verdicts can be worked out by hand."""

import numpy as np

from redan.models.forms import Dense, Layer
from redan.scan.detection.classifier import Classifier
from redan.scan.detector import ScanDetector
from redan.scan.features import NAMES


def linear(bias, **weights):
    column = np.array([[weights.get(name, 0.0)] for name in NAMES])
    return ScanDetector(Classifier(Dense((Layer(column, np.array([bias]), "identity"),))), None, "linear")


def counter(most):
    """It flags a source with more than so many flows in 10 s."""
    return linear(-np.log(most + 1.5), flows_10s=1.0)
