"""`redan protect`: saving a model with error correction and a signature."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from redan import api
from redan.cli import common
from redan.cli.common import keywords_of, say


def protect(
    model: common.ModelFile,
    out: Annotated[Path, Option(metavar="FILE.redan", help="Where to save the protected model.")],
    data: Annotated[
        list[Path] | None, Argument(metavar="DATA", help="Rows on which to compare verdicts.")
    ] = None,
    scrub: Annotated[
        bool, Option("--scrub", help="Clear the weights' spare low bits, and whatever they hide. Needs DATA.")
    ] = False,
    keep_bits: Annotated[
        int | None, Option(metavar="N", help="As --scrub, keeping N of 52 mantissa bits. Needs DATA.")
    ] = None,
    threshold: common.Threshold = None,
    label: common.Label = None,
    malicious: common.Malicious = None,
    benign: common.Benign = None,
    zeros: common.Zeros = None,
    rounds: common.Rounds = None,
    precision: common.Precision = None,
    unset: common.Unset = None,
    index_base: common.IndexBase = None,
    trust_pickle: common.TrustPickle = False,
) -> None:
    """Store a model so that flipped bits are found and repaired.

    It is signed too if $REDAN_MODEL_KEY_FILE or $REDAN_MODEL_KEY gives a key.
    """
    keywords = keywords_of(locals(), "model", "data")
    say(*api.protect(model, data or None, **keywords).lines(), f"Saved {out}.")
