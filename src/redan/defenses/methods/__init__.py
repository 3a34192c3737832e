"""The hardening methods. A new one is a module here with a list named METHODS."""

from functools import cache

from redan.core.discovery import discover
from redan.core.errors import InputError, listing, suggestion
from redan.defenses.task import Method


@cache
def methods() -> dict[str, Method]:
    """Every method by name, the most preferred first."""
    every = discover(__name__, "METHODS")
    return {method.name: method for method in sorted(every, key=lambda method: (method.rank, method.name))}


def method_named(name: str) -> Method:
    known = methods()
    if name not in known:
        hint = suggestion(name, known) or f" Choose from {listing(known, len(known))}."
        raise InputError(f"{name!r} is not a hardening method.{hint}")
    return known[name]
