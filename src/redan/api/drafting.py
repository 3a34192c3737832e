"""`redan.draft_rules`: a first rules file for a table."""

from typing import TYPE_CHECKING

from redan.api.arguments import LabelValues, label_texts, model_options, paths_in
from redan.core.errors import listing
from redan.data import Labels, Table, read_table, table_from
from redan.models.detector import Options

if TYPE_CHECKING:
    from redan.training.leakage import Patterns


def draft_rules(
    X: object,
    y: object = None,
    *,
    model: object = None,
    preset: str | None = None,
    drop: "Patterns" = None,
    keep: "Patterns" = None,
    label: str | None = None,
    malicious: LabelValues = None,
    benign: LabelValues = None,
    index_base: int | None = None,
    trust_pickle: bool = False,
) -> str:
    """Draft rules for a table: what an attacker may change, and at what price.

    Args:
        X: The rows: an array, a sparse matrix, a pandas or Polars frame, or the paths of data files.
        y: Their labels, if `X` is in memory. They serve only to point out columns that give the label away.
        model: A fitted object or a model file. The draft then covers only the columns that it reads, and
            those that they follow from.
        preset: The preset to print: add-only, drebin, a flow format such as zeek or zeek+both-ends, or
            the path of a mapping of columns. By default a recognised flow format gets its own,
            and any other table a draft in which everything may change, with
            the relations found in its rows. "none" asks for that draft in any case.
        drop: Columns to leave out of the rules, as names or patterns such as "vt_*".
        keep: Columns to keep even if `drop` matches them, and not to point out as giving the label away.
        label: The label column, if Redan does not find it.
        malicious: The labels that mean malicious.
        benign: The labels that mean benign.
        index_base: The number of the first feature in an svmlight file: 0 or 1.
        trust_pickle: Whether to open a pickled model, which can run any code.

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
    if model is not None and not table.names:
        # Documents have features only once the model has split them into tokens.
        table = _as_model_reads(model, table, model_options(X, labels, Options(), trust_pickle, jobs=1))[0]
    table.require_features()
    selection = select_columns(table, drop=drop, keep=keep)
    # A column that gives the label away stays in the draft: an audit needs an entry for it.
    remarks = []
    if selection.leaks:
        remarks.append(f"These columns seem to give the label away: {listing(selection.leaks, 20)}.")
    features = features_by_column(table)
    dropped = {table.names[position] for name in selection.dropped for position in features[name]}
    read = None
    if model is not None:
        table, read = _as_model_reads(model, table, model_options(X, labels, Options(), trust_pickle, jobs=1))
    return draft(table, preset, remarks, read=read, dropped=dropped)


def _as_model_reads(model: object, table: Table, options: Options) -> tuple[Table, set[str]]:
    """The table, with any further columns that the model reads at its end, and the model's inputs."""
    from redan.models.inputs import open_readings

    aligned = open_readings(model, table, options)
    own = aligned.full_table.names
    whole = aligned.with_columns(own).table
    names = tuple(name for name in dict.fromkeys((*own, *whole.names)) if name in whole.position)
    return whole.keep(names), {aligned.table.names[column] for column in aligned.source}
