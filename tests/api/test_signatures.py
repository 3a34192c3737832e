"""The functions of `redan.api` document their parameters, and take their commands' options as keywords."""

import inspect
import re

import pytest

from redan import api
from redan.cli import app, scan

FUNCTIONS = [name for name in api.__all__ if not isinstance(getattr(api, name), type)]
COMMANDS = {
    prefix + command.callback.__name__: command.callback
    for prefix, group in (("", app), ("scan_", scan.app))
    for command in group.registered_commands
}
COMMANDS["draft_rules"] = COMMANDS.pop("rules")
# Arguments that the function takes by position under another name, and options that choose what is printed.
RENAMED = {"data": "X", "folders": "runs"}
PRINTING = {"markdown", "csv"}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_documents_exactly_its_parameters(name):
    function = getattr(api, name)
    section = inspect.getdoc(function).partition("Args:\n")[2].partition("\n\n")[0]
    entries = re.findall(r"^    (\w[\w, ]*|\*\w+):", section, re.MULTILINE)
    documented = {word for entry in entries for word in re.findall(r"\w+", entry)}
    assert documented == set(inspect.signature(function).parameters)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_option_of_a_command_is_a_keyword_of_its_function(name):
    keywords = inspect.signature(getattr(api, name)).parameters
    options = set(inspect.signature(COMMANDS[name]).parameters) - PRINTING
    assert {option for option in options if not {option, RENAMED.get(option)} & keywords.keys()} == set()


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_and_its_function_have_the_same_defaults(name):
    keywords = inspect.signature(getattr(api, name)).parameters
    for option in inspect.signature(COMMANDS[name]).parameters.values():
        if option.name not in keywords or option.default is option.empty:
            continue
        default = keywords[option.name].default
        # Typer gives None for a list that is left out, and the command then passes the function's default.
        if option.default is None and default is not None and "list[" in str(option.annotation):
            continue
        assert option.default == default or str(option.default) == default, option.name
