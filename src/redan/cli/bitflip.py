"""`redan bitflip`: the bit flips in a model's parameters that break it."""

from typing import Annotated, Literal

from typer import Option

from redan import api
from redan.cli import common
from redan.cli.common import keywords_of, progress_bar, report_line, say


def bitflip(
    model: common.ModelFile,
    data: common.DataFiles,
    flips: Annotated[
        int | None, Option(metavar="N", help="How many bits to flip.  [default: 20; in float32, 5]")
    ] = None,
    out: common.ReportFolder = None,
    storage: Annotated[Literal["int8", "float32"], Option(help="How the parameters are stored.")] = "int8",
    aim: Annotated[
        Literal["accuracy", "quiet"],
        Option(help="The lowest accuracy, or the most malware missed with no more false positives."),
    ] = "accuracy",
    sign_bit: Annotated[bool, Option("--sign-bit", help="Search the sign bit too.")] = False,
    beam: Annotated[int, Option(metavar="N", help="Follow the N best sets of flips at each step.")] = 1,
    tensor: Annotated[
        list[str] | None, Option(metavar="NAME", help="Search only this tensor. Repeatable.")
    ] = None,
    by_tensor: Annotated[
        bool, Option("--by-tensor", help="Also search each tensor, or layer, alone.")
    ] = False,
    ber: Annotated[
        list[float] | None,
        Option(
            metavar="RATE", help="A bit error rate of random faults. Repeatable.  [default: 1e-5 to 1e-2]"
        ),
    ] = None,
    trials: Annotated[
        int | None,
        Option(
            metavar="N", help="Trials at each rate; 0 skips them and the spare bits.  [default: 30; LSTM, 0]"
        ),
    ] = None,
    threshold: common.Threshold = None,
    limit: Annotated[
        int | None, Option(metavar="N", help="Use a seeded sample of N rows.  [default: all; LSTM, 1000]")
    ] = None,
    label: common.Label = None,
    malicious: common.Malicious = None,
    benign: common.Benign = None,
    seed: common.Seed = 0,
    jobs: common.Jobs = None,
    trust_pickle: common.TrustPickle = False,
    zeros: common.Zeros = None,
    rounds: common.Rounds = None,
    precision: common.Precision = None,
    unset: common.Unset = None,
    index_base: common.IndexBase = None,
) -> None:
    """Find the bits of a model's parameters whose flips break it."""
    keywords = keywords_of(locals(), "model", "data")
    with progress_bar() as progress:
        result = api.bitflip(model, data, progress=progress, **keywords)
    say(*result.lines(), "")
    say("Add --out DIR for a report with plots." if out is None else report_line(out))
