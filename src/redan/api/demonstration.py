"""`redan.api.demo`: training and auditing a detector on synthetic Android apps."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from redan.api.arguments import PathLike
from redan.api.auditing import audit
from redan.auditor.result import Result
from redan.core.errors import InputError
from redan.core.output_kinds import MODEL, TABLE, result_outputs, starts_with
from redan.core.outputs import Output, atomic_write, check_outputs
from redan.core.progress import Progress, no_progress
from redan.data import table_from
from redan.data.writing import dump_table
from redan.report.commands import path_of, with_fresh_outputs
from redan.report.displayable import Displayable
from redan.report.document import Block, Command, Document, Facts, TerminalBlock

if TYPE_CHECKING:
    from redan.training.fit import Trained

KIND = "linear"
BUDGET = 5
# Without a receipt, a table of synthetic apps is known by its first column.
_APPS = replace(TABLE, may_be_identical=starts_with(rb"call::AccountManager\.getAuthToken,"))


@dataclass(frozen=True, repr=False)
class Demo(Displayable):
    """A detector of synthetic apps, its audit, and the files that the demo wrote."""

    trained: "Trained"
    result: Result
    apps: Path
    test: Path
    rules: Path
    model: Path

    def document(self) -> Document:
        rows = self.trained.split.counts.rows
        note = f"The data is synthetic: {rows:,} generated Android apps. No figure below is about real ones."
        report = self.result.document()
        *answers, facts = report.terminal
        assert isinstance(facts, Facts)
        page = Facts([("Report", str(self.model.with_name("report.html")))])
        terminal: list[TerminalBlock] = [note, *self.trained.document().terminal, *answers, [facts, page]]
        return replace(report, warnings=[note], terminal=[*terminal, self._next_steps()])

    def _next_steps(self) -> list[Block]:
        files = (self.apps, self.test, self.rules, self.model)
        new_files = (self.model.with_name("forest-test.csv"), self.model.with_name("forest.redan"))
        apps, test, rules, model, forest_test, forest = (str(path_of(path)) for path in (*files, *new_files))
        seed = self.result.record["seed"]
        outputs = with_fresh_outputs(["--test-out", forest_test, "--out", forest], run=seed).words
        _, forest_test, _, forest = outputs
        threat = ["--rules", rules, "--budget", str(BUDGET)]
        return [
            f"Next, edit what the attacker may do in {self.rules}, and audit again:",
            Command(["redan", "audit", model, test, *threat, "--fpr", "0.01"]),
            "Train and audit another kind of detector. "
            "Your own labelled CSV can stand in for the first file:",
            Command(["redan", "train", apps, "--model", "forest", *outputs]),
            Command(["redan", "audit", forest, forest_test, *threat, "--limit", "100"]),
            "Draft rules for a table:",
            Command(["redan", "rules", apps]),
        ]


def demo(
    out: PathLike = "redan-demo", *, seed: int = 0, jobs: int | None = None, progress: Progress = no_progress
) -> Demo:
    """Train a detector on synthetic Android apps, and audit it.

    Args:
        out: The folder for the data, rules, model and report. Rules that an earlier demo left there are kept.
        seed: Decides the apps, the split and the model.
        jobs: Threads; by default, one for each core.
        progress: Called with a stage, the steps done and the steps in all.
    """
    from redan.training.fit import train
    from redan.training.synthetic import RULES, synthetic_apps

    apps = Path(out, "synthetic-apps.csv")
    test = Path(out, "synthetic-test.csv")
    rules = Path(out, "rules.toml")
    model = Path(out, "model.redan")
    outputs = [Output(apps, _APPS), Output(test, _APPS), Output(model, MODEL)]
    everything = [*outputs, *result_outputs(out, "audit")]
    # The names are common ones, so only an earlier demo's files are written over.
    taken = [path for path in (rules, *(output.path for output in everything)) if path.exists()]
    if taken and not apps.exists():
        raise InputError(f"{taken[0]} exists, and no demo wrote it. Give --out a new folder.")
    check_outputs(*everything)
    if not rules.exists():
        outputs.append(Output(rules, TABLE))

    table = table_from(synthetic_apps(seed=seed))
    trained = train(table, KIND, refit=False, seed=seed, progress=progress)
    with atomic_write(*outputs) as (apps_file, test_file, model_file, *rules_files):
        dump_table(table, apps_file, apps)
        dump_table(table.take(trained.split.test), test_file, test)
        model_file.write(trained.model.pack())
        for file in rules_files:
            file.write(RULES.encode())
    result = audit(model, test, rules=rules, budget=BUDGET, out=out, seed=seed, jobs=jobs, progress=progress)
    return Demo(trained=trained, result=result, apps=apps, test=test, rules=rules, model=model)
