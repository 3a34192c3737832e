"""The blocks of a report, which `html`, `markdown` and `text` render. Strings are text, never markup."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

# A colour's meaning: proven or held, undecided, evaded or broken, and missed or for reference.
Tone = Literal["good", "doubt", "bad", "quiet"]
Scale = Literal["linear", "log", "share"]
# The heading of the section whose first step the first screen names.
NEXT_STEPS = "What to do next"

# A cell that starts with a number. A column is numeric if more than this share of its cells do.
_FIGURE = re.compile(r"[-+<>≤≥]? ?\d.{0,44}")
_NUMERIC_SHARE = 0.6


@dataclass(frozen=True)
class Facts:
    """Short titles, each with its sentence."""

    items: Sequence[tuple[str, str]]


@dataclass(frozen=True)
class Figures:
    """Up to four key figures, shown large: the figure, what it counts, and its tone."""

    items: Sequence[tuple[str, str, Tone | None]]


@dataclass(frozen=True)
class Breakdown:
    """Counts that make up a whole, as key figures over a bar. A caption goes with each set of counts."""

    parts: Sequence[tuple[str, Tone | None]]
    # One for each position of the page's budget slider. The last is the result.
    stops: Sequence[tuple[str, Sequence[int]]]
    # Further bars to compare with it, each with a title as well.
    others: Sequence[tuple[str, str, Sequence[int]]] = ()


@dataclass(frozen=True)
class Bullets:
    items: Sequence[str]


@dataclass(frozen=True)
class ColumnLayout:
    """How a terminal sets a column: the spaces before it, its least width, and its alignment."""

    gap: int = 2
    width: int = 0
    right: bool = False


@dataclass(frozen=True)
class TextTable:
    """Columns of numbers are aligned to the right. A row of one cell is a heading for the rows below it."""

    head: Sequence[str]
    rows: Sequence[Sequence[str]]
    caption: str = ""
    searchable: bool = False
    # For a terminal, in place of the usual layout. With it, `head` may be empty.
    layout: Sequence[ColumnLayout] = ()
    # From `lookup.pack`: an audit's rows, which the page's search finds by number.
    packed_rows: str = ""

    @property
    def numeric(self) -> list[bool]:
        """For each column, whether it holds figures."""
        full = [row for row in self.rows if len(row) == len(self.head)]
        figures = [
            [bool(_FIGURE.fullmatch(row[at])) for row in full if row[at] not in ("", "-")]
            for at in range(len(self.head))
        ]
        return [sum(found) > _NUMERIC_SHARE * len(found) for found in figures]


@dataclass(frozen=True)
class Command:
    """Something to run, and why. The words are quoted for the shell when shown."""

    words: Sequence[str]
    why: str = ""

    @property
    def line(self) -> str:
        return shlex.join(self.words)


@dataclass(frozen=True)
class Series:
    name: str
    x: Sequence[float]
    y: Sequence[float | None]
    # With `high`, the band between `y` and it is shaded; with `low` too, the band between those two.
    high: Sequence[float] | None = None
    low: Sequence[float] | None = None
    tone: Tone | None = None
    dashed: bool = False


@dataclass(frozen=True)
class Lines:
    """On the scale "share", values from 0 to 1 are shown as percentages."""

    series: Sequence[Series]
    x_label: str
    y_label: str
    caption: str = ""
    x_scale: Scale = "linear"
    y_scale: Scale = "linear"
    style: Literal["lines", "steps", "points"] = "lines"


@dataclass(frozen=True)
class Bars:
    """A group of bars for each label, with one bar for each named series."""

    labels: Sequence[str]
    series: Sequence[tuple[str, Sequence[float | None]]]
    value_label: str
    caption: str = ""
    scale: Scale = "linear"


@dataclass(frozen=True)
class Heat:
    rows: Sequence[str]
    columns: Sequence[str]
    values: Sequence[Sequence[float | None]]
    value_label: str
    caption: str = ""
    scale: Scale = "linear"


@dataclass(frozen=True)
class Section:
    """It can stand among another section's blocks. A folded one opens on a click."""

    heading: str
    blocks: Sequence["Block"]
    folded: bool = False


# Only the page draws charts, so a figure that matters also belongs in a table or a sentence.
Chart = Lines | Bars | Heat
# A bare string is a paragraph.
Block = str | Figures | Breakdown | Facts | Bullets | TextTable | Command | Chart | Section
# In a terminal, the blocks of a list follow each other with no empty line between them.
TerminalBlock = Block | list[Block]


@dataclass(frozen=True)
class Document:
    # What was examined: "Audit of XGBoost, 100 trees".
    subject: str
    # The finding, for someone who never ran Redan. Its first sentence is the page's headline.
    verdict: str
    # The rest of the first screen: the key figures, what they rest on, and the one chart that matters most.
    lead: Sequence[Block]
    sections: Sequence[Section] = ()
    # What a terminal shows, where that is less than the whole document.
    terminal: Sequence[TerminalBlock] = ()
    # Above the verdict: judgements of a few words, and sentences without which the figures would mislead.
    badges: Sequence[tuple[str, Tone]] = ()
    warnings: Sequence[str] = ()
    # Below it: what a reader who decides needs, such as the requirement and the main assumption.
    brief: Sequence[tuple[str, str]] = ()

    @property
    def headline(self) -> tuple[str, str]:
        """The verdict's first sentence, and the others."""
        first, stop, rest = self.verdict.partition(". ")
        return (first + stop.strip(), rest) if " " in first else (self.verdict, "")

    @property
    def next_step(self) -> str | None:
        """The most pressing step, as a sentence."""
        match next((section.blocks for section in self.sections if section.heading == NEXT_STEPS), ()):
            case [Command(why=step) | Bullets([step, *_]) | str(step), *_] if step:
                return step.removesuffix(":").removesuffix(".") + "."
        return None
