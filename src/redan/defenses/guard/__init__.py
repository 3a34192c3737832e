"""A detector that notices when it is being probed."""

from redan.defenses.guard.guard import Alert, Answer, Guard
from redan.defenses.guard.settings import GuardSettings

__all__ = ["Alert", "Answer", "Guard", "GuardSettings"]
