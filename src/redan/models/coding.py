"""Categorical columns, which boosters read as whole-number codes and Redan holds as they were written."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from redan.core.arrays import Bools, Floats, Ints, Matrix, to_dense
from redan.core.errors import InputError
from redan.data.table import default_names, indicator
from redan.data.values import cells_by_value, empty_cell_value
from redan.models.detector import NotLowerable, Options
from redan.models.public_rows import Categories
from redan.models.trees import Nodes, Tree

# A split on a text column becomes one node for each category. Past this, the forest is too slow to search.
MOST_NODES = 5_000_000
# What a text cell holds when none of its indicators is set: a value that no model knows.
OTHER = "\x00other"


@dataclass(frozen=True)
class Coding:
    """How the model's columns follow from Redan's features. An unknown category is a missing cell."""

    # The features. A text column has one 0/1 indicator for each value.
    names: tuple[str, ...] | None
    # The first feature of each of the model's columns, and then the number of features.
    starts: Ints
    # Text columns: the code of each indicator, or NaN. The first indicator that is set decides.
    texts: Mapping[int, Floats] = field(default_factory=dict)
    # Columns whose categories are numbers: the number that each code stands for.
    numbers: Mapping[int, Floats] = field(default_factory=dict)
    # The indicators of values that the model never saw.
    unknown_values: frozenset[str] = frozenset()

    @classmethod
    def of(cls, names: Sequence[str] | None, width: int, known: Categories, options: Options) -> Self:
        """The coding of a model with these columns, which stores the categories `known`."""
        data = options.data
        if names is None or not known or holds_codes(names, options):
            return cls(None if names is None else tuple(names), np.arange(width + 1))
        features: list[str] = []
        starts = [0]
        texts = {}
        numbers = {}
        unknown = set()
        for column, name in enumerate(names):
            categories = known.get(column, ())
            if categories and is_text(name, categories, options):
                cells = cells_by_value(
                    data.categories.get(name, ()), data.originals.get(name, {}), categories
                )
                # The data's own values come first, in its order.
                values = list(dict.fromkeys([*data.categories.get(name, ()), *cells]))
                codes = {category: code for code, category in enumerate(categories)}
                texts[column] = np.array([codes.get(cells[value], np.nan) for value in values], np.float64)
                features += [indicator(name, value) for value in values]
                unknown |= {indicator(name, value) for value in unseen_values(cells, categories)}
            else:
                if categories:
                    numbers[column] = np.array(categories, np.float64)
                features.append(name)
            starts.append(len(features))
        return cls(tuple(features), np.array(starts), texts, numbers, frozenset(unknown))

    @property
    def width(self) -> int:
        """The number of features."""
        return int(self.starts[-1])

    @property
    def has_categories(self) -> bool:
        return bool(self.texts or self.numbers)

    def encode(self, X: Matrix) -> Matrix:
        """The rows as the library reads them."""
        if X.shape[1] != self.width:
            raise InputError(f"The model has {self.width:,} columns and the rows have {X.shape[1]:,}.")
        if not self.has_categories:
            return X
        cells = to_dense(X)
        coded = cells[:, self.starts[:-1]]
        for column, codes in self.texts.items():
            indicators = cells[:, self.starts[column] : self.starts[column + 1]]
            coded[:, column] = _first_marked(indicators > 0.5, codes)
        for column, values in self.numbers.items():
            coded[:, column] = _first_marked(coded[:, [column]] == values, np.arange(float(len(values))))
        return coded

    def rewrite(
        self, nodes: Nodes, sets: Mapping[int, Ints], span: Callable[[Ints], tuple[Floats, Floats]]
    ) -> Nodes:
        """The same trees over the features, with thresholds only. A node of `sets` goes left on its codes.

        `span` gives the least and the greatest cell that the library reads as each code.
        """
        if not sets and not self.has_categories:
            return nodes
        inner = nodes.left >= 0
        columns = nodes.feature
        on_categories = np.flatnonzero(inner & np.isin(columns, [*self.texts, *self.numbers])).tolist()
        ranges = {node: span(sets[node]) for node in sets.keys() - set(on_categories)}
        nodes = replace(nodes.copy(), feature=self.starts[np.where(inner, columns, 0)])
        chains: list[Tree] = []
        count = len(nodes.left)
        for node in on_categories:
            column = int(columns[node])
            codes = self.texts[column] if column in self.texts else np.arange(len(self.numbers[column]))
            goes_left = np.isin(codes, sets[node]) if node in sets else codes <= nodes.threshold[node]
            unlike_missing = (goes_left != nodes.missing_left[node]) & ~np.isnan(codes)
            # From here on, the right child is the one that missing cells take.
            if nodes.missing_left[node]:
                nodes.left[node], nodes.right[node] = nodes.right[node], nodes.left[node]
            nodes.missing_left[node] = False
            if column in self.numbers:
                values = self.numbers[column][unlike_missing]
                ranges[node] = (values, values)
                continue
            chains.append(_indicator_chain(nodes, node, unlike_missing, count))
            count += len(chains[-1].left)
            if count > MOST_NODES:
                raise NotLowerable("its text columns have too many categories")
        if chains:
            nodes = nodes.extended(Tree(*map(np.concatenate, zip(*chains, strict=True))))
        return nodes.on_sets(ranges)


def _indicator_chain(nodes: Nodes, node: int, goes_left: Bools, first_new: int) -> Tree:
    """New nodes, numbered from `first_new`, that ask after a text column's indicators in turn.

    The first indicator that is set decides by `goes_left`, and a row with none goes right. `node` is
    rewritten as the head of the chain.
    """
    length = int(np.flatnonzero(goes_left).max(initial=0)) + 1
    if_unset = np.append(first_new + np.arange(1, length), nodes.right[node])
    if_set = np.where(goes_left[:length], nodes.left[node], nodes.right[node])
    nodes.threshold[node] = 0.5
    nodes.missing_left[node] = True
    nodes.left[node], nodes.right[node] = if_unset[0], if_set[0]
    return Tree(
        feature=nodes.feature[node] + np.arange(length),
        threshold=np.full(length, 0.5),
        missing_left=np.ones(length, bool),
        left=if_unset,
        right=if_set,
        value=np.zeros(length),
    )


def holds_codes(names: Sequence[str], options: Options) -> bool:
    """Whether the data has no names, and so holds the codes already, as the library itself would assume."""
    given = options.data.names
    return bool(given) and given == default_names(len(given)) and tuple(names) != given


def is_text(name: str, categories: Sequence[object], options: Options) -> bool:
    """Whether a booster's categorical column has indicators, as opposed to one feature of numbers."""
    holds_strings = name in options.data.categories or (
        bool(categories) and name in options.data.numeric_strings
    )
    return holds_strings or not all(map(_is_number, categories))


def _is_number(category: object) -> bool:
    """Whether a category is a number, or the one way to write a whole number: "80", but not "080"."""
    return not isinstance(category, str) or (category.isdecimal() and str(int(category)) == category)


def unseen_values(cells: Mapping[str, object], categories: Sequence[object]) -> list[str]:
    """The values of a text column, missing cells aside, that are not among a model's `categories`."""
    known = set(categories)
    return [value for value, cell in cells.items() if not empty_cell_value(cell) and cell not in known]


def _first_marked(marks: Bools, codes: Floats) -> Floats:
    """For each row, the code of its first marked column, or NaN."""
    return np.where(marks.any(axis=1), codes[marks.argmax(axis=1)], np.nan)
