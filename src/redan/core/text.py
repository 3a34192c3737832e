"""Formatting for display: control characters, shares, counts and long names."""


def escape_controls(text: str) -> str:
    """The text with control characters spelled out, so that a column's name cannot drive a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def percent(part: float, whole: float = 1) -> str:
    """A share that reads 0% or 100% only when it is exactly that."""
    if not whole:
        return "undefined"
    if part in (0, whole):
        return f"{part / whole:.0%}"
    share = part / whole
    return "<0.1%" if share < 0.001 else ">99.9%" if share > 0.999 else f"{share:.1%}"


def plural(count: int, noun: str) -> str:
    """The count with its noun, as in `1 row` and `2,000 rows`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def shorten(text: str, most: int) -> str:
    """At most `most` characters. The middle goes, since long names tend to differ at either end."""
    return text if len(text) <= most else f"{text[: most // 2]}…{text[len(text) - (most - 1) // 2 :]}"
