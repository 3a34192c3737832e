"""The study port-scan: scanners that learn by reinforcement, against three scan detectors."""

from redan.studies.port_scan.experiments import run
from redan.studies.port_scan.view import document

__all__ = ["document", "run"]
