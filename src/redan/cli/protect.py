from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from redan.cli.common import (
    Benign,
    IndexBase,
    Label,
    Malicious,
    ModelFile,
    Threshold,
    TrustPickle,
    Zeros,
    labels_of,
    say,
)

if TYPE_CHECKING:
    from redan.faults.protect import Protected


def protect(
    model: ModelFile,
    out: Annotated[Path, Option(metavar="FILE.redan", help="Where to save the protected model.")],
    data: Annotated[
        list[Path] | None, Argument(metavar="DATA", help="Rows on which to compare verdicts.")
    ] = None,
    scrub: Annotated[
        bool, Option("--scrub", help="Clear the weights' spare low bits, and whatever they hide. Needs DATA.")
    ] = False,
    keep_bits: Annotated[
        int | None,
        Option(min=0, max=52, metavar="N", help="Scrub, leaving N bits of each weight's fraction."),
    ] = None,
    threshold: Threshold = None,
    label: Label = None,
    malicious: Malicious = None,
    benign: Benign = None,
    zeros: Zeros = None,
    index_base: IndexBase = None,
    trust_pickle: TrustPickle = False,
) -> None:
    """Store a model so that flipped bits are found and repaired.

    It is signed too if $REDAN_MODEL_KEY_FILE or $REDAN_MODEL_KEY gives a key.
    """
    from redan.core.output_kinds import MODEL, SCAN_DETECTOR
    from redan.core.outputs import Output, check_outputs, write_output
    from redan.data import read_table
    from redan.data.reading import files_in
    from redan.faults import protect as protection
    from redan.models.detector import Options
    from redan.models.inputs import settle_base

    output = Output(out, SCAN_DETECTOR if SCAN_DETECTOR.recognise(model) else MODEL)
    check_outputs(output, inputs=(model, *(files_in(data) if data else ())))
    labels, table = labels_of(label, malicious, benign), None
    options = Options(
        malicious=labels.malicious,
        benign=labels.benign,
        zeros=zeros,
        trust_pickle=trust_pickle,
        threshold=threshold,
        allow_unsigned=True,
    )
    if data:
        table = read_table(data, labels, need_labels=False, index_base=index_base)
        table = settle_base(model, table, options)[1]
    scrubbing = scrub or keep_bits is not None
    done = protection.protect(model, table, options, threshold=threshold, scrubbing=scrubbing, kept=keep_bits)
    write_output(output, done.file)
    say(*summary(done), f"Saved {out}.")


def summary(done: "Protected") -> list[str]:
    from redan.core.ecc import REPAIRS
    from redan.core.signing import KEY_FILE
    from redan.core.text import counted

    added = len(done.file) - done.plain_size
    lines = [
        f"{done.description}: protected for {added:,} more bytes ({added / done.plain_size:.1%}).",
        f"Any {REPAIRS} flipped bits, and usually far more, are repaired. Past repair, it refuses to answer.",
        *done.notes,
    ]
    if scrubbed := done.scrubbed:
        unseen = (
            f" ({scrubbed.changed_unseen:,} of the {scrubbed.unseen:,} that did not set the bits to keep)"
        )
        lines += [
            f"Scrubbed {counted(scrubbed.weights, 'weight')}, keeping {scrubbed.kept} of 52 fraction "
            f"bits in each. Verdicts changed on {scrubbed.changed:,} of {counted(scrubbed.rows, 'row')}"
            f"{unseen if scrubbed.unseen < scrubbed.rows else ''}.",
            "Earlier proofs were about the old weights: audit the new file.",
        ]
    if done.signed:
        return [
            *lines,
            "",
            "Signed. Set the same key where it runs, and any altered or unsigned model is refused.",
        ]
    return [
        *lines,
        "",
        "Not signed: this stops faults, not someone who can write the file and work out its checksums again.",
        f"Against that, set {KEY_FILE} here and where the model runs.",
    ]
