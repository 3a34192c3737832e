"""The report of the study bit-level, of the paper "On the Effect of Bit-Level Parameter Perturbations"."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Literal

from redan.core.text import percent, plural
from redan.faults.record import Rates
from redan.faults.search import NEAR_CHANCE
from redan.faults.view import curve, flip_table, sensitivity_blocks, timeline
from redan.report.document import Block, Document, Facts, Heat, Lines, Section, Series, TextTable
from redan.studies.bit_level.experiments import MODELS, PAPER, SPLITS, SVMS, BitLevelResult, ModelResult
from redan.studies.view import study_document

# For each split, by its title, the result of each kind of model.
ModelsBySplit = dict[str, dict[str, ModelResult]]
# The three searches: the key of each one's steps in a model's result, and its title.
SearchKey = Literal["greedy", "flips", "frontier"]
_SEARCHES: dict[SearchKey, str] = {"greedy": "greedy", "flips": "step by step", "frontier": "strongest"}
_HEAT_MAP_FEATURES = 8


def document(result: BitLevelResult) -> Document:
    splits = {title: result["splits"][key]["models"] for key, title in SPLITS.items()}
    models = result["splits"]["distinct"]["models"]
    svm = models["svm"]
    broken = [model for model in models.values() if model["fewest"]]
    verdict = (
        f"With duplicates removed, {plural(len(svm['strongest']), 'flipped bit')} take the linear SVM from "
        f"{percent(svm['baseline'])} to {percent(svm['strongest'][-1]['accuracy'])}; the paper's 5 take it "
        f"from 98.7% to 57.4%. The search brings {len(broken)} of {len(models)} models down to chance."
    )
    facts = []
    for key, split in result["splits"].items():
        sizes = f"{split['train']:,} training and {split['test']:,} held-out rows"
        facts.append(
            (SPLITS[key].capitalize(), f"{sizes}, {percent(split['leaked'])} of them also in training")
        )
    sections = [
        Section("Progressive bit search", [_accuracy_table(splits), *_flips_to_chance_tables(splits)]),
        Section("Low bits and capacity", list(_low_bits(splits))),
        Section("The MLP, layer by layer", list(_layers(splits))),
        Section("Features that the SVMs' flips hit", list(_features(splits))),
        *(_hmm_section(split, entries["hmm"]) for split, entries in splits.items() if "hmm" in entries),
    ]
    chart = _accuracy_chart(models, "frontier", f"In int8, {SPLITS['distinct']}: the strongest flips found.")
    return study_document(result, verdict, [Facts(facts), chart], sections)


def _accuracy_chart(models: dict[str, ModelResult], search: SearchKey, caption: str) -> Lines:
    series = [
        curve(MODELS[kind], model["start"], model[search], "accuracy") for kind, model in models.items()
    ]
    return Lines(series, "flipped bits", "accuracy", caption, y_scale="share")


def _flips_to_chance(model: ModelResult, steps: Sequence[Rates]) -> str:
    """The number of flips that reach chance, or else where all of them leave the model."""
    chance = model["constant_guess"] + NEAR_CHANCE
    if model["baseline"] <= chance:
        return "at chance before"
    reached = (str(count) for count, step in enumerate(steps, 1) if step["accuracy"] <= chance)
    return next(reached, f"over {len(steps)} ({percent(steps[-1]['accuracy'])})")


def _accuracy_table(splits: ModelsBySplit) -> TextTable:
    """Accuracy after no flips, five, all, and each number for which the paper has a figure."""
    rows = []
    for kind in splits[SPLITS["random"]]:
        paths = [
            [models[kind]["start"], *models[kind][key]] for models in splits.values() for key in _SEARCHES
        ]
        paper = PAPER.figures.get(f"accuracy-{kind}", {})
        for count in range(len(paths[0])):
            if count in (0, 5, len(paths[0]) - 1) or str(count) in paper:
                ours = (percent(steps[count]["accuracy"]) for steps in paths)
                rows.append([MODELS[kind], str(count), paper.get(str(count), "-"), *ours])
    head = [f"{split}, {search}" for split in splits for search in _SEARCHES.values()]
    caption = (
        "Accuracy in int8. Greedy takes the most damaging bit, and the first on a tie; step by step may "
        "break ties towards the threshold; strongest adds the beam and the look-ahead."
    )
    return TextTable(["model", "flips", "paper", *head], rows, caption)


def _flips_to_chance_tables(splits: ModelsBySplit) -> Iterator[Block]:
    head = ["model", "one answer", *_SEARCHES.values(), "as many, on unseen rows", "paper"]
    for split, models in splits.items():
        rows = []
        for kind, model in models.items():
            unseen = "-"
            if model["held_out"]:
                unseen = percent(model["held_out"]["frontier"][len(model["strongest"]) - 1]["accuracy"])
            flips = (_flips_to_chance(model, model[key]) for key in _SEARCHES)
            paper = PAPER.figures["outcome"][kind]
            rows.append([MODELS[kind], percent(model["constant_guess"]), *flips, unseen, paper])
        yield TextTable(head, rows, f"Flips to chance, {split}.")
        yield _accuracy_chart(models, "flips", f"In int8, {split}: step by step.")


def _low_bits(splits: ModelsBySplit) -> Iterator[Block]:
    head = ["model", "float32", "bits inverted within a point", "paper", "weights", "spare bits each"]
    for split, models in splits.items():
        rows = []
        series = []
        for kind, model in models.items():
            spare = model["capacity"]
            baseline = spare["baseline"]
            harmless = len(list(takewhile(bool, (baseline - each <= 0.01 for each in model["sweep"]))))
            counts = map(
                "{:,}".format, (spare["parameters"], spare["low_bits"], spare["bits"], spare["lossless_bits"])
            )
            paper = PAPER.figures["low-bits"].get(kind, "-")
            rows.append([MODELS[kind], percent(baseline), str(harmless), paper, *counts])
            series.append(Series(MODELS[kind], range(32), [baseline, *model["sweep"]]))
        yield TextTable([*head, "capacity, bits", "with no loss"], rows, f"{split.capitalize()}.")
        caption = f"The low bits of every float32 weight inverted (the HMM's emissions only), {split}."
        yield Lines(series, "low bits inverted", "accuracy", caption, y_scale="share")


def _layers(splits: ModelsBySplit) -> Iterator[Block]:
    networks = [models["mlp"] for models in splits.values()]
    rows = []
    for layer, paper in zip(networks[0]["by_tensor"], PAPER.figures["layers"].values(), strict=True):
        flips = []
        for mlp in networks:
            path = mlp["by_tensor"][layer]
            flips += [_flips_to_chance(mlp, path["flips"]), _flips_to_chance(mlp, path["frontier"])]
        rows.append([layer, *flips, paper])
    head = [f"{split}, {search}" for split in splits for search in ("step by step", "look-ahead")]
    yield TextTable(["layer", *head, "paper"], rows, "Flips to chance within one layer.")
    for split, mlp in zip(splits, networks, strict=True):
        series = [
            curve(name, mlp["start"], layer["frontier"], "accuracy")
            for name, layer in mlp["by_tensor"].items()
        ]
        yield Lines(series, "flipped bits", "accuracy", f"One layer at a time, {split}.", y_scale="share")


def _features(splits: ModelsBySplit) -> Iterator[Block]:
    rows = []
    for kind in SVMS:
        most_hit = ("; ".join(list(models[kind]["features"])[:3]) for models in splits.values())
        rows.append([MODELS[kind], *most_hit, PAPER.figures["features"][kind]])
    yield TextTable(["model", *splits, "paper"], rows, "The three features that are hit most often.")
    for split, models in splits.items():
        by_svm = [Counter(models[kind]["features"]) for kind in SVMS]
        names = list(
            dict.fromkeys(name for hits in by_svm for name, _ in hits.most_common(_HEAT_MAP_FEATURES))
        )
        values = [
            [hits[name] / max(hits.values()) if hits[name] else None for hits in by_svm] for name in names
        ]
        caption = f"How often each feature is hit, relative to the model's most hit one, {split}."
        yield Heat(names, [MODELS[kind] for kind in SVMS], values, "relative frequency", caption, "share")


def _hmm_section(split: str, hmm: ModelResult) -> Section:
    hits = ", ".join(f"{tensor['name']} {tensor['flips']}" for tensor in hmm["tensors"])
    before = " and ".join(f"{value:.2f} ({name})" for name, value in hmm["start"]["log_likelihood"].items())
    blocks = [
        f"Flips per matrix: {hits}. Each model's mean log-likelihood on its own class starts at {before}.",
        flip_table(hmm["flips"]),
        timeline(hmm["flips"], hmm["baseline"]),
        *sensitivity_blocks(hmm["sensitivity"]),
        PAPER.figures["sensitivity"]["hmm"],
    ]
    return Section(f"The HMMs, {split}", blocks)
