"""The study mtd: moving target defenses for malware detectors, against transfer and query attacks."""

from redan.studies.mtd.experiments import run
from redan.studies.mtd.view import document

__all__ = ["document", "run"]
