"""Errors that reach a Python caller name keywords, where the command's name options.

Every message in Redan spells an option as the command does, as in "Give --index-base 0". The functions of
`redan.api` reword it for their callers: "Give index_base=0". The command prints the original.
"""

import inspect
import re
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Literal, ParamSpec, TypeVar, get_args, get_origin

from redan.core.errors import InputError

P = ParamSpec("P")
R = TypeVar("R")

# Quoted text, which is the user's own or a command to run; or an option and the word after it.
_QUOTED_OR_OPTION = re.compile(r"`[^`]*`|(?<!\w)'[^']*'|(?<![\w/-])--([a-z][a-z-]*[a-z])(?: ([\w.]*\w))?")


def keywords_in_errors(function: Callable[P, R]) -> Callable[P, R]:
    """Decorate a public function, so that its InputErrors name its keywords."""

    @wraps(function)
    def reworded(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except InputError as error:
            original = error.for_command()
            error.args = (as_keywords(original, inspect.signature(function).parameters),)
            error.command_message = original
            raise

    return reworded


def as_keywords(message: str, parameters: Mapping[str, inspect.Parameter]) -> str:
    """The message, with each option that is one of `parameters` spelled as a keyword."""

    def reword(match: re.Match[str]) -> str:
        name, word = (match[1] or "").replace("-", "_"), match[2]
        if name not in parameters:
            return match[0]
        if word == "is":
            return f"{name} is"
        if word in _choices(parameters[name].annotation):
            return f"{name}={word!r}"
        if word and re.fullmatch(r"[\d.]+", word):
            return f"{name}={word}"
        keyword = f"{name}=True" if parameters[name].default is False else f"`{name}`"
        return f"{keyword} {word}" if word else keyword

    return _QUOTED_OR_OPTION.sub(reword, message)


def _choices(annotation: object) -> list[object]:
    """The values of a `Literal` annotation, or of those in a union."""
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for part in get_args(annotation) for choice in _choices(part)]
