"""The study bit-level: what a few flipped bits in its weights do to each of six models, on Drebin-215."""

from redan.studies.bit_level.experiments import run
from redan.studies.bit_level.view import document

__all__ = ["document", "run"]
