"""An XGBoost model's leaves and thresholds, as its saved document holds them."""

from dataclasses import replace

from redan.models.libraries.xgboost.document import BoosterDocument
from redan.models.parameters import LibraryParameters, StoredTrees
from redan.models.trees import Nodes


def parameters_of(document: BoosterDocument, trees: int, zeros_missing: bool) -> LibraryParameters:
    """Of its first `trees` trees."""

    def stored() -> list[StoredTrees]:
        nodes = replace(document.nodes, threshold=document.conditions)
        end = [*nodes.roots, len(nodes.left)][trees]
        used = Nodes(
            **{name: array[: trees if name == "roots" else end] for name, array in vars(nodes).items()}
        )
        found = StoredTrees(used, ties_go_right=True, casts_to_float32=True, zeros_missing=zeros_missing)
        return found.either_sign()

    return LibraryParameters(trees=stored)
