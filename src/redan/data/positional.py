"""Matching by position, where the model or the table has no column names.

Nothing can confirm such a match, so it is made only where the input's own columns, in the input's own
order, fit the model in one way. Features that Redan derives or one-hot encodes have no such order, so the
model must show theirs by how well it separates the classes.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from redan.core import limits
from redan.core.arrays import Floats, Matrix, to_dense
from redan.core.errors import InputError, listing
from redan.data import roles
from redan.data.cells import to_numbers, to_text
from redan.data.delong import plausible_readings
from redan.data.features import FeatureBuilder
from redan.data.label_column import label_columns
from redan.data.table import BaseTable, Table, TableT, default_names, indicator


def shares_names(table: BaseTable, names: tuple[str, ...]) -> bool:
    """Whether a model's `names` can be matched to the table's. f0, f1, ... in order are no names."""
    if names == default_names(len(names)):
        return table.named and bool(names) and names[0] in table.position
    if not table.named:
        return all(name in table.position for name in names)
    has_header = table.columns != default_names(len(table.columns)) or not table.columns
    return has_header or set(_model_columns(names)) <= set(table.columns)


def by_position(
    table: TableT, names: tuple[str, ...] | None, width: int | None
) -> tuple[TableT, tuple[str, ...]]:
    """The table, and the names by which it has the model's inputs. The arguments are those of `align`."""
    if table.implicit_zeros and table.named:
        raise InputError(
            f"{table.source} lists features by name, but the model has no names to match them to. Fit it on "
            "named columns, or give the data as svmlight or NPZ in the model's column order."
        )
    width = width if names is None else len(names)
    if table.index_base_open and (width is None or width > len(table.names)):
        raise InputError(
            f"{table.source} never uses index 0, and nothing shows whether its indices start at 0, as "
            "scikit-learn's do, or at 1, as LIBSVM's do. Give --index-base 0 or --index-base 1."
        )
    if width is None:
        return table, table.names
    if table.implicit_zeros and len(table.names) < width:
        limits.COLUMNS.check(width, "The model")
        table = table.keep(default_names(width))
    if names is not None and names != default_names(width):
        return _under_model_names(table, names), names
    inputs = _numeric_inputs(table, width)
    if table.named:
        which = "columns" if len(inputs) == len(table.names) else "numeric columns"
        table = table.noting(
            f"The model has no column names, so the data's {which} are taken to be in its order."
        )
    return table, inputs


def in_model_order(table: TableT, width: int, score: Callable[[Matrix], Floats]) -> TableT:
    """The table with its encoded and derived features in the order that a model without names takes.

    That is Redan's own order if no usual one fits the labels better, or else the only one that fits them.
    """
    own = [name for name in table.columns if name in table.position]
    if table.in_model_order or not table.columns or not len(own) < len(table.names) == width:
        return table
    groups = {
        name: sorted(indicator(name, value) for value in values) for name, values in table.categories.items()
    }
    in_place = [each for name in table.columns for each in groups.get(name, [name]) if each in table.position]
    encoded = [each for name in table.columns for each in groups.get(name, ())]
    derived = sorted({*table.names} - {*in_place}, key=table.position.__getitem__)
    # Redan's own order, the input's, that of `pandas.get_dummies`, and that of a `ColumnTransformer`.
    orders = [table.names, in_place + derived, own + derived + encoded, encoded + own + derived]
    with suppress(InputError):
        orders.append(_numeric_inputs(table, width))
    distinct = list(dict.fromkeys(map(tuple, orders)))

    def scores_of(rows: Table) -> list[Floats]:
        cells = dict(zip(rows.names, to_dense(rows.X).T, strict=True))
        cells |= {
            name: to_numbers(rows.side_column(name))[0].to_numpy() for name in {*distinct[-1]} - {*cells}
        }
        return [score(np.column_stack([cells[name] for name in order])) for order in distinct]

    plausible = plausible_readings(table, scores_of)
    if not plausible or (plausible[0] and len(plausible) > 1):
        raise _unknown_order(table, width)
    order = distinct[plausible[0]]
    if set(order) != set(table.names):
        # The model reads the numeric identifiers, as `by_position` will find.
        return table
    return replace(table.keep(order), in_model_order=True).noting(
        f"The model fits the labels best with the features in this order: {listing(order, 8)}."
    )


def with_every_column(table: TableT) -> TableT:
    """The table with all the input's columns but the label as features, in order. `table` if they are.

    Text with too many values to encode only holds its column's place, with every cell missing.
    """
    own = set(table.columns)
    set_aside = [name for name in table.side_names if name in own and name != table.label]
    if not set_aside:
        return table
    categories = dict(table.categories)
    for name in set_aside:
        if name not in table.dtypes:
            cells = (to_text(chunk.side_column(name)).fill_null("") for chunk in table.chunks(side=True))
            values = {value for texts in cells for value in texts.unique().head(roles.MAX_CATEGORIES + 1)}
            categories[name] = ("",) if len(values) > roles.MAX_CATEGORIES else tuple(sorted(values))
    in_order: list[str] = []
    for column in table.columns:
        if column in categories:
            in_order += (indicator(column, value) for value in categories[column])
        elif column != table.label:
            in_order.append(column)
    # The features that a flow layout derives come last.
    names = tuple(dict.fromkeys([*in_order, *table.names]))

    def build(chunk: Table) -> Matrix:
        features = FeatureBuilder(len(chunk))
        features.add_matrix(chunk.X, chunk.names)
        for name in set_aside:
            cells = chunk.side_column(name)
            if name in categories:
                features.add_text(
                    cells.clear(len(cells)) if categories[name] == ("",) else cells, categories[name]
                )
            else:
                features.add_numbers(to_numbers(cells)[0])
        return features.join(names)

    return replace(table.remade(build, side=True, names=names), categories=categories).noting(
        f"Features after all, since the model reads the frame as it is: {listing(set_aside, 4)}."
    )


def is_numeric(table: BaseTable, name: str) -> bool:
    """Whether a side column holds nothing but numbers and missing cells."""
    return not any(to_numbers(chunk.side_column(name))[1].any() for chunk in table.chunks(side=[name]))


def _numeric_inputs(table: BaseTable, width: int) -> tuple[str, ...]:
    """The `width` columns that a model without names reads: the numeric features, or all numeric columns."""
    if (table.in_model_order or not (table.categories or table.layout)) and len(table.names) == width:
        return table.names
    features = tuple(name for name in table.columns or table.names if name in table.position)
    if len(features) == width:
        return features
    identifiers = _identifiers(table)
    numeric = {*features, *(name for name in identifiers if is_numeric(table, name))}
    # With text features, the model might as well read those, encoded, in place of the identifiers.
    if len(numeric) == width and not table.categories:
        return tuple(name for name in table.columns if name in numeric)
    if table.categories or (table.layout and len(table.names) == width):
        raise _unknown_order(table, width)
    raise _wrong_width(table, width, identifiers)


def _under_model_names(table: TableT, names: tuple[str, ...]) -> TableT:
    """A table that has no header, with its columns named as the model's."""
    if not table.categories and len(table.names) == len(names):
        return replace(table.renamed(dict(zip(table.names, names, strict=True))), named=True)
    theirs = _model_columns(names)
    features = {*table.names, *table.categories}
    identifiers = _identifiers(table)
    for chosen in (features, features.union(identifiers)):
        ours = [name for name in table.columns if name in chosen]
        if len(ours) == len(theirs):
            taken = set(theirs)
            clashes = {
                name: f"column {name}" for name in table.columns if name in taken and name not in chosen
            }
            return replace(table.renamed(clashes | dict(zip(ours, theirs, strict=True))), named=True)
    raise _wrong_width(table, len(theirs), identifiers)


def _model_columns(names: tuple[str, ...]) -> list[str]:
    """A model's columns in order, where the indicators of a text column count once."""
    return list(dict.fromkeys(name.partition("=")[0] for name in names))


def _identifiers(table: BaseTable) -> list[str]:
    """The side columns that are not labels of any sort."""
    side = table.first_chunk().side
    labels = {table.label, *([] if side is None else label_columns(side).all)}
    own = set(table.columns)
    return [name for name in table.side_names if name not in labels and name in own]


def _unknown_order(table: BaseTable, width: int) -> InputError:
    made = list(table.categories) or [name for name in table.names if name not in table.columns]
    action = "encoded" if table.categories else "computed"
    return InputError(
        f"The model takes {width:,} columns and has no names for them, so nothing shows how "
        f"{listing(made, 4)} of {table.source} must be {action} for it. Give the numeric matrix that it "
        "reads, or fit it again on named columns."
    )


def _wrong_width(table: BaseTable, width: int, identifiers: list[str]) -> InputError:
    hint = "Give exactly the model's columns, in its order."
    if table.implicit_zeros:
        hint = (
            "Check --index-base, and that model and data belong together. If the model never saw the "
            "last features, train it on both files as one table, with --test-out."
        )
    elif identifiers:
        hint = f"Set aside, and not counted: {listing(identifiers, 12)}. {hint}"
    have = len(table.names) - sum(len(values) - 1 for values in table.categories.values())
    return InputError(f"The model takes {width:,} columns, but {table.source} has {have:,} features. {hint}")
