from typing import Annotated

from typer import Option

from redan.cli.common import Benign, DataFiles, IndexBase, Label, Malicious, labels_of, say


def rules(
    data: DataFiles,
    preset: Annotated[
        str | None, Option(metavar="NAME", help="add-only, drebin, argus, cicflowmeter, zeek or none.")
    ] = None,
    label: Label = None,
    malicious: Malicious = None,
    benign: Benign = None,
    index_base: IndexBase = None,
) -> None:
    """Draft rules: what an attacker may change, and at what price."""
    from redan.data import read_table
    from redan.rules.draft import draft

    table = read_table(data, labels_of(label, malicious, benign), need_labels=False, index_base=index_base)
    say(*draft(table, preset).splitlines())
