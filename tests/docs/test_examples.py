"""Every block of the manual is run, or checked as far as a test can.

Each page starts from the same small files, and training is cut short.
"""

import importlib
import io
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from contextlib import ExitStack, redirect_stdout
from functools import partial
from pathlib import Path

import pytest
import yaml
from support.adv_bot_flows import binetflow
from support.hardening_tables import small_fits
from support.manual import PAGES, ROOT, subcommand, tokens
from support.scan_detectors import little_work
from support.serving import served
from support.tutorial_files import write_tutorial_files

from redan.cli import main
from redan.rules.schema import parse_rules
from redan.training import synthetic

# Commands that are parsed and not run, and why.
NOT_RUN = {
    r"^redan serve .*--redis|--follow": "it never returns",
    r"--scheduler": "it needs a cluster",
    r"^redan reproduce": "a study takes minutes",
    r"^redan scan lab": "its delays are real",
}
# Options that are added to make a command brief.
BRIEF = {r"^redan scan (audit|harden)": "--ports 20 --sources 1", r"^redan scan harden": "--rounds 1"}
SERVICE = "http://127.0.0.1:8000"


def redan(words, patch, status=0):
    """Run a command in this process, and give its standard output."""
    patch.setattr(sys, "argv", words)
    with redirect_stdout(io.StringIO()) as said, pytest.raises(SystemExit) as stop:
        main()
    assert stop.value.code == status
    return said.getvalue()


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """A smaller `redan demo --out demo`, and files that stand for the reader's."""
    folder = tmp_path_factory.mktemp("manual")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(synthetic, "synthetic_apps", partial(synthetic.synthetic_apps, 1000))
        redan(["redan", "demo", "--out", str(folder / "demo")], patch)
    binetflow(folder / "capture.binetflow", 42, 0)
    write_tutorial_files(folder)
    return folder


class Reader:
    """Follows one page from the top. An unknown language or program is an error."""

    def __init__(self, patch, stack):
        self.patch, self.stack, self.names, self.service = patch, stack, {}, None

    def follow(self, language, text):
        match language:
            case "python":
                exec(text, self.names)
            case "sh" | "":
                for line in text.replace("\\\n", "").splitlines():
                    self.shell(line)
            case "console":
                for line in re.findall(r"^\$ (.*)", text, re.MULTILINE):
                    self.shell(line)
            case "yaml":
                self.workflow(yaml.safe_load(text)["jobs"]["gate"]["steps"])
            case "toml":
                parse_rules(tomllib.loads(text), "the page")
            case "json":
                json.loads(text)
            case _:
                assert language == "text", "output is marked as text"
                assert not re.search(r"^redan ", text, re.MULTILINE), "a command is marked as sh"

    def workflow(self, steps):
        """The steps of a GitHub workflow, in a repository that holds the demo's files."""
        files = {"model.redan": ["released.redan", "candidate.redan"], "synthetic-test.csv": ["test.csv"]}
        for source, names in (files | {"rules.toml": ["rules.toml"]}).items():
            for name in names:
                shutil.copy(f"demo/{source}", name)
        for step in steps:
            if step.get("run", "").startswith("redan"):
                self.shell(step["run"])
        assert "baseline" in Path("$GITHUB_STEP_SUMMARY").read_text()

    def shell(self, line):
        words, target = split(line)
        match words:
            case []:
                pass
            case ["redan", *_] if any(re.search(pattern, shlex.join(words)) for pattern in NOT_RUN):
                parse(words)
            case ["redan", "serve", model, *_]:
                parse(words)
                self.service = self.stack.enter_context(served(Path(model)))
            case ["redan", *_]:
                words = [self.service.url if word == SERVICE else word for word in words]
                brief = [more for pattern, more in BRIEF.items() if re.search(pattern, line)]
                said = redan([*words, *" ".join(brief).split()], self.patch)
                Path(target or os.devnull).write_text(said, encoding="utf-8")
            case ["curl", "--json", body, url] if url.startswith(SERVICE):
                self.service.post(url.removeprefix(SERVICE), json=json.loads(body)).raise_for_status()
            case ["export", setting]:
                self.patch.setenv(*setting.split("="))
            case ["(umask", *_]:
                subprocess.run(line, shell=True, check=True)
            case _:
                check(words)


def split(line):
    """A command's words, and the file that its output goes to."""
    words = shlex.split(line, comments=True)
    return (words[:-2], words[-1]) if words[-2:-1] in ([">"], [">>"]) else (words, None)


def parse(words):
    command, rest = subcommand(words[1:])
    assert words[0] == "redan" and not hasattr(command, "commands")
    command.make_context("redan", rest)


def check(words):
    """A command that installs, builds, measures or starts a cluster: what it names must exist."""
    match words:
        case ["make", target]:
            assert f"\n{target}:" in (ROOT / "Makefile").read_text()
        case ["pip", "install", what] if found := re.fullmatch(r"\.(?:\[(.*)\])?", what):
            extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
            assert not found[1] or set(found[1].split(",")) <= set(extras)
        case ["python", "-m", "benchmarks", name, *rest]:
            modules = (name.replace("-", "_"), "support/common")
            source = "".join((ROOT / f"benchmarks/{module}.py").read_text() for module in modules)
            assert all(word in source for word in rest if re.fullmatch(r"[a-z-][\w-]*", word))
        case ["dask", "scheduler" | "worker" as name, *rest]:
            importlib.import_module(f"distributed.cli.dask_{name}").main.make_context(name, rest)
        case _:
            pytest.fail("the manual runs a program that this test does not know")


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_run(page, prepared, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(prepared, tmp_path / "reader"))
    small_fits(monkeypatch)
    little_work(monkeypatch)
    with ExitStack() as stack:
        reader = Reader(monkeypatch, stack)
        for block in tokens(page):
            if block.type in ("fence", "code_block"):
                print(f"{page}, line {block.map[0] + 1}:\n{block.content}")
                reader.follow(block.info, block.content)


def test_the_tutorials_gate_stops_a_model_that_forgot_a_family(prepared, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(prepared, tmp_path / "reader"))
    shutil.copy("forgetful.json", "candidate.json")
    *steps, gate = [block.content for block in tokens("docs/tutorial.md") if block.type == "fence"]
    reader = Reader(monkeypatch, None)
    for step in steps:
        reader.follow("sh", step)
    assert "nr_permissions" in tomllib.loads(Path("rules.toml").read_text())["derived"]
    audit, summarise = gate.replace("\\\n", "").splitlines()
    redan(shlex.split(audit), monkeypatch, status=1)
    reader.shell(summarise)
    summary = Path("summary.md").read_text()
    assert "Requirement NOT met" in summary and "clearly fell for 'spyware'" in summary


@pytest.mark.parametrize(
    "line",
    ["redan reproduce mtd --fast", "redan reproduce nothing", "redan audit none.redan demo", "make tea"],
)
def test_a_wrong_example_fails(line, prepared, monkeypatch):
    monkeypatch.chdir(prepared)
    with pytest.raises(Exception, match=r"No such option|is not one of|assert"):
        Reader(monkeypatch, None).shell(line)
