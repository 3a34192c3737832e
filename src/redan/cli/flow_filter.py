from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from redan.cli import common
from redan.cli.common import progress_bar, say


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
) -> None:
    """Put the Adv-Bot paper's filter in front of a flow detector."""
    from redan.auditor.settings import AuditSettings
    from redan.core.atomic import check_outputs, replacing
    from redan.data import read_table, write_table
    from redan.data.reading import files_in
    from redan.data.writing import writer_for
    from redan.defenses.filtering import add_filter
    from redan.models.detector import Options

    outputs = (out,) if test_out is None else (out, test_out)
    check_outputs(*outputs, inputs=(model, *files_in(data), *([Path(rules)] if rules else [])))
    if test_out is not None:
        writer_for(test_out)
    settings, labels = (
        AuditSettings(threshold=threshold, seed=seed),
        common.labels_of(label, malicious, benign),
    )
    table = read_table(data, labels)
    options = Options(
        malicious=labels.malicious, benign=labels.benign, zeros=zeros, trust_pickle=trust_pickle
    )
    with progress_bar() as progress:
        built = add_filter(model, table, rules, fusion, settings, options, progress)
    with replacing(*outputs) as scratch:
        scratch[0].write_bytes(built.model.pack())
        if test_out is not None:
            write_table(table.take(built.split.test), scratch[1])
    say(*built.lines(), "", *table.notes, *built.split.notes)
    say(
        "They are held out from the filter; the detector may have been trained on them.",
        "",
    )
    say(f"Saved {out}. This attacker did not know the filter. For one who does, run `redan audit` on it.")
