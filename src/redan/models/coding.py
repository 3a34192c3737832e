"""Categorical columns, which boosters read as whole-number codes and Redan holds as they were written."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from redan.core.arrays import Floats, Ints, Matrix, to_dense
from redan.core.errors import InputError
from redan.data.table import indicator, numbered
from redan.models.detector import NotLowerable, Options
from redan.models.trees import Nodes, Tree

_MOST_NODES = 5_000_000


@dataclass(frozen=True)
class Coding:
    """How the model's columns follow from Redan's features. An unknown category is a missing cell."""

    names: tuple[str, ...] | None
    # The first feature of each of the model's columns, and then the number of features.
    starts: Ints
    # Text columns: the code of each indicator, or NaN. The first indicator that is set decides.
    texts: Mapping[int, Floats] = field(default_factory=dict)
    # Columns whose categories are numbers: the number that each code stands for.
    numbers: Mapping[int, Floats] = field(default_factory=dict)

    @classmethod
    def of(
        cls, names: Sequence[str] | None, width: int, known: Mapping[int, Sequence[Any]], options: Options
    ) -> Self:
        """`known` lists, in the order of their codes, the categories that the model stores for a column."""
        # Rows without names hold the codes already, as the library itself would assume.
        unnamed = options.data.names and options.data.names == numbered(len(options.data.names))
        if names is None or not known or (unnamed and tuple(names) != options.data.names):
            return cls(None if names is None else tuple(names), np.arange(width + 1))
        features, starts, texts, numbers = [], [0], {}, {}
        for column, name in enumerate(names):
            categories = known.get(column, ())
            is_text = not all(map(_is_number, categories))
            if categories and (
                name in options.data.categories or (is_text and name not in options.data.names)
            ):
                code = {str(category).strip(): k for k, category in enumerate(categories)}
                code |= {str(category): k for k, category in enumerate(categories)}
                # An attacker can use a category that the model knows and no audited row has.
                seen = options.data.categories.get(name, ())
                held = {code.get(value) for value in seen}
                values = (*seen, *(str(category) for k, category in enumerate(categories) if k not in held))
                texts[column] = np.array([code.get(value, np.nan) for value in values], np.float64)
                features += [indicator(name, value) for value in values]
            else:
                if categories and not is_text:
                    numbers[column] = np.array(categories, np.float64)
                features.append(name)
            starts.append(len(features))
        return cls(tuple(features), np.array(starts), texts, numbers)

    @property
    def width(self) -> int:
        return int(self.starts[-1])

    def encode(self, X: Matrix) -> Matrix:
        """The rows as the library reads them."""
        if X.shape[1] != self.width:
            raise InputError(f"The model has {self.width:,} columns and the rows have {X.shape[1]:,}.")
        if not self.texts and not self.numbers:
            return X
        cells = to_dense(X)
        coded = cells[:, self.starts[:-1]]
        for column, codes in self.texts.items():
            coded[:, column] = _first(cells[:, self.starts[column] : self.starts[column + 1]] > 0.5, codes)
        for column, values in self.numbers.items():
            coded[:, column] = _first(coded[:, [column]] == values, np.arange(len(values)))
        return coded

    def rewrite(
        self, nodes: Nodes, sets: Mapping[int, Ints], span: Callable[[Ints], tuple[Floats, Floats]]
    ) -> Nodes:
        """The trees over Redan's features. A node of `sets` goes left on those codes.

        `span` gives the least and the greatest cell that the library reads as each code.
        """
        if not (sets or self.texts or self.numbers):
            return nodes
        inner = nodes.left >= 0
        coded = np.flatnonzero(inner & np.isin(nodes.feature, [*self.texts, *self.numbers])).tolist()
        ranges = {node: span(sets[node]) for node in sets.keys() - set(coded)}
        columns = nodes.feature
        nodes = replace(nodes.extended(Tree(*[[]] * 6)), feature=self.starts[columns * inner])
        chains: list[Tree] = []
        count = len(nodes.left)
        for node in coded:
            column = int(columns[node])
            codes = self.texts[column] if column in self.texts else np.arange(len(self.numbers[column]))
            left = np.isin(codes, sets[node]) if node in sets else codes <= nodes.threshold[node]
            differs = (left != nodes.missing_left[node]) & ~np.isnan(codes)
            # From here on, the right child is the one that missing cells take.
            if nodes.missing_left[node]:
                nodes.left[node], nodes.right[node] = nodes.right[node], nodes.left[node]
            nodes.missing_left[node] = False
            if column in self.numbers:
                ranges[node] = (self.numbers[column][differs],) * 2
                continue
            length = int(np.flatnonzero(differs).max(initial=0)) + 1
            onward = np.append(count + np.arange(1, length), nodes.right[node])
            settled = np.where(differs[:length], nodes.left[node], nodes.right[node])
            halves, features = np.full(length, 0.5), self.starts[column] + np.arange(length)
            chains.append(Tree(features, halves, np.ones(length), onward, settled, np.zeros(length)))
            nodes.threshold[node], nodes.missing_left[node] = 0.5, True
            nodes.left[node], nodes.right[node] = onward[0], settled[0]
            if (count := count + length) > _MOST_NODES:
                raise NotLowerable("its text columns have too many categories")
        if chains:
            nodes = nodes.extended(Tree(*map(np.concatenate, zip(*chains, strict=True))))
        return nodes.on_sets(ranges)


def _is_number(category: Any) -> bool:
    return not isinstance(category, str) or category.isdecimal()


def _first(marks: Any, codes: Any) -> Floats:
    return np.where(marks.any(axis=1), codes[marks.argmax(axis=1)], np.nan)
