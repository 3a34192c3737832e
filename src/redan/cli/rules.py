"""`redan rules`: drafting a rules file for a table."""

from pathlib import Path
from typing import Annotated

from typer import Option

from redan.cli.common import Benign, DataFiles, IndexBase, Label, Malicious, TrustPickle, keywords_of, say
from redan.cli.train import Drop, Keep


def rules(
    data: DataFiles,
    model: Annotated[Path | None, Option(metavar="FILE", help="Cover only what this model reads.")] = None,
    preset: Annotated[
        str | None, Option(metavar="NAME", help="A preset, a mapping of flow columns, or none.")
    ] = None,
    drop: Drop = None,
    keep: Keep = None,
    label: Label = None,
    malicious: Malicious = None,
    benign: Benign = None,
    index_base: IndexBase = None,
    trust_pickle: TrustPickle = False,
) -> None:
    """Draft what an attacker may change, and at what price."""
    keywords = keywords_of(locals(), "data")
    from redan.api.drafting import draft_rules

    text = draft_rules(data, **keywords)
    say(*text.splitlines())
