"""`redan.harden`."""

from typing import TYPE_CHECKING, Any, Literal

from redan.api.arguments import LabelValues, label_texts, labelled_table, model_options
from redan.core.progress import Progress, silent
from redan.data import Labels
from redan.rules.choose import RulesSource

if TYPE_CHECKING:
    from redan.defenses.harden import Hardened


def harden(
    X: Any,
    y: Any = None,
    *,
    rules: RulesSource = None,
    budget: float | None = None,
    fpr: float = 0.01,
    method: str | None = None,
    like: Any = None,
    refit: bool = True,
    test_share: float = 0.3,
    split: Literal["auto", "time", "host", "random"] = "auto",
    label: str | None = None,
    malicious: LabelValues = None,
    benign: LabelValues = None,
    seed: int = 0,
    jobs: int | None = None,
    trust_pickle: bool = False,
    zeros: Literal["missing", "value"] | None = None,
    index_base: int | None = None,
    progress: Progress = silent,
) -> "Hardened":
    """Train a detector that is proven to hold against `rules` within `budget`, at `fpr` false positives.

    It has scikit-learn's interface, `save`, `export`, and a `report` on the rows `held_out`. With `refit`
    it is then fitted again on all rows, unless that falls short of the report. `like` is a model whose kind
    and settings to keep. The data and the other keywords are as in `audit` and `redan harden`.
    """
    from redan.defenses.harden import HardenOptions, harden_table

    wishes = HardenOptions(budget, fpr, method, like, refit, test_share, split, seed)
    labels = Labels(label, label_texts(malicious), label_texts(benign))
    options = model_options(X, labels, zeros, trust_pickle, jobs)
    return harden_table(labelled_table(X, y, labels, index_base), rules, wishes, options, progress)
