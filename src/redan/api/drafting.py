"""`redan.draft_rules`: a first rules file for a table."""

from typing import TYPE_CHECKING

from redan.api.arguments import LabelValues, label_texts, paths_in
from redan.core.errors import listing
from redan.data import Labels, Table, read_table, table_from

if TYPE_CHECKING:
    from redan.training.leakage import Patterns


def draft_rules(
    X: object,
    y: object = None,
    *,
    preset: str | None = None,
    drop: "Patterns" = None,
    keep: "Patterns" = None,
    label: str | None = None,
    malicious: LabelValues = None,
    benign: LabelValues = None,
    index_base: int | None = None,
) -> str:
    """Draft rules for a table: what an attacker may change, and at what price.

    Args:
        X: The rows: an array, a sparse matrix, a pandas or Polars frame, or the paths of data files.
        y: Their labels, if `X` is in memory. They serve only to point out columns that give the label away.
        preset: The preset to print: add-only, drebin, argus, cicflowmeter or zeek. By default a recognised
            flow layout gets its own, and any other table a draft in which everything may change. "none"
            asks for that draft in any case.
        drop: Columns to leave out of the rules, as names or patterns such as "vt_*".
        keep: Columns to keep even if `drop` matches them, and not to point out as giving the label away.
        label: The label column, if Redan does not find it.
        malicious: The labels that mean malicious.
        benign: The labels that mean benign.
        index_base: The number of the first feature in an svmlight file: 0 or 1.

    Returns:
        The text of a TOML rules file.
    """
    from redan.rules.draft import draft
    from redan.training.leakage import features_by_column, select_columns

    labels = Labels(column=label, malicious=label_texts(malicious), benign=label_texts(benign))
    if paths := paths_in(X):
        table = read_table(paths, labels, need_labels=False, index_base=index_base)
    else:
        table = X if isinstance(X, Table) else table_from(X, y, labels)
    selection = select_columns(table, drop=drop, keep=keep)
    # A column that gives the label away stays in the draft: an audit needs an entry for it.
    remarks = []
    if selection.leaks:
        remarks.append(f"These columns seem to give the label away: {listing(selection.leaks, 20)}.")
    if selection.dropped:
        features = features_by_column(table)
        dropped = {position for name in selection.dropped for position in features[name]}
        table = table.keep(
            tuple(name for position, name in enumerate(table.names) if position not in dropped)
        )
    return draft(table, preset, remarks)
