"""`redan flow-filter`: the filter of the paper "Adv-Bot: Realistic Adversarial Botnet Attacks"."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from redan import api
from redan.cli import common
from redan.cli.common import keywords_of, progress_bar, say


def flow_filter(
    model: common.ModelFile,
    data: common.DataFiles,
    out: Annotated[
        Path, Option(metavar="FILE.redan", help="Where to save filter and detector as one model.")
    ],
    rules: common.RulesFile = None,
    fusion: Annotated[
        Literal["weighted", "dempster-shafer"], Option(help="How the filter's three networks are fused.")
    ] = "weighted",
    threshold: common.Threshold = None,
    test_out: Annotated[Path | None, Option(metavar="FILE", help="Write the held-out rows here.")] = None,
    label: common.Label = None,
    malicious: common.Malicious = None,
    benign: common.Benign = None,
    seed: common.Seed = 0,
    trust_pickle: common.TrustPickle = False,
    zeros: common.Zeros = None,
    rounds: common.Rounds = None,
    precision: common.Precision = None,
    unset: common.Unset = None,
) -> None:
    """Put the Adv-Bot paper's filter in front of a flow detector."""
    keywords = keywords_of(locals(), "model", "data")
    with progress_bar() as progress:
        built = api.flow_filter(model, data, progress=progress, **keywords)
    say(*built.lines(), "", *built.notes, "")
    say(f"Saved {out}. This attacker did not know the filter. For one who does, run `redan audit` on it.")
