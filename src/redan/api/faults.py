"""`redan.bitflip` and `redan.protect`: finding the bit faults that break a model, and repairing them."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

from redan.api.arguments import (
    LabelValues,
    files_of,
    label_texts,
    labelled_table,
    model_options,
    paths_in,
    recorded_inputs,
)
from redan.core.output_kinds import MODEL, SCAN_DETECTOR, result_outputs
from redan.core.outputs import Output, check_outputs, write_output
from redan.core.progress import Progress, no_progress
from redan.core.validation import validate_fields
from redan.data import Labels, read_table, table_from
from redan.models.detector import Options, Precision, Rounds, Unset, Zeros

if TYPE_CHECKING:
    from redan.faults.bitflip import Bitflips
    from redan.faults.protect import ProtectedModel


def bitflip(
    model: object,
    X: object,
    y: object = None,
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
    zeros: Zeros | None = None,
    rounds: Rounds | None = None,
    precision: Precision | None = None,
    unset: Unset | None = None,
    index_base: int | None = None,
    progress: Progress = no_progress,
) -> "Bitflips":
    """Find the bits of a model's parameters whose flips do the most damage, as `redan bitflip` does.

    Args:
        model: A fitted object or the path of a model file. It is not altered.
        X: An array, a sparse matrix, a pandas or Polars frame, or one or more paths. It needs both classes.
        y: 1 for each malicious row and 0 for each benign one, where `X` is in memory.
        flips: How many bits to flip. By default 20, or 5 in float32.
        storage: Whether the parameters are stored as "int8" or as "float32".
        aim: The lowest "accuracy", or "quiet": the most malware missed with no more false positives.
        sign_bit: Whether to search each word's sign bit too.
        beam: How many of the most damaging sets of flips to follow at each step.
        tensor: The names of the tensors to search. By default, all.
        by_tensor: Whether to search each tensor alone as well.
        ber: The bit error rates of random faults. By default, each power of ten from 1e-5 to 1e-2.
        trials: Trials at each rate: 30 by default, and 0 for an LSTM. 0 also skips counting the spare bits.
        threshold: Flag scores above it. By default, flag what the model's own `predict` flags.
        limit: Use a random sample of this many rows. By default all, or 1,000 for an LSTM.
        out: A folder for result.json and report.html.
        label: The label column, where it is not recognised automatically.
        malicious: The labels of malicious rows.
        benign: The labels of benign rows.
        seed: Seeds the sample, the held-out half and the random faults.
        jobs: Threads. By default, one for each core.
        trust_pickle: Whether to open a pickled model, which can run any code.
        zeros: Whether an XGBoost model reads a zero as "missing" or as a "value".
        rounds: Whether a booster that records a best round is used up to the "best" one, or with "all".
        precision: The type, "float32" or "float64", in which the deployed model gets a text file's numbers.
        unset: Whether the deployed model gets a Zeek log's unset cells as "missing" or as "zero".
        index_base: The first feature index of an svmlight file, 0 or 1.
        progress: Called with the stage, the steps done and the total.

    Returns:
        The accuracy before any flip (`baseline`), the `flips`, and all of result.json (`record`).
    """
    from redan.faults.bitflip import bitflip_table
    from redan.faults.settings import DEFAULT_ERROR_RATES, BitflipSettings

    if ber is None:
        ber = DEFAULT_ERROR_RATES
    settings = BitflipSettings(
        flips=flips,
        storage=storage,
        aim=aim,
        sign_bit=sign_bit,
        beam=beam,
        tensor=label_texts(tensor),
        by_tensor=by_tensor,
        ber=tuple(map(float, ber if isinstance(ber, Iterable) else [ber])),
        trials=trials,
        threshold=threshold,
        limit=limit,
        seed=seed,
    )
    labels = Labels(label, label_texts(malicious), label_texts(benign))
    chosen = Options(threshold=threshold, zeros=zeros, rounds=rounds, precision=precision, unset=unset)
    options = model_options(X, labels, chosen, trust_pickle, jobs)
    if out is not None:
        check_outputs(*result_outputs(out, "bitflip"), inputs=files_of(model, X))
    given = recorded_inputs(model, X, labels, options, index_base)
    table = labelled_table(X, y, labels, index_base)
    result = bitflip_table(model, table, settings, options, given, progress)
    if out is not None:
        result.save(out)
    return result


@dataclass(frozen=True)
class _ScrubSettings:
    keep_bits: Annotated[int | None, Field(ge=0, le=52, description="a whole number from 0 to 52")]

    def __post_init__(self) -> None:
        validate_fields(self)


def protect(
    model: object,
    X: object = None,
    *,
    out: str | os.PathLike[str] | None = None,
    scrub: bool = False,
    keep_bits: int | None = None,
    threshold: float | None = None,
    label: str | None = None,
    malicious: LabelValues = None,
    benign: LabelValues = None,
    zeros: Zeros | None = None,
    rounds: Rounds | None = None,
    precision: Precision | None = None,
    unset: Unset | None = None,
    index_base: int | None = None,
    trust_pickle: bool = False,
) -> "ProtectedModel":
    """Store a model so that flipped bits are found and repaired, as `redan protect` does.

    The file is signed too if $REDAN_MODEL_KEY_FILE or $REDAN_MODEL_KEY gives a key.

    Args:
        model: A fitted object, or the path of a model file or of a scan detector.
        X: Rows on which to compare verdicts: an array, a matrix, a frame, or paths. They need no labels.
        out: The `.redan` file to write. Without it, the bytes are only in the result's `file`.
        scrub: Whether to clear the weights' spare low bits, and whatever they hide. It needs `X`.
        keep_bits: As `scrub`, keeping this many of 52 mantissa bits. It needs `X`, which by default decides.
        threshold: The threshold to store. By default, the model's own.
        label: The label column, where it is not recognised automatically.
        malicious: The labels of malicious rows.
        benign: The labels of benign rows.
        zeros: Whether an XGBoost model reads a zero as "missing" or as a "value".
        rounds: Whether a booster that records a best round is used up to the "best" one, or with "all".
        precision: The type, "float32" or "float64", in which the deployed model gets a text file's numbers.
        unset: Whether the deployed model gets a Zeek log's unset cells as "missing" or as "zero".
        index_base: The first feature index of an svmlight file, 0 or 1.
        trust_pickle: Whether to open a pickled model, which can run any code.

    Returns:
        The protected `file`, whether it is `signed`, and `notes` on what converting the model changed.
    """
    from redan.faults.protect import protect as protect_model

    keep_bits = _ScrubSettings(keep_bits).keep_bits
    labels = Labels(label, label_texts(malicious), label_texts(benign))
    chosen = Options(threshold=threshold, zeros=zeros, rounds=rounds, precision=precision, unset=unset)
    options = model_options(X, labels, chosen, trust_pickle, jobs=None)
    if out is not None:
        is_scan_detector = any(map(SCAN_DETECTOR.recognise, paths_in(model)))
        output = Output(Path(out), SCAN_DETECTOR if is_scan_detector else MODEL)
        check_outputs(output, inputs=files_of(model, X))
    table = None
    if paths := paths_in(X):
        table = read_table(paths, labels, need_labels=False, index_base=index_base)
    elif X is not None:
        table = table_from(X, None, labels)
    scrubbing = scrub or keep_bits is not None
    protected = protect_model(model, table, options, scrubbing=scrubbing, keep_bits=keep_bits)
    if out is not None:
        write_output(output, protected.file)
    return protected
