"""Ready-made rules. A preset is a function from a table to the rules for its columns."""

from collections.abc import Callable

from redan.data.table import BaseTable
from redan.rules.presets import android, cicflowmeter, flows
from redan.rules.schema import Rules

# A flow preset has the name of its layout. A docstring heads the file that `redan rules` prints.
PRESETS: dict[str, Callable[[BaseTable], Rules]] = {
    "add-only": android.add_only,
    "drebin": android.drebin,
    "argus": flows.argus,
    "cicflowmeter": cicflowmeter.cicflowmeter,
    "zeek": flows.zeek,
}
FLOW_PRESETS = ("argus", "cicflowmeter", "zeek")
