"""An audit as one page that opens offline."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from redan.core.text import percent, printable
from redan.report.terminal import Record, answers, assumptions, meanings

# The plot's area within its picture.
LEFT, TOP, WIDTH, HEIGHT = 52, 12, 570, 250

_pages = Environment(
    loader=PackageLoader("redan.report"),
    autoescape=True,
    undefined=StrictUndefined,
    finalize=lambda value: printable(value) if type(value) is str else value,
    trim_blocks=True,
    lstrip_blocks=True,
)
_pages.globals["percent"] = percent


def audit_page(record: Record) -> str:
    """The page for what result.json holds."""
    return _pages.get_template("audit.html").render(
        record=record,
        summary=record["summary"],
        answers=answers(record),
        assumptions=assumptions(record),
        meanings=meanings(record),
        plot=_plot(record["curve"], record["budget"]),
    )


def _plot(curve: list[dict[str, float]], budget: float) -> dict[str, Any]:
    """Steps, since a share holds until the next cost at which it falls."""

    def x(cost: float) -> float:
        return round(LEFT + WIDTH * cost / (budget or 1), 1)

    def y(share: float) -> float:
        return round(TOP + HEIGHT * (1 - share), 1)

    ends = [x(point["budget"]) for point in curve[1:]] + [LEFT + WIDTH]
    proven, unbroken = (
        [
            f"{at},{y(point[key])}"
            for point, end in zip(curve, ends, strict=True)
            for at in (x(point["budget"]), end)
        ]
        for key in ("proven", "unbroken")
    )
    costs = [budget * k / 5 for k in range(6)] if budget else [0]
    return {
        "proven": " ".join(proven),
        "unbroken": " ".join(unbroken),
        "under": " ".join([f"{LEFT},{y(0)}", *proven, f"{LEFT + WIDTH},{y(0)}"]),
        "band": " ".join([*proven, *reversed(unbroken)]),
        "costs": [(x(cost), f"{cost:.3g}") for cost in costs],
        "shares": [(y(k / 4), f"{k / 4:.0%}") for k in range(5)],
        "left": LEFT,
        "right": LEFT + WIDTH,
        "bottom": y(0),
    }
