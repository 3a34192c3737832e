"""`redan demo`: training and auditing a detector on synthetic data."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Option

from redan.cli.common import Jobs, Seed, progress_bar, report_line, say


def demo(
    out: Annotated[Path, Option(metavar="DIR", help="Where to put the demo's files.")] = Path("redan-demo"),
    seed: Seed = 0,
    jobs: Jobs = None,
) -> None:
    """Train a detector on synthetic Android apps, and audit it."""
    from redan.api.demonstration import BUDGET, demo
    from redan.report.commands import path_of, suggested
    from redan.report.terminal import audit_lines

    with progress_bar() as progress:
        run = demo(out, seed=seed, jobs=jobs, progress=progress)
    rows = run.trained.split.counts.rows
    say(f"The data is synthetic: {rows:,} generated Android apps. No figure below is about real ones.", "")
    say(*run.trained.lines(), "", *audit_lines(run.result.record), report_line(out))

    def as_words(*arguments: object) -> list[str]:
        return [str(path_of(each) if isinstance(each, Path) else each) for each in arguments]

    def command(*arguments: object) -> str:
        return "  redan " + shlex.join(as_words(*arguments))

    outputs = as_words("--test-out", out / "forest-test.csv", "--out", out / "forest.redan")
    _, forest_test, _, forest = suggested(outputs, run=seed).words
    say(
        "",
        f"Next, edit what the attacker may do in {run.rules}, and audit again:",
        command("audit", run.model, run.test, "--rules", run.rules, "--budget", BUDGET, "--fpr", 0.01),
        "Train and audit another kind of detector. Your own labelled CSV can stand in for the first file:",
        command("train", run.apps, "--model", "forest", "--test-out", forest_test, "--out", forest),
        command("audit", forest, forest_test, "--rules", run.rules, "--budget", BUDGET, "--limit", 100),
        "Draft rules for a table:",
        command("rules", run.apps),
    )
