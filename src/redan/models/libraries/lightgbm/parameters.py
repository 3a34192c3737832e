"""A LightGBM model's leaves and thresholds, as its saved text holds them."""

from dataclasses import replace

import numpy as np

from redan.models.libraries.lightgbm.text import ModelText
from redan.models.parameters import LibraryParameters, StoredTrees


def parameters_of(text: ModelText) -> LibraryParameters:
    def stored() -> list[StoredTrees]:
        written = " ".join(tree.get("threshold", "") for tree in text.trees)
        threshold = text.nodes.threshold.copy()
        threshold[text.nodes.left >= 0] = np.array(written.split(), np.float64)
        return StoredTrees(
            replace(text.nodes, threshold=threshold),
            divisor=len(text.trees) if "average_output" in text.header else 1,
            zeros_missing=bool(text.zero_as_missing.any()),
            leaves_apart=True,
        ).either_sign()

    return LibraryParameters(trees=stored)
