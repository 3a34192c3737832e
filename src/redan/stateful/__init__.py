"""The guard: a stateful defense that notices queries near those that a detector has flagged."""

from redan.stateful.guard import Alert, Answer, Guard
from redan.stateful.settings import Block, GuardSettings

__all__ = ["Alert", "Answer", "Block", "Guard", "GuardSettings"]
