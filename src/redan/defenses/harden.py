"""Hardening from start to finish: choose, fit, set the threshold, and judge on held-out rows."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from redan.auditor.binding import bind_rules
from redan.auditor.settings import AuditSettings
from redan.core.arrays import Ints, Matrix, take_columns
from redan.core.atomic import replacing
from redan.core.errors import InputError
from redan.core.progress import Progress
from redan.core.text import counted
from redan.data import Table, align
from redan.defenses.choice import Candidate, Trial, build, choose, fewest_benign, reserve, threshold_for
from redan.defenses.evaluation import HeldOutEvaluation
from redan.defenses.export import exported, exporter_for, refuse_pool, refuse_without_trees
from redan.defenses.like import RETRAINED, recipe_of
from redan.defenses.methods import method_named, methods
from redan.defenses.report import Report
from redan.defenses.task import Task
from redan.models.detector import Detector, Options
from redan.models.forms import Dense, Forest, Linear, Lowered, Pool
from redan.models.inputs import bind
from redan.models.saved import Model
from redan.report import commands
from redan.rules import choose as rule_choice
from redan.rules.resolve import as_resolved, mentioned, resolve, with_actions
from redan.rules.schema import Rules
from redan.rules.threat import Threat
from redan.training import fit as training
from redan.training.kinds import kind_named
from redan.training.splits import FEWEST, By, distinct, labels_of, row_groups, split


@dataclass(frozen=True)
class HardenOptions:
    """The options of `redan harden` that shape the model."""

    budget: float | None = None
    fpr: float = 0.01
    method: str | None = None
    like: Any = None
    # Whether the model returned is fitted again, on the held-out rows too, unless that makes it worse.
    refit: bool = True
    test_share: float = 0.3
    split: By = "auto"
    seed: int = 0
    # The file that it will be exported to, so that a format that cannot hold it is refused before any work.
    export: Path | None = None

    def __post_init__(self) -> None:
        AuditSettings(self.budget, fpr=self.fpr, seed=self.seed)
        if not self.fpr:
            raise InputError(
                "No threshold can promise a false-positive rate of 0. For 0.1%, give --fpr 0.001."
            )
        if self.method not in (None, "auto"):
            method_named(str(self.method))
        if self.split not in ("auto", "time", "host", "random"):
            raise InputError(f"split is {self.split!r}. Give 'auto', 'time', 'host' or 'random'.")
        if self.export is not None:
            exporter_for(self.export)

    def flags(self) -> list[str]:
        """As options of the command, apart from the budget and the files that it writes."""
        changed = {
            name: getattr(self, name)
            for name in ("method", "test_share", "split", "seed")
            if getattr(self, name) != getattr(HardenOptions, name)
        }
        like = None if self.like is None else commands.path_of(self.like) or "MODEL"
        return commands.flags(fpr=self.fpr, like=like, **changed)


@dataclass(frozen=True, eq=False, repr=False)
class Hardened(Model):
    """A model with the evidence for it."""

    # Positions, among the rows given, of those that the report is about.
    held_out: Ints = field(kw_only=True)
    # Rows on which an export is compared with the model, and which columns are 0/1.
    sample: Matrix = field(kw_only=True)
    zero_one: Any = field(kw_only=True)
    # The resolved rules and the data's name, for the report.
    setting: dict[str, Any] = field(kw_only=True, default_factory=dict)

    @property
    def report(self) -> Report:
        """Before and after, on held-out rows. A saved file keeps its record under `recipe["report"]`."""
        return Report(self.recipe["report"], self.setting)

    def _repr_html_(self) -> str:
        return self.report._repr_html_()

    def exported(self, path: str | os.PathLike[str]) -> bytes:
        """The bytes of an export to `path`, checked in the library that will run it."""
        return exported(self, Path(path), self.sample, self.zero_one)

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write the model as ONNX (.onnx) or for XGBoost (.json, .ubj), threshold included."""
        data = self.exported(path)
        with replacing(Path(path)) as (scratch,):
            scratch.write_bytes(data)


def harden_table(
    table: Table, given: rule_choice.RulesSource, wishes: HardenOptions, options: Options, progress: Progress
) -> Hardened:
    """Build a detector that holds against the rules, at the budget and false-positive rate wished for."""
    labels_of(table)
    table, inputs, rules, threat, own = _bound(table, given, wishes.like, options)
    budget = threat.budget_for(wishes.budget)
    parts = split(table, wishes.test_share, wishes.seed, wishes.split)
    whole = Task(table, threat, budget, wishes.fpr, inputs, wishes.seed, options.jobs, progress)
    task = _on_distinct(whole, parts.train)
    notes = [*parts.notes, *(own.notes if own else ())]
    candidates = _candidates(whole, wishes, own, notes)
    # A library's sums depend on its number of threads. Ours are spent on whole fits, which keeps one result.
    with threadpool_limits(1):
        chosen, trials = choose(task, candidates)
        lowered = build(task, chosen)
        before, threshold = _before(task, own, notes)
        final = lowered
        if wishes.refit:
            again = replace(
                whole, progress=lambda _, done, total: progress("Training on all rows", done, total)
            )
            final = build(_on_distinct(again, np.arange(len(table))), chosen)
    bench = HeldOutEvaluation.of(task, rules, table.take(parts.test))
    after = bind(_model(whole, lowered, chosen), table, options, table.names).detector
    record: dict[str, Any] = {
        "budget": task.budget,
        "fpr": task.fpr,
        "budgets": bench.budgets,
        "distance": bench.distance,
        "before": bench.figures(before, threshold, "Auditing the plain model"),
        "after": bench.figures(after, 0.5, "Auditing the hardened model"),
        "trials": [_trial_record(trial) for trial in trials],
        "notes": [*notes, *_choice_note(chosen, trials)],
    }
    model, refit = _model(whole, final, chosen), wishes.refit
    # A second fit has a threshold of its own, and the table must stay true of the model that is saved.
    if refit and (
        fault := bench.shortfall(bind(model, table, options, table.names).detector, record["after"])
    ):
        model, refit = _model(whole, lowered, chosen), False
        record["notes"].append(
            f"Fitted again on all rows, the model {fault} of the held-out malicious rows, "
            "so the one judged here is kept."
        )
    rows = np.sort(np.random.default_rng(wishes.seed).permutation(len(table))[: training.CHECKED_ROWS])
    return Hardened(
        model.lowered,
        model.names,
        model.threshold,
        model.description,
        model.recipe | {"refit": refit, "report": record},
        held_out=parts.test,
        sample=take_columns(table.X[rows], inputs),
        zero_one=(table.zero_one & (threat.binary | threat.frozen))[inputs],
        setting={"source": table.source, "rules": as_resolved(rules, threat), "wishes": wishes.flags()},
    )


def _bound(
    table: Table, given: rule_choice.RulesSource, like: Any, options: Options
) -> tuple[Table, Ints, Rules, Threat, Detector | None]:
    """The table with every column that model or rules read, the model's among them, and the user's model."""
    if like is not None:
        names = bind(like, table, options).table.names
        bound, rules, threat = bind_rules(like, table, options, given)
        return (
            bound.table,
            np.array([bound.table.position[name] for name in names]),
            rules,
            threat,
            bound.detector,
        )
    rules, source = rule_choice.choose(given, table)
    inputs: Ints = np.arange(len(table.names))
    if also := mentioned(rules, table) - set(table.names):
        table, inputs = align(table, table.names, len(table.names), sorted(also))
    return with_actions(rules, table), inputs, rules, resolve(rules, table, source), None


def _on_distinct(task: Task, rows: Ints) -> Task:
    """The task on `rows` without repeats: a copy of a fitted row is not an unseen row."""
    y = labels_of(task.table)
    traffic = task.table.X[rows[y[rows] == 0]]
    rows = rows[distinct(row_groups(task.visible(task.table.X[rows])), y[rows])]
    if (benign := int((y[rows] == 0).sum())) < (needed := 2 * fewest_benign(task.fpr)):
        raise InputError(
            f"A false-positive rate of {task.fpr:g} needs at least {needed:,} distinct benign rows "
            f"to train on, and {task.table.source} leaves {benign:,}. Add benign rows, or raise --fpr."
        )
    if (malicious := len(rows) - benign) < FEWEST:
        raise InputError(
            f"Hardening needs at least {FEWEST} distinct malicious rows to train on, and {task.table.source} "
            f"leaves {malicious} once some are held out. Add malicious rows."
        )
    return replace(task, table=task.table.take(rows), traffic=traffic)


def _candidates(task: Task, wishes: HardenOptions, own: Detector | None, notes: list[str]) -> list[Candidate]:
    name, kind, settings, origin = wishes.method, None, dict[str, Any](), ""
    if own is not None and name != "auto":
        kind, settings, origin = recipe_of(wishes.like, own, task.table.zero_one)
        name = name or kind
        if name is None:
            raise InputError(
                f"Redan cannot retrain a model like yours ({own.description}); it retrains "
                f"{', '.join(RETRAINED)}. Add --method auto to compare it with Redan's best."
            )
    named = (
        [m for m in methods().values() if task.kinds & set(m.competes)]
        if name in (None, "auto")
        else [method_named(name)]
    )
    if not task.kinds & set(named[0].suits):
        suited = ", ".join(method.name for method in methods().values() if task.kinds & set(method.suits))
        raise InputError(
            f"The method {name!r} is not for the {'0/1' if task.binary else 'numeric'} columns of "
            f"{task.table.source}. Choose from {suited}."
        )
    if wishes.export is not None and named[0].pooled:
        refuse_pool(wishes.export)
    if wishes.export is not None and not all(method.trees for method in named):
        refuse_without_trees(wishes.export)
    if name in RETRAINED:
        kind_named(name)
    if name is not None and name == kind:
        notes.append(f"The settings of your model were read from {origin}.")
        return [Candidate(named[0], settings)]
    return [Candidate(method, settings) for method in named for settings in method.settings]


def _before(task: Task, own: Detector | None, notes: list[str]) -> tuple[Detector, float]:
    """The user's model, or else a plain one, with a threshold set as the hardened model's is."""
    rest, reserved = reserve(task)
    if own is None:
        plain = task.table.take(rest)
        plain = replace(plain, X=task.visible(plain.X))
        try:
            kind_named(kind := "xgboost")
        except InputError:
            kind = "forest"
        own = training.fit(plain, kind, seed=task.seed).detector()
    else:
        notes.append(
            f"Your model's threshold was set for {100 * task.fpr:g}% false positives too. If it was fitted "
            "on these rows, its figures flatter it."
        )
    return own, 0.5 if own.session else threshold_for(task, own.score(task.table.X[reserved]), own.score)


def _model(task: Task, lowered: Lowered, chosen: Candidate) -> Model:
    """The model over its own inputs alone."""
    source = np.full(len(task.table.names), -1)
    source[task.inputs] = np.arange(len(task.inputs))
    if not np.array_equal(source, np.arange(len(source))):
        lowered = lowered.remap(source, len(task.inputs))
    names = tuple(task.table.names[column] for column in task.inputs) if task.table.named else None
    recipe = {"kind": chosen.method.name, "settings": dict(chosen.settings), "seed": task.seed}
    return Model(lowered, names, 0.5, f"Hardened: {chosen.method.title}{_size(lowered)}", recipe)


def _size(lowered: Lowered) -> str:
    match lowered.form:
        case Forest(roots=roots):
            return f", {counted(len(roots), 'tree')}"
        case Pool(members=members, policy=policy):
            return f", {counted(len(members), 'generation' if policy == 'turns' else 'member')}"
        case Linear(layer=layer) if len(layer.bias) > 1:
            return f", {counted(len(layer.bias), 'piece')}"
        case Dense(layers=layers):
            return f", layers of {'-'.join(str(len(layer.bias)) for layer in layers)}"
    return ""


def _trial_record(trial: Trial) -> dict[str, Any]:
    shares = {"detected": float(trial.detected.mean()), "proven": float(trial.proven.mean())}
    return {"method": trial.candidate.method.name, "settings": dict(trial.candidate.settings), **shares}


def _choice_note(chosen: Candidate, trials: list[Trial]) -> list[str]:
    settings = "".join(f", {name} {value}" for name, value in chosen.settings.items())
    return (
        [f"Validation rows chose {chosen.method.name}{settings} among {len(trials)} candidates."]
        if trials
        else []
    )
