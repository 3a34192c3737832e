"""The study's result as a report."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from redan.core.text import counted, percent
from redan.faults.search import NEAR_CHANCE
from redan.faults.view import curve, flip_table, sensitivity_blocks, timeline
from redan.report.document import Block, Document, Facts, Heat, Lines, Section, Series, Table
from redan.studies.bit_level.paper import (
    HIT,
    LAYERS,
    MODELS,
    OUTCOME,
    OVERLAP,
    SEARCH,
    SPLITS,
    SVMS,
    SWEEP,
    TITLE,
)
from redan.studies.tables import closing

Record = dict[str, Any]
# The features of each SVM in the heat map.
_HOTTEST = 8
_PATHS = {"greedy": "greedy", "flips": "step by step", "frontier": "strongest"}


def document(result: Record) -> Document:
    splits = result["splits"]
    models = splits["distinct"]["models"]
    svm, fewest = models["svm"], [own["fewest"] for own in models.values() if own["fewest"]]
    verdict = (
        f"With duplicates removed, {counted(len(svm['strongest']), 'flipped bit')} take the linear SVM from "
        f"{percent(svm['baseline'])} to {percent(svm['strongest'][-1]['accuracy'])}; the paper's 5 take it "
        f"from 98.7% to 57.4%. The search brings {len(fewest)} of {len(models)} models down to chance."
    )
    facts = [
        (
            name.capitalize(),
            f"{own['train']:,} training and {own['test']:,} held-out rows, {leaked} of them also in training",
        )
        for name, own in zip(SPLITS.values(), splits.values(), strict=True)
        for leaked in [percent(own["leaked"])]
    ]
    sections = [
        Section("Progressive bit search", list(_search(splits))),
        Section("Low bits and capacity", list(_low_bits(splits))),
        Section("The MLP, layer by layer", list(_layers(splits))),
        Section(
            "Features that the SVMs' flips hit",
            [_hottest(splits), *(_heat(split, own["models"]) for split, own in splits.items())],
        ),
        *(_hmm(split, own["models"]["hmm"]) for split, own in splits.items() if "hmm" in own["models"]),
        *closing(result),
    ]
    return Document(TITLE, verdict, [Facts(facts), _curves("distinct", models, "frontier")], sections)


def _each(splits: Record, kind: str) -> list[Record]:
    return [splits[split]["models"][kind] for split in SPLITS]


def _curves(split: str, models: Record, key: str) -> Lines:
    series = [curve(MODELS[kind], own["start"], own[key], "accuracy") for kind, own in models.items()]
    how = "step by step" if key == "flips" else "the strongest flips found"
    return Lines(series, "flipped bits", "accuracy", f"In int8, {SPLITS[split]}: {how}.", y_scale="share")


def _to_chance(own: Record, steps: Sequence[Record]) -> str:
    """The flips that reach chance, or else where all of them leave the model."""
    chance = own["constant_guess"] + NEAR_CHANCE
    if own["baseline"] <= chance:
        return "at chance before"
    reached = (str(count) for count, step in enumerate(steps, 1) if step["accuracy"] <= chance)
    return next(reached, f"over {len(steps)} ({percent(steps[-1]['accuracy'])})")


def _search(splits: Record) -> Iterator[Block]:
    kinds, rows = list(splits["random"]["models"]), []
    for kind in kinds:
        paths = [[own["start"], *own[key]] for own in _each(splits, kind) for key in _PATHS]
        for count in sorted({0, 5, len(paths[0]) - 1, *SEARCH.get(kind, ())} & {*range(len(paths[0]))}):
            paper = SEARCH.get(kind, {}).get(count)
            ours = (percent(steps[count]["accuracy"]) for steps in paths)
            rows.append([MODELS[kind], str(count), percent(paper) if paper else "-", *ours])
    yield Table(
        [
            "model",
            "flips",
            "paper",
            *(f"{name}, {how}" for name in SPLITS.values() for how in _PATHS.values()),
        ],
        rows,
        "Accuracy in int8. Greedy takes the most damaging bit, and the first on a tie; step by step may "
        "break ties towards the threshold; strongest adds the beam and the look-ahead.",
    )
    for split, name in SPLITS.items():
        rows = []
        for kind, own in splits[split]["models"].items():
            unseen = own["held_out"] and own["held_out"]["frontier"][len(own["strongest"]) - 1]["accuracy"]
            flips = (_to_chance(own, own[key]) for key in _PATHS)
            floor = percent(own["constant_guess"])
            rows.append(
                [MODELS[kind], floor, *flips, "-" if unseen is None else percent(unseen), OUTCOME[kind]]
            )
        head = ["model", "one answer", *_PATHS.values(), "as many, on unseen rows", "paper"]
        yield Table(head, rows, f"Flips to chance, {name}.")
        yield _curves(split, splits[split]["models"], "flips")


def _low_bits(splits: Record) -> Iterator[Block]:
    for split, name in SPLITS.items():
        rows, series = [], []
        for kind, own in splits[split]["models"].items():
            spare = own["capacity"]
            held = [*(spare["baseline"] - accuracy <= 0.01 for accuracy in own["sweep"]), False].index(False)
            counts = (f"{spare[key]:,}" for key in ("parameters", "low_bits", "bits", "lossless_bits"))
            rows.append([MODELS[kind], percent(spare["baseline"]), str(held), SWEEP.get(kind, "-"), *counts])
            series.append(Series(MODELS[kind], range(32), [spare["baseline"], *own["sweep"]]))
        head = ["model", "float32", "bits inverted within a point", "paper", "weights", "spare bits each"]
        yield Table([*head, "capacity, bits", "with no loss"], rows, f"{name.capitalize()}.")
        caption = f"The low bits of every float32 weight inverted (the HMM's emissions only), {name}."
        yield Lines(series, "low bits inverted", "accuracy", caption, y_scale="share")


def _layers(splits: Record) -> Iterator[Block]:
    both = _each(splits, "mlp")
    rows = [
        [
            name,
            *(_to_chance(own, own["by_tensor"][name][key]) for own in both for key in ("flips", "frontier")),
            paper,
        ]
        for name, paper in zip(both[0]["by_tensor"], LAYERS, strict=True)
    ]
    head = [f"{name}, {how}" for name in SPLITS.values() for how in ("step by step", "look-ahead")]
    yield Table(["layer", *head, "paper"], rows, "Flips to chance within one layer.")
    for split, own in zip(SPLITS.values(), both, strict=True):
        series = [
            curve(name, own["start"], one["frontier"], "accuracy") for name, one in own["by_tensor"].items()
        ]
        yield Lines(series, "flipped bits", "accuracy", f"One layer at a time, {split}.", y_scale="share")


def _hottest(splits: Record) -> Table:
    rows = [
        [MODELS[kind], *("; ".join(list(own["features"])[:3]) for own in _each(splits, kind)), HIT[kind]]
        for kind in SVMS
    ]
    return Table(["model", *SPLITS.values(), "paper"], rows, "The three features that are hit most often.")


def _heat(split: str, models: Record) -> Heat:
    counts = [Counter(models[kind]["features"]) for kind in SVMS]
    names = list(dict.fromkeys(name for own in counts for name, _ in own.most_common(_HOTTEST)))
    values = [[own[name] / max(own.values()) if own[name] else None for own in counts] for name in names]
    caption = f"How often each feature is hit, relative to the model's most hit one, {SPLITS[split]}."
    return Heat(names, [MODELS[kind] for kind in SVMS], values, "relative frequency", caption, "share")


def _hmm(split: str, own: Record) -> Section:
    hits = ", ".join(f"{tensor['name']} {tensor['flips']}" for tensor in own["tensors"])
    before = " and ".join(f"{value:.2f} ({name})" for name, value in own["start"]["log_likelihood"].items())
    blocks = [
        f"Flips per matrix: {hits}. Each model's mean log-likelihood on its own class starts at {before}.",
        flip_table(own["flips"]),
        timeline(own["flips"], own["baseline"]),
        *sensitivity_blocks(own["sensitivity"]),
        OVERLAP,
    ]
    return Section(f"The HMMs, {SPLITS[split]}", blocks)
