"""`redan.bitflip`."""

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal

from redan.api.arguments import LabelValues, label_texts, labelled_table, model_options
from redan.core.output_kinds import result_outputs
from redan.core.outputs import check_outputs
from redan.core.progress import Progress, silent
from redan.data import Labels
from redan.models.inputs import settle_base
from redan.report.commands import inputs

if TYPE_CHECKING:
    from redan.faults.bitflip import Bitflips


def bitflip(
    model: Any,
    X: Any,
    y: Any = None,
    *,
    flips: int | None = None,
    storage: Literal["int8", "float32"] = "int8",
    aim: Literal["accuracy", "quiet"] = "accuracy",
    sign_bit: bool = False,
    beam: int = 1,
    tensor: str | Iterable[str] | None = None,
    by_tensor: bool = False,
    ber: float | Iterable[float] | None = None,
    trials: int | None = None,
    threshold: float | None = None,
    limit: int | None = None,
    out: str | os.PathLike[str] | None = None,
    label: str | None = None,
    malicious: LabelValues = None,
    benign: LabelValues = None,
    seed: int = 0,
    jobs: int | None = None,
    trust_pickle: bool = False,
    zeros: Literal["missing", "value"] | None = None,
    index_base: int | None = None,
    progress: Progress = silent,
) -> "Bitflips":
    """Find the bits of the model's parameters whose flips do the most damage, and how many are spare.

    The model and data are as in `audit`, and the keywords are the options of `redan bitflip`. The result has
    `baseline`, `flips`, `record` and `save`. Neither the model nor the data is altered.
    """
    from redan.faults import settings as faults
    from redan.faults.bitflip import bitflip_table

    rates = faults.RATES if ber is None else tuple(map(float, ber if isinstance(ber, Iterable) else [ber]))
    settings = faults.BitflipSettings(
        flips,
        storage,
        aim,
        sign_bit,
        beam,
        label_texts(tensor),
        by_tensor,
        rates,
        trials,
        threshold,
        limit,
        seed,
    )
    if out is not None:
        check_outputs(*result_outputs(out, "bitflip"))
    labels = Labels(label, label_texts(malicious), label_texts(benign))
    options = model_options(X, labels, zeros, trust_pickle, jobs)
    reading = {"label": label, "malicious": labels.malicious, "benign": labels.benign, "zeros": zeros}
    given = inputs(model, X, None, **reading, trust_pickle=trust_pickle, index_base=index_base)
    model, table = settle_base(model, labelled_table(X, y, labels, index_base), options)
    result = bitflip_table(model, table, settings, options, progress)
    result.record["inputs"] = given
    if out is not None:
        result.save(out)
    return result
