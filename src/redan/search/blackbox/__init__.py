"""Black-box searches: for models that give scores and have no form that can be bounded.

`search`, `binary` and `flip_sets` search 0/1 features, and `numeric` and `edit_space` numeric ones. They
prove only what they can enumerate.
"""

from redan.search.blackbox.search import ScoreSearch

__all__ = ["ScoreSearch"]
