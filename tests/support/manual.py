"""The README and docs/, as blocks, links and commands."""

import re
from pathlib import Path

import typer.main
from markdown_it import MarkdownIt

from redan.cli import app

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]
CLI = typer.main.get_command(app)


def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse((ROOT / page).read_text(encoding="utf-8"))


def inline(page, kind):
    return [child for token in tokens(page) for child in token.children or () if child.type == kind]


def links(page):
    images = [token.attrs["src"] for token in inline(page, "image")]
    return images + [token.attrs["href"] for token in inline(page, "link_open")]


def anchors(page):
    """As GitHub makes them from the headings."""
    every = tokens(page)
    titles = [every[at + 1].content for at, token in enumerate(every) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def subcommand(words):
    """The command that the words after `redan` name, and the words that are left."""
    command = CLI
    while words and words[0] in getattr(command, "commands", ()):
        command, words = command.commands[words[0]], words[1:]
    return command, words


def options(command):
    """Its own, and those of the commands under it."""
    own = {name for option in command.params for name in (*option.opts, *option.secondary_opts)}
    return own.union({"--help"}, *map(options, getattr(command, "commands", {}).values()))
