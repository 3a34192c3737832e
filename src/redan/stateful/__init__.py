"""A detector that notices when it is being probed."""

from redan.stateful.guard import Alert, Answer, Guard
from redan.stateful.settings import GuardSettings

__all__ = ["Alert", "Answer", "Guard", "GuardSettings"]
