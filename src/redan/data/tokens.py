"""Turning a column of documents into sparse counts of their tokens, as a model's own tokenizer finds them."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace

import numpy as np
import polars as pl
from scipy import sparse

from redan.core import limits
from redan.core.arrays import Matrix, take_columns, to_csr
from redan.core.errors import InputError, first_line, listing
from redan.data import roles
from redan.data.cells import canonical_csr, downcast
from redan.data.table import BaseTable, Table, TableT, indicator


@dataclass(frozen=True)
class Tokenizer:
    """How a model reads one column of documents."""

    # The column's name. It is None if the model takes nothing but the documents.
    column: str | None
    split: Callable[[Iterable[str]], Iterable[str]]
    # The tokens that the model knows. It is None if every token counts.
    vocabulary: Collection[str] | None
    # Whether a token counts once, however often it occurs.
    binary: bool

    @property
    def prefix(self) -> str:
        """What comes before a token in its feature's name, as for a list column of a file."""
        return "" if self.column is None else f"{self.column}::"


def with_tokens(table: TableT, tokenizer: Tokenizer) -> TableT:
    """The table, with a feature for each token in place of the documents. One without documents stays."""
    column = _document_column(table, tokenizer)
    if column is None:
        _require_whole_names(table, tokenizer)
        if table.lost_repeats and not tokenizer.binary:
            raise InputError(
                f"A list in {table.source} repeats a token. The model counts repeats, but a file's lists are "
                "read as 0/1 features. Give the tokens as a column of text, or pass the lists in Python."
            )
        return table

    def documents(chunk: Table) -> list[list[str]]:
        if column in table.categories:
            values = table.categories[column]
            places = np.array([table.position[indicator(column, value)] for value in values])
            cells = [values[code] for code in to_csr(take_columns(chunk.X, places)).indices]
        else:
            cells = chunk.side_column(column).to_list()
        try:
            return [list(tokenizer.split(cell or "")) for cell in cells]
        except Exception as error:
            raise InputError(
                f"The model cannot split the documents in {column!r} of {table.source}: {first_line(error)}. "
                "Give them as you did for training."
            ) from error

    tokens = tokenizer.vocabulary
    if tokens is None:
        tokens = {token for chunk in table.chunks(side=True) for own in documents(chunk) for token in own}
    limits.COLUMNS.check(len(tokens), table.source)
    code = {token: place for place, token in enumerate(sorted(tokens))}
    dropped = {indicator(column, value) for value in table.categories.get(column, ())}
    kept = [name for name in table.names if tokenizer.column is not None and name not in dropped]

    def counts(chunk: Table) -> Matrix:
        rows = [[code[token] for token in own if token in code] for own in documents(chunk)]
        codes = np.array([place for own in rows for place in own], np.int32)
        starts = np.cumsum([0, *map(len, rows)])
        found = canonical_csr(sparse.csr_array((np.ones(len(codes)), codes, starts), (len(rows), len(code))))
        others = take_columns(chunk.X, np.array([table.position[name] for name in kept], np.int64))
        return downcast(sparse.hstack([to_csr(others), found.sign() if tokenizer.binary else found], "csr"))

    made = table.remade(counts, side=True, names=(*kept, *(tokenizer.prefix + token for token in code)))
    categories = {name: values for name, values in table.categories.items() if kept and name != column}
    made = replace(made, named=True, categories=categories, implicit_zeros=table.implicit_zeros or not kept)
    return replace(made, tokenised=table.tokenised | {column}).noting(
        f"Features after all: the counts of {len(code):,} tokens in {column!r}. An edit adds or removes one."
    )


def _require_whole_names(table: BaseTable, tokenizer: Tokenizer) -> None:
    """A file's list column puts its own name before each string, which would then be another token."""
    if tokenizer.column is not None or table.tokenised or table.reread is None:
        return
    prefixes = {name.partition("::")[0] for name in table.names}
    is_known = any(name in (tokenizer.vocabulary or ()) for own in table.names for name in (own, own.lower()))
    if len(prefixes) == 1 and "::" in table.names[0] and not is_known:
        raise InputError(
            f"Every feature of {table.source} starts with '{min(prefixes)}::', which may be no part of the "
            "model's tokens. Give the tokens in a list column called `features`, or as a column of text."
        )


def _document_column(table: BaseTable, tokenizer: Tokenizer) -> str | None:
    """The column that is still to be split, if the table's features are not the tokens already."""
    side = table.first_chunk().side
    texts = [
        name for name in table.side_names if side is not None and side[name].dtype in (pl.String, pl.List)
    ]
    texts = [name for name in (*table.categories, *texts) if name not in table.tokenised]
    if tokenizer.column is not None:
        return tokenizer.column if tokenizer.column in texts else None
    has_numbers = len(table.names) > sum(map(len, table.categories.values()))
    texts = [
        name for name in texts if name not in (table.label, table.family) and not roles.names_label(name)
    ]
    if len(texts) > 1:
        texts = [name for name in texts if not roles.names_identifier(name)]
    if table.implicit_zeros or not texts or (has_numbers and table.zero_one.all()):
        return None
    if len(texts) > 1:
        raise InputError(
            f"The model takes one column of documents, and {table.source} has the text columns "
            f"{listing(texts)}. Give data with only that column and the labels."
        )
    return texts[0]
