"""The manual's links lead somewhere, and the commands and options that it names exist."""

import os
import re

import pytest
from support.manual import CLI, PAGES, ROOT, anchors, inline, links, options, subcommand


@pytest.mark.parametrize("page", PAGES)
def test_links_and_anchors(page):
    for link in links(page):
        if not link.startswith("https://"):
            path, _, anchor = link.partition("#")
            target = os.path.normpath((ROOT / page).parent / path) if path else ROOT / page
            assert os.path.exists(target), link
            assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    assert set(PAGES[1:]) <= set(links("README.md"))


@pytest.mark.parametrize("page", PAGES)
def test_commands_and_options_in_the_text_exist(page):
    for code in (token.content for token in inline(page, "code_inline")):
        if code.startswith(("redan ", "--")):
            command, rest = subcommand(code.removeprefix("redan ").split())
            assert not (hasattr(command, "commands") and rest and rest[0].isalpha()), code
            assert set(re.findall(r"--[\w-]+", code)) <= options(command), code


def test_every_option_is_in_the_manual():
    text = "".join((ROOT / page).read_text(encoding="utf-8") for page in PAGES)
    assert {name for name in options(CLI) if name.startswith("--")} <= set(re.findall(r"--[\w-]+", text))


@pytest.mark.parametrize("page", ["docs/architecture.md", "docs/methods.md"])
def test_source_paths_in_the_text_exist(page):
    codes = (token.content for token in inline(page, "code_inline"))
    paths = [code for code in codes if re.fullmatch(r"\w+(/\w+)+(\.py)?", code)]
    assert paths
    for path in paths:
        assert (ROOT / path).exists() or (ROOT / "src/redan" / path).exists(), path
