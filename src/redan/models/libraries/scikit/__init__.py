"""scikit-learn estimators, as people fit them: alone, in pipelines, searched, calibrated or voting.

`adapter` builds the `Detector`. It scores through `scorer`, by the rule that `verdict` reads from the
model. `lowering` converts the model, following the columns through each step of a pipeline.
"""

from redan.models.libraries.scikit.adapter import adapt

__all__ = ["adapt"]
