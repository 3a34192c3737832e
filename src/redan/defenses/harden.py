"""Hardening: choose a method, fit it, set the threshold, and judge it on held-out rows."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import cast

import numpy as np
from threadpoolctl import threadpool_limits

from redan.auditor.settings import AuditSettings
from redan.core.arrays import Ints, Matrix, take_columns
from redan.core.errors import InputError, listing
from redan.core.output_kinds import EXPORT
from redan.core.outputs import Output, write_output
from redan.core.progress import Progress
from redan.core.stats import fewest_benign
from redan.core.text import plural
from redan.data import Table
from redan.defenses.baseline import baseline, family_emphasis
from redan.defenses.choice import Candidate, build, calibration_rows, choose, fpr_interval
from redan.defenses.columns import HardeningColumns, columns_for_data, columns_like
from redan.defenses.evaluation import HeldOutEvaluation
from redan.defenses.export import check_format, export_bytes, exporter_for
from redan.defenses.like import RETRAINED, TrainingRecipe, recipe_of
from redan.defenses.methods import method_named, methods
from redan.defenses.record import HardeningRecord, HardeningSetting
from redan.defenses.task import Task
from redan.defenses.view import Report
from redan.models.detector import Detector, Options
from redan.models.forms import Dense, Forest, Linear, Lowered, Pool
from redan.models.inputs import open_inputs
from redan.models.missing import as_trained, filling_unset
from redan.models.saved import Model
from redan.report import commands
from redan.report.records import ResolvedRules
from redan.rules.choose import RulesSource
from redan.rules.resolve import as_resolved
from redan.training.fit import CHECKED_ROWS
from redan.training.holdout import Holdout
from redan.training.kinds import kind_named
from redan.training.leakage import Patterns
from redan.training.splits import MIN_PER_CLASS, SplitMethod, labels_of

# A hardened model's false-positive rate is built into its scores, so its threshold is always this.
THRESHOLD = 0.5
# The most rows and cells of `Hardened.sample`.
SAMPLE_ROWS = 20_000
SAMPLE_CELLS = 2**22


@dataclass(frozen=True)
class HardenOptions:
    """The options that shape a hardened model. `redan.harden` describes them."""

    budget: float | Sequence[float] | None = None
    fpr: float = 0.01
    method: str | None = None
    like: object = None
    refit: bool = True
    test_share: float = 0.3
    split: SplitMethod = "auto"
    seed: int = 0
    # The file that it will be exported to, so that a format that cannot hold it is refused before any work.
    export: Path | None = None
    drop: Patterns = None
    keep: Patterns = None

    def __post_init__(self) -> None:
        # The audit's settings check the ranges of the options that the two share.
        for budget in self.budgets:
            AuditSettings(budget=budget, fpr=self.fpr, seed=self.seed)
        if self.method not in (None, "auto"):
            method_named(str(self.method))
        if self.export is not None:
            exporter_for(self.export)

    @property
    def budgets(self) -> list[float | None]:
        """Each budget as it was given. None is the rules' own."""
        return np.ravel(np.array(self.budget, object)).tolist() or [None]

    def flags(self) -> list[str]:
        """As options of the command, apart from the budget and the files that it writes."""
        changed = {
            name: getattr(self, name)
            for name in ("method", "test_share", "split", "drop", "keep", "seed")
            if getattr(self, name) != getattr(HardenOptions, name)
        }
        like = None if self.like is None else commands.path_of(self.like) or "MODEL"
        return commands.flags(fpr=self.fpr, like=like, **changed)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Hardened(Model):
    """A hardened model, with the evidence for it."""

    # Positions, among the rows given, of those that the report is about.
    held_out: Ints
    # The columns that it does not learn from, each with the reason.
    left_out: Mapping[str, str]
    # Training rows, which give an export's trees their covers, and on which it is compared with the model.
    sample: Matrix
    setting: HardeningSetting = field(default_factory=HardeningSetting)
    # Sentences for the user about how the data was read.
    notes: tuple[str, ...] = ()

    @property
    def report(self) -> Report:
        """Before and after, on held-out rows. A saved file keeps its record under `recipe["report"]`."""
        return Report(self.recipe["report"], self.setting)

    def _repr_html_(self) -> str:
        return self.report._repr_html_()

    def exported(self, path: str | os.PathLike[str]) -> bytes:
        """The bytes of an export to `path`, checked in the library that will run it."""
        return export_bytes(self, Path(path), self.sample)

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write the model and its threshold for ONNX (.onnx), XGBoost (.json, .ubj) or LightGBM (.txt)."""
        write_output(Output(Path(path), EXPORT), self.exported(path))


def harden_table(
    rows: Table | Holdout, rules: RulesSource, settings: HardenOptions, options: Options, progress: Progress
) -> Hardened:
    """Build a detector that holds against the rules. `options` say how to open `settings.like`."""
    holdout = rows if isinstance(rows, Holdout) else Holdout.of(rows)
    table = holdout.table
    if settings.like is None:
        columns = columns_for_data(table, rules, settings.drop, settings.keep)
    else:
        columns = columns_like(settings.like, table, rules, settings.drop, settings.keep, options)
    table = columns.table
    budget, *higher_budgets = sorted({columns.threat.budget_for(each) for each in settings.budgets})
    all_rows = Task(
        table=as_trained(table),
        threat=columns.threat,
        budget=budget,
        higher_budgets=tuple(higher_budgets),
        fpr=settings.fpr,
        inputs=columns.learnable,
        seed=settings.seed,
        jobs=options.jobs,
        progress=progress,
    )
    visible = all_rows.visible_table
    parts = holdout.split(visible, settings.test_share, settings.seed, settings.split)
    task = _without_repeats(all_rows, holdout, parts.train)
    candidates, notes = _candidates(all_rows, settings, columns.users_model)
    notes = [*columns.selection.notes, *parts.notes, *notes]
    sizes = _family_sizes(holdout)

    # A library's sums depend on its number of threads. Ours are spent on whole fits, which keeps one result.
    with threadpool_limits(1):
        chosen, trials = choose(task, candidates)
        first_fit = next((trial.lowered for trial in trials if trial.candidate is chosen), None)
        task = replace(task, emphasis=family_emphasis(task, chosen, sizes, first_fit))
        model = _as_model(build(task, chosen), chosen, columns, parts.train, task.seed)
        before = baseline(task, columns, settings.like, parts.held)
        refitted = None
        if settings.refit:
            refitted = _refit(replace(all_rows, emphasis=task.emphasis), holdout, chosen, columns)
    if trials:
        notes.append(f"Validation rows chose {chosen} among {len(trials)} candidates.")
    if task.emphasis:
        whose = f" of {listing(task.emphasis)}" if len(sizes) > 1 else ""
        notes.append(f"Detection{whose} fell too far on validation rows, and was given more weight.")

    def over_table(hardened: Model) -> Detector:
        return open_inputs(hardened, table, Options(jobs=options.jobs), also=table.names).detector

    distinct, traffic = holdout.traffic(visible.X, before.unseen)
    held_out = before.unseen[distinct]
    evaluation = HeldOutEvaluation.of(task, columns.rules, table.take(held_out), traffic)
    was = evaluation.judge(before.detector, before.threshold, "Auditing the plain model")
    now = evaluation.judge(over_table(model), THRESHOLD, "Auditing the hardened model")
    threshold_rows = len(calibration_rows(task, chosen.method))
    record: HardeningRecord = {
        "budget": task.budget,
        "asked": list(task.budgets),
        "fpr": task.fpr,
        "threshold_rows": threshold_rows,
        "fpr_interval": fpr_interval(threshold_rows, task.fpr),
        "budgets": evaluation.budgets,
        "distance": evaluation.distance,
        "caveat": before.caveat,
        "before": was.figures,
        "after": now.figures,
        "families": evaluation.families(was, now, sizes),
        "trials": [trial.record() for trial in trials],
        "notes": notes,
    }
    # A second fit has a threshold of its own, and the report must stay true of the model that is saved.
    if refitted is not None:
        if shortfall := evaluation.shortfall(over_table(refitted), THRESHOLD, record["after"]):
            notes.append(
                f"Fitted again on all rows, the model {shortfall} of the held-out malicious rows, "
                "so the one judged here is kept."
            )
        else:
            model = refitted

    model = replace(model, recipe=model.recipe | {"refit": model is refitted, "report": record})
    size = np.clip(SAMPLE_CELLS // len(columns.taken), CHECKED_ROWS, SAMPLE_ROWS)
    sample = np.random.default_rng(task.seed).permutation(parts.train)[:size]
    return Hardened(
        **{each.name: getattr(model, each.name) for each in fields(model) if each.init},
        held_out=held_out - (holdout.test_start or 0),
        left_out=columns.selection.left_out,
        sample=take_columns(all_rows.table.X[sample], columns.taken),
        setting={
            "source": table.source,
            "rules": cast(ResolvedRules, as_resolved(columns.rules, columns.threat)),
            "wishes": settings.flags(),
            "refit": model.recipe["refit"],
            "like": commands.path_of(settings.like),
        },
    )


def _family_sizes(holdout: Holdout) -> Counter[str]:
    """The rows of each family. A row of a weight above 1 stands for that many."""
    sizes = Counter[str]()
    malicious = labels_of(holdout.table) == 1
    for name, weight in zip(holdout.families[malicious], holdout.weights[malicious].tolist(), strict=True):
        sizes[name] += max(1, round(weight))
    return sizes


def _without_repeats(task: Task, holdout: Holdout, rows: Ints) -> Task:
    """The task on the distinct ones of `rows`, each with its weight: a copy of a fitted row is not unseen."""
    y = labels_of(task.table)
    distinct, traffic = holdout.traffic(task.visible(task.table.X), rows)
    rows = rows[distinct]
    benign, malicious = np.bincount(y[rows], minlength=2)
    # Up to half of the benign rows are kept out of the fit, to set the threshold on.
    if benign < (needed := 2 * fewest_benign(task.fpr)):
        raise InputError(
            f"A false-positive rate of {task.fpr:g} needs at least {needed:,} distinct benign rows "
            f"to train on, and {task.table.source} leaves {benign:,}. Add benign rows, or raise --fpr."
        )
    if malicious < MIN_PER_CLASS:
        raise InputError(
            f"Hardening needs at least {MIN_PER_CLASS} distinct malicious rows to train on, and "
            f"{task.table.source} leaves {malicious} once some are held out. Add malicious rows."
        )
    return replace(task, table=task.table.take(rows), traffic=traffic)


def _candidates(
    task: Task, settings: HardenOptions, users_model: Detector | None
) -> tuple[list[Candidate], list[str]]:
    """The methods and settings to choose among, and notes on how the user's model was read."""
    name = settings.method
    recipe = TrainingRecipe()
    notes = [] if users_model is None else list(users_model.notes)
    if users_model is not None and name != "auto":
        recipe = recipe_of(settings.like, users_model, task.table.zero_one)
        name = name or recipe.kind
        if name is None:
            raise InputError(
                f"Redan cannot retrain a model like yours ({users_model.description}); it retrains "
                f"{', '.join(RETRAINED)}. Add --method auto to compare it with Redan's best."
            )
    if name is None or name == "auto":
        wanted = [method for method in methods().values() if task.kinds & set(method.competes)]
    else:
        wanted = [method_named(name)]

    if not task.kinds & set(wanted[0].suits):
        suited = ", ".join(method.name for method in methods().values() if task.kinds & set(method.suits))
        raise InputError(
            f"The method {name!r} is not for the {'0/1' if task.binary else 'numeric'} columns of "
            f"{task.table.source}. Choose from {suited}."
        )
    if settings.export is not None:
        check_format(settings.export, pool=wanted[0].pooled, trees=all(method.trees for method in wanted))
    if name in RETRAINED:
        # Refuses a kind whose library is not installed.
        kind_named(name)

    if name is not None and name == recipe.kind:
        notes.append(f"The settings of your model were read from {recipe.origin}.")
        return [Candidate(wanted[0], recipe.settings)], notes
    return [Candidate(method, each) for method in wanted for each in method.settings], notes


def _refit(all_rows: Task, holdout: Holdout, chosen: Candidate, columns: HardeningColumns) -> Model:
    """The chosen method, fitted on the held-out rows too."""
    rows = np.flatnonzero(holdout.weights)
    task = replace(
        _without_repeats(all_rows, holdout, rows),
        progress=lambda _, done, total: all_rows.progress("Training on all rows", done, total),
    )
    return _as_model(build(task, chosen), chosen, columns, rows, task.seed)


def _as_model(lowered: Lowered, chosen: Candidate, columns: HardeningColumns, rows: Ints, seed: int) -> Model:
    """A method's fit on `rows`, as a model that takes none of the columns that only the rules read."""
    table, threat, taken = columns.table, columns.threat, columns.taken
    if not np.array_equal(taken, np.arange(len(table.names))):
        source = np.full(len(table.names), -1)
        source[taken] = np.arange(len(taken))
        lowered = lowered.remap(source, len(taken))
    model = Model(
        lowered=filling_unset(lowered, columns.model_names) if table.layout == "zeek" else lowered,
        names=columns.model_names if table.named else None,
        threshold=THRESHOLD,
        description=f"Hardened: {chosen.method.title}{_size(lowered)}",
        recipe={"kind": chosen.method.name, "settings": dict(chosen.settings), "seed": seed},
    ).fitted_on(table.take(rows), taken)
    # A column that the rules treat as a count is no 0/1 column, whatever these rows hold.
    return replace(model, zero_one=(table.zero_one & (threat.binary | threat.frozen))[taken])


def _size(lowered: Lowered) -> str:
    """The end of a model's description."""
    match lowered.form:
        case Forest(roots=roots):
            return f", {plural(len(roots), 'tree')}"
        case Pool(members=members, policy=policy):
            return f", {plural(len(members), 'generation' if policy == 'turns' else 'member')}"
        case Linear(layer=layer) if len(layer.bias) > 1:
            return f", {plural(len(layer.bias), 'piece')}"
        case Dense(layers=layers):
            return f", layers of {'-'.join(str(len(layer.bias)) for layer in layers)}"
    return ""
