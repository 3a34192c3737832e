"""Ready-made rules. A preset is a function from a table to the rules for its columns."""

from collections.abc import Callable

from redan.data.table import Table
from redan.rules.presets import android
from redan.rules.schema import Rules

# A flow preset has the name of the layout that it is for. Its docstring heads the file that `redan rules` prints.
PRESETS: dict[str, Callable[[Table], Rules]] = {
    "add-only": android.add_only,
    "drebin": android.drebin,
}
