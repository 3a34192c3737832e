"""Vectorizers of documents. The features are counts of words, from which a document can be made again.

A word is one of the vectorizer's own tokens, or the name of a feature in a table that lists features.
"""

import copy
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from sklearn.feature_extraction.text import CountVectorizer

from redan.core.arrays import Bools, Ints, Matrix, take_columns, to_csr
from redan.core.errors import InputError
from redan.data.tokens import Tokenizer
from redan.models.libraries.scikit._compat import Estimator
from redan.models.libraries.scikit.kinds import sklearn_name

VECTORIZERS = {"CountVectorizer", "TfidfVectorizer", "HashingVectorizer", "FeatureHasher"}
_Join = Callable[[list[str]], Iterable[str]]
# The ways to make a document of words, of which the first that the vectorizer takes apart again is used.
_JOINS: tuple[_Join, ...] = (*(separator.join for separator in " ,\n;|\t"), list)
# A row with more words than this has no document, and so no score.
_MOST_WORDS = 2**20


def tokenizer_of(vectorizer: Estimator, column: str | None) -> Tokenizer:
    if getattr(vectorizer, "input", "content") != "content":
        raise InputError(
            "The model's vectorizer opens files. Set its `input` to 'content', and give the texts."
        )
    split = vectorizer.build_analyzer() if hasattr(vectorizer, "build_analyzer") else _listed
    return Tokenizer(
        column, split, getattr(vectorizer, "vocabulary_", None), getattr(vectorizer, "binary", False)
    )


def _listed(document: Iterable[str]) -> Iterable[str]:
    """A `FeatureHasher` takes lists of tokens, which a column of text holds with spaces between them."""
    return document.split() if isinstance(document, str) else document


@dataclass(frozen=True)
class TokenColumn:
    """A column of documents. `features[k]` counts `words[k]`."""

    vectorizer: Estimator
    tokenizer: Tokenizer
    words: Sequence[str]
    join: _Join
    features: Ints

    @classmethod
    def of(cls, vectorizer: Estimator, column: str | None, names: Sequence[str]) -> Self:
        """The column for a table with the features `names`. Its `features` count from 0."""
        tokenizer = tokenizer_of(vectorizer, column)
        listed = [name.removeprefix(tokenizer.prefix) for name in names if name.startswith(tokenizer.prefix)]
        known = sorted(tokenizer.vocabulary or ())
        for join in _JOINS if hasattr(vectorizer, "build_analyzer") else (list,):
            with suppress(TypeError, AttributeError):
                # Two more words show what a vectorizer makes of neighbours, though it knows no tokens yet.
                split = {word: list(tokenizer.split(join([word]))) for word in (*listed, *known, "ab", "cd")}
                apart = Counter(token for own in split.values() for token in own)
                is_additive = Counter(tokenizer.split(join(list(split)))) == apart
                if is_additive and all(split[token] == [token] for token in known):
                    break
        else:
            raise InputError(
                f"The model's {sklearn_name(vectorizer)} reads more than single tokens, as with n-grams. "
                "No token can then be edited by itself. Audit the later steps alone, on its output."
            )
        if tokenizer.vocabulary is not None:
            listed = [word for word in listed if any(token in tokenizer.vocabulary for token in split[word])]
            spelled = {split[word][0] for word in listed if len(split[word]) == 1}
            listed += [token for token in known if token not in spelled]
        return cls(vectorizer, tokenizer, listed, join, np.arange(len(listed)))

    def starting_at(self, first: int) -> Self:
        return replace(self, features=first + np.arange(len(self.words)))

    def valid(self, X: Matrix) -> Bools:
        """Whether each row's counts are those of some document. The values of a dict may be any numbers."""
        counts = to_csr(take_columns(X, self.features))
        if getattr(self.vectorizer, "input_type", "string") != "string":
            return np.isfinite(counts.sum(axis=1))
        wrong = counts.copy()
        wrong.data = 1.0 * (
            counts.data != np.clip(np.floor(counts.data), 0, 1 if self.tokenizer.binary else None)
        )
        return (wrong.sum(axis=1) == 0) & (counts.sum(axis=1) <= _MOST_WORDS)

    def documents(self, X: Matrix) -> list[object]:
        counts = to_csr(take_columns(X, self.features))
        words = np.array(self.words, object)
        rows = zip(
            *(np.split(part, counts.indptr[1:-1]) for part in (counts.indices, counts.data)), strict=True
        )
        return [self._document(words[places], numbers) for places, numbers in rows]

    def _document(self, words: Sequence[str], counts: Matrix) -> object:
        kind = getattr(self.vectorizer, "input_type", "string")
        if kind == "string":
            return self.join(np.repeat(words, counts.astype(np.int64)).tolist())
        pairs = list(zip(words, counts.tolist(), strict=True))
        return dict(pairs) if kind == "dict" else pairs

    def counted(self) -> Matrix:
        """The vectorizer's plain counts for the empty document, and then for each word alone."""
        plain = copy.copy(self.vectorizer)
        if self.tokenizer.binary:
            # A bucket is then 1 if any token falls in it, whatever their signs.
            plain.alternate_sign = False
        plain.binary, plain.norm = False, None
        documents = [
            self._document([], np.empty(0)),
            *(self._document([word], np.ones(1)) for word in self.words),
        ]
        count = CountVectorizer.transform if isinstance(plain, CountVectorizer) else type(plain).transform
        return to_csr(count(plain, documents))
