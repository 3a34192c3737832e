"""`redan reproduce port-scan`: learning scanners against three detectors, the paper's figures beside ours."""

from redan.studies.port_scan.experiments import run
from redan.studies.port_scan.view import document

__all__ = ["document", "run"]

NEEDS_DATA = False
