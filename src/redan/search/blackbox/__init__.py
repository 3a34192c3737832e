"""The search on 0/1 features for a model that only gives scores."""

from redan.search.blackbox.search import ScoreSearch

__all__ = ["ScoreSearch"]
