import shlex
from pathlib import Path
from typing import Annotated

from typer import Option

from redan.cli.common import Jobs, Seed, progress_bar, report_line, say

KIND, BUDGET = "linear", 5
FILES = ("synthetic-apps.csv", "synthetic-test.csv", "rules.toml", "model.redan")


def demo(
    out: Annotated[Path, Option(metavar="DIR", help="Where to put the demo's files.")] = Path("redan-demo"),
    seed: Seed = 0,
    jobs: Jobs = None,
) -> None:
    """Train a detector on synthetic Android apps, and audit it."""
    from redan import api
    from redan.auditor import result as results
    from redan.cli.train import summary
    from redan.core.atomic import check_outputs, replacing
    from redan.core.errors import InputError
    from redan.data import table_from, write_table
    from redan.report.terminal import audit_lines
    from redan.training.fit import train
    from redan.training.synthetic import RULES, synthetic_apps

    apps, test, rules, model = paths = [out / name for name in FILES]
    outputs = [*paths, *(out / name for name in results.FILES)]
    check_outputs(*outputs)
    # The names are common ones, so only an earlier demo's files are written over.
    if not apps.exists() and (taken := next((path for path in outputs if path.exists()), None)):
        raise InputError(f"{taken} exists, and no demo wrote it. Give --out a new folder.")
    edited = rules.exists() and rules.read_bytes() != RULES.encode()

    table = table_from(synthetic_apps(seed=seed))
    with progress_bar() as progress:
        trained = train(table, KIND, refit=False, seed=seed, progress=progress)
        with replacing(apps, test, model, *([] if edited else [rules])) as scratch:
            write_table(table, scratch[0])
            write_table(table.take(trained.split.test), scratch[1])
            scratch[2].write_bytes(trained.model.pack())
            if not edited:
                scratch[3].write_bytes(RULES.encode())
        result = api.audit(
            model, test, rules=rules, budget=BUDGET, out=out, seed=seed, jobs=jobs, progress=progress
        )

    def command(*words: object) -> str:
        return "  redan " + shlex.join(
            f"./{w}" if isinstance(w, Path) and str(w)[0] == "-" else str(w) for w in words
        )

    say(
        f"The data is synthetic: {len(table):,} generated Android apps. No figure below is about real ones.",
        "",
    )
    say(*summary(trained), "", *audit_lines(result.record), report_line(out))
    forest, forest_test = out / "forest.redan", out / "forest-test.csv"
    say(
        "",
        f"Next, edit what the attacker may do in {rules}, and audit again:",
        command("audit", model, test, "--rules", rules, "--budget", BUDGET, "--fpr", 0.01),
        "Train and audit another kind of detector. Your own labelled CSV can stand in for the first file:",
        command("train", apps, "--model", "forest", "--test-out", forest_test, "--out", forest),
        command("audit", forest, forest_test, "--rules", rules, "--budget", BUDGET, "--limit", 100),
        "Draft rules for a table:",
        command("rules", apps),
    )
