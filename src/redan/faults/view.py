"""A bit search's result, for the terminal and as a report."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Literal

from redan.core.text import percent, plural
from redan.faults.record import BitflipRecord, FlipRecord, MatrixSensitivity, ParameterPlace, Rates
from redan.report.commands import flags, how_to_repeat, with_fresh_outputs
from redan.report.document import (
    NEXT_STEPS,
    Bars,
    Block,
    Bullets,
    Command,
    Document,
    Facts,
    Figures,
    Lines,
    Section,
    Series,
    TextTable,
    Tone,
)

Rate = Literal["accuracy", "detection", "false_positives"]
# The rate that each aim lowers.
_AIMED: dict[str, Rate] = {"accuracy": "accuracy", "quiet": "detection"}
_LAYOUTS = {
    "library": "An index counts, in C order, the array as the model's own library holds it.",
    "redan": "An index counts, in C order, the array of Redan's stored form, with any scaler folded in.",
}
# The most flips in the bar chart, and the most entries in a chart of sensitivity.
_MAX_BARS, _MAX_LINES = 30, 6
# A fall of a rate that is worth a word.
_NOTABLE = 0.05
_PROTECTED = (
    "This model is protected: it repairs flipped bits, or refuses to answer. The figures show what flips "
    "would do without that protection."
)


def document(record: BitflipRecord) -> Document:
    rate = _AIMED[record["aim"]]
    record = {**record, "steps": _until_stalled(record["steps"], rate)}
    flips = record["steps"] if _strongest_are_steps(record) else record["strongest"]
    sections = [
        Section(
            "The flips", [*_flip_tables(record), timeline(flips[:_MAX_BARS], record["start"][rate], rate)]
        ),
        Section("Where the model is fragile", list(_tensors(record, rate))),
    ]
    if matrices := record.get("sensitivity"):
        how = "Each probability in turn is scaled up and down by 5 to 75%, and its row renormalised."
        sections.append(Section("Proportional sensitivity", [how, *sensitivity_blocks(matrices)]))
    method = Section("How it was measured", [Bullets(list(_method(record)))])
    sections += [*_untargeted_sections(record), method, *_next_steps(record)]
    lead: list[Block] = [_figures(record, rate), _facts(record, rate), _curves(record, rate)]
    verdict = _verdict(record, rate)
    notes = Facts([("Note", note) for note in _notes(record)])
    warnings = [_PROTECTED] if record["model"].get("protected") else []
    terminal: list[Block] = [*warnings, verdict, _facts(record, rate), _flip_tables(record)[0], notes]
    assumed = "The attacker can flip chosen bits of the stored model, and knows which do most damage."
    return Document(
        subject=f"Bit faults in {record['model']['description']}",
        verdict=verdict,
        lead=lead,
        sections=sections,
        terminal=terminal,
        badges=[_badge(record, rate)],
        warnings=warnings,
        brief=[("Main assumption", assumed)],
    )


def _until_stalled(steps: list[FlipRecord], rate: Rate) -> list[FlipRecord]:
    """A search that undoes its last flip has found nothing better, and from then on only repeats itself."""
    for at, (flip, following) in enumerate(pairwise(steps)):
        if all(flip.get(key) == following.get(key) for key in ("tensor", "index", "bit")):
            did_damage = not at or flip[rate] < steps[at - 1][rate]
            return steps[: at + 1 if did_damage else at]
    return steps


def _badge(record: BitflipRecord, rate: Rate) -> tuple[str, Tone]:
    if record["model"].get("protected"):
        return "Protected against bit faults", "good"
    if record["start"][rate] - record["strongest"][-1][rate] > _NOTABLE:
        return "A few bits do real damage", "bad"
    return "Little damage found, none ruled out", "doubt"


def curve(name: str, start: Rates, steps: Sequence[Rates], rate: Rate, tone: Tone | None = None) -> Series:
    return Series(name, range(len(steps) + 1), [step[rate] for step in (start, *steps)], tone=tone)


def flip_table(flips: Sequence[FlipRecord], caption: str = "") -> TextTable:
    rows = [
        [
            *map(str, (number, flip["tensor"], flip["index"], flip["bit"])),
            *map(percent, (flip["accuracy"], flip["detection"], flip["false_positives"])),
            *(f"{value:.2f}" for value in flip.get("log_likelihood", {}).values()),
            _place(flip),
        ]
        for number, flip in enumerate(flips, 1)
    ]
    likelihoods = [f"log-l. {name}" for name in flips[0].get("log_likelihood", {})]
    head = [
        "flip",
        "tensor",
        "index",
        "bit",
        "accuracy",
        "detection",
        "false positives",
        *likelihoods,
        "place",
    ]
    return TextTable(head, rows, caption)


def timeline(flips: Sequence[FlipRecord], start: float, rate: Rate = "accuracy") -> Bars:
    """What each flip costs, in order and coloured by tensor."""
    series: dict[str, list[float | None]] = {flip["tensor"]: [None] * len(flips) for flip in flips}
    for k, flip in enumerate(flips):
        before = flips[k - 1][rate] if k else start
        series[flip["tensor"]][k] = max(before - flip[rate], 0)
    labels = [f"{number}. {flip['feature'] or _place(flip)}" for number, flip in enumerate(flips, 1)]
    return Bars(
        labels, list(series.items()), f"{rate} lost", "What each flip costs, in the order found.", "share"
    )


def sensitivity_blocks(matrices: Sequence[MatrixSensitivity]) -> Iterator[Block]:
    """Each emission matrix's most sensitive entries, and what they have in common with the search."""

    def listed(entries: Sequence[ParameterPlace]) -> str:
        return "; ".join(dict.fromkeys(entry["feature"] or _place(entry) for entry in entries)) or "-"

    rows = []
    for matrix in matrices:
        steady = [entry for entry in matrix["entries"] if entry["steady"]]
        rows.append(
            [matrix["tensor"], listed(steady), listed([entry for entry in steady if entry["flipped"]])]
        )
    head = ["matrix", "among the ten most sensitive at every level", "of those, also flipped by the search"]
    yield TextTable(head, rows)
    axes = "change of the probability, up or down", "change of mean log-likelihood"
    for matrix in matrices:
        name, entries = matrix["tensor"], matrix["entries"][:_MAX_LINES]
        if name.endswith("emissions"):
            series = [Series(_place(entry), matrix["levels"], entry["change"]) for entry in entries]
            caption = f"The six most sensitive entries of {name}, on {matrix['rows']:,} rows of its class."
            yield Lines(series, *axes, caption, x_scale="share")


def _place(place: ParameterPlace) -> str:
    """A parameter's feature, and its unit, state or node."""
    keys = (key for key in ParameterPlace.__annotations__ if key in place and key != "feature")
    return ", ".join(filter(None, [place["feature"], *(f"{key} {place.get(key)}" for key in keys)]))


def _change(before: Rates, after: Rates, rate: Rate) -> str:
    return f"{rate.replace('_', ' ')} from {percent(before[rate])} to {percent(after[rate])}"


def _verdict(record: BitflipRecord, rate: Rate) -> str:
    flips, start = record["strongest"], record["start"]
    if start[rate] - flips[-1][rate] < 0.001:
        tried = plural(len(record["steps"]), "flipped bit")
        return f"{tried} took under 0.1 points off this detector's {rate}, {percent(start[rate])}."
    takes = f"{plural(len(flips), 'flipped bit')} {'takes' if len(flips) == 1 else 'take'}"
    fall = f"{takes} this detector's {_change(start, flips[-1], rate)}"
    if record["model"].get("protected"):
        fall = f"Without its protection, {fall}"
    if record["aim"] == "quiet":
        return f"{fall}, and its {_change(start, flips[-1], 'false_positives')}."
    return f"{fall}. Always giving one answer scores {percent(record['constant_guess'])}."


def _figures(record: BitflipRecord, rate: Rate) -> Figures:
    items: list[tuple[str, str, Tone]] = [
        (percent(record["start"][rate]), f"{rate} before any flip", "good"),
        (percent(record["steps"][0][rate]), "after one flip", "doubt"),
    ]
    if len(flips := record["strongest"]) > 1:
        items.append((percent(flips[-1][rate]), f"after {len(flips)} flips", "bad"))
    if (capacity := record["capacity"]) and record["storage"] == "float32":
        items.append((f"{capacity['bits'] // 8:,}", "bytes could be overwritten unnoticed", "quiet"))
    return Figures(items)


def _facts(record: BitflipRecord, rate: Rate) -> Facts:
    data = record["data"]
    origin = {"model": "the model's own", "given": "as given", "assumed": "ASSUMED: set it with --threshold"}
    signs = "with" if record["sign_bit"] else "without"
    every = "all tried at each step" if record["exhaustive"] else "those of the gates shortlisted by gradient"
    threshold = f"threshold {record['threshold']:.6g} ({origin[record['threshold_from']]})"
    stored, given = percent(record["baseline"]), percent(record["original"]["accuracy"])
    among = "at its turn" if record["exhaustive"] else "of those tried"
    steps = f"{plural(len(record['steps']), 'flip')}, each the most damaging {among}"
    items = [
        ("Model", f"{record['model']['description']}; {threshold}"),
        ("Data", f"{data['malicious']:,} malicious and {data['benign']:,} benign rows of {data['source']}"),
        ("Stored as", f"{record['storage']}: accuracy {stored}; as given, {given}"),
        ("Searched", f"{record['candidates']:,} bits, {signs} sign bits, {every}"),
        ("Step by step", f"{steps}: {_change(record['start'], record['steps'][-1], rate)}"),
    ]
    if held_out := record["held_out"]:
        count = len(record["strongest"])
        rates: list[Rate] = [rate, "false_positives"] if record["aim"] == "quiet" else [rate]
        falls = ", ".join(_change(held_out["start"], held_out["frontier"][count - 1], key) for key in rates)
        items.append(("Unseen rows", f"{plural(count, 'flip')} chosen on half, judged on the rest: {falls}"))
        if (lowest := held_out["frontier"][-1][rate]) < record["frontier"][-1][rate] - _NOTABLE:
            more = f"{len(held_out['frontier'])} flips take {rate} on those rows to {percent(lowest)}"
            items.append(("Worse still", f"that second search found more damage than the first: {more}"))
    if capacity := record["capacity"]:
        spare = f"the low {capacity['low_bits']} of each of {capacity['parameters']:,} float32 parameters"
        instead = "" if record["storage"] == "float32" else " if it is stored as float32 instead"
        items.append(
            ("Spare bits", f"{capacity['bits']:,}{instead}: {spare}, for at most half a point of accuracy")
        )
    if faults := record["random"]:
        first = next((fault for fault in faults if fault["harmful"]), faults[-1])
        harm = f"{first['harmful']} of {first['trials']} trials lose over a point"
        interval = f"95% interval {_percent_range(first['harmful_interval'])}"
        items.append(("Random faults", f"at a bit error rate of {first['rate']:g}, {harm} ({interval})"))
    return Facts(items)


def _percent_range(shares: Sequence[float]) -> str:
    return " to ".join(map(percent, shares))


def _curves(record: BitflipRecord, rate: Rate) -> Lines:
    start, steps = record["start"], record["steps"]
    series = [
        curve("best of the search on all rows", start, record["frontier"], rate, "bad"),
        replace(curve("step by step", start, steps, rate), dashed=True),
    ]
    if held := record["held_out"]:
        series.append(
            curve(
                "a second search, on half, judged on the rest", held["start"], held["frontier"], rate, "doubt"
            )
        )
    if record["aim"] == "quiet":
        series.append(curve("false positives", start, record["frontier"], "false_positives", "quiet"))
    else:
        guess = [record["constant_guess"]] * 2
        series.append(Series("always one answer", [0, len(steps)], guess, tone="quiet", dashed=True))
    caption = "Each search shows damage that is possible. None shows that more is not."
    return Lines(series, "flipped bits", rate, caption, y_scale="share")


def _strongest_are_steps(record: BitflipRecord) -> bool:
    return record["steps"][: len(record["strongest"])] == record["strongest"]


def _flip_tables(record: BitflipRecord) -> list[Block]:
    """The flips of the verdict, and those of the search step by step where they are others."""
    steps = flip_table(record["steps"])
    if _strongest_are_steps(record):
        return [steps]
    flips = "begins with them" if record["beam"] > 1 else "are the steps"
    caption = f'These do more than as many steps. In result.json they are "strongest", and "flips" {flips}.'
    return [flip_table(record["strongest"], caption), Section("Step by step", [steps], folded=True)]


def _tensors(record: BitflipRecord, rate: Rate) -> Iterator[Block]:
    rows = []
    for tensor in record["tensors"]:
        worst = percent(tensor["worst_single"][rate]) if tensor["worst_single"] else "-"
        rows.append([tensor["name"], f"{math.prod(tensor['shape']):,}", str(tensor["flips"]), worst])
    head = ["tensor", "parameters", "flips", f"{rate} after its worst single flip"]
    yield TextTable(head, rows, searchable=len(rows) > 20)
    if paths := record["by_tensor"]:
        series = [curve(name, record["start"], path["frontier"], rate) for name, path in paths.items()]
        yield Lines(series, "flipped bits", rate, "The search within each tensor alone.", y_scale="share")
        yield from (Section(name, [flip_table(path["flips"])], folded=True) for name, path in paths.items())


def _untargeted_sections(record: BitflipRecord) -> Iterator[Section]:
    if (capacity := record["capacity"]) and record["sweep"]:
        summary = (
            f"Overwriting the low {capacity['low_bits']} bits of every float32 parameter with random ones "
            f"cost at most half a point of accuracy in each of {capacity['draws']} draws. That is "
            f"{capacity['bits']:,} bits in which data could be hidden; {capacity['lossless_bits']:,} cost "
            "nothing at all on these rows."
        )
        worst = capacity["worst"]
        series = [
            Series("inverted", range(32), [capacity["baseline"], *record["sweep"]]),
            Series("overwritten at random, worst draw", range(1, len(worst) + 1), worst),
        ]
        caption = "Bits 0 to 22 are the mantissa, and 23 to 30 the exponent."
        chart = Lines(series, "low bits changed in every parameter", "accuracy", caption, y_scale="share")
        yield Section("Spare bits", [summary, chart])
    if faults := record["random"]:
        columns = {
            "bit error rate": [f"{fault['rate']:g}" for fault in faults],
            "flips expected": [f"{fault['expected_flips']:,.1f}" for fault in faults],
            "mean accuracy": [percent(fault["mean"]) for fault in faults],
            "middle 95% of trials": [_percent_range(fault["range"]) for fault in faults],
            "lose over a point": [f"{fault['harmful']} of {fault['trials']}" for fault in faults],
            "95% interval": [_percent_range(fault["harmful_interval"]) for fault in faults],
        }
        caption = f"Every stored {record['storage']} bit flips with the given chance."
        yield Section(
            "Random faults", [TextTable(list(columns), list(zip(*columns.values(), strict=True)), caption)]
        )


def _notes(record: BitflipRecord) -> Iterator[str]:
    yield from (*record["model"]["notes"], *record["data"]["notes"])
    thresholds = [tensor for tensor in record["tensors"] if tensor["role"] == "thresholds"]
    if any(tensor["shape"] != [0] and not tensor["stored"] for tensor in thresholds):
        yield "The thresholds do not fit int8, so they stay as they are. --storage float32 searches them too."
    if record["original"]["accuracy"] - record["baseline"] > 0.01:
        yield f"Storing it as {record['storage']} already costs over a point of accuracy."
    if record["aim"] == "accuracy" and record["constant_guess"] > 0.9:
        yield "One class has over 90% of the rows, so accuracy says little. Try --aim quiet."
    if not record["capacity"]:
        yield "Spare bits and random faults were not measured. --trials 30 measures them."


def _method(record: BitflipRecord) -> Iterator[str]:
    yield "The figures are those of a plain evaluation after each flip. Biases are never flipped."
    yield "Other sets of as many bits may do more damage than those found: this is no proof of safety."
    yield _LAYOUTS[record["layout"]]
    if record["storage"] == "float32":
        yield "Sums are taken in float64. The search leaves out flips that make a parameter infinite or NaN."
    yield from _notes(record)


def _next_steps(record: BitflipRecord) -> list[Section]:
    inputs = record["inputs"]
    files = [inputs["model"] or "MODEL", *(inputs["data"] or ["DATA"]), *inputs["options"]]
    command = ["redan", "bitflip", *files, *record["options"]]
    why = "Store the model so that flips are found and repaired, and clear its spare bits:"
    threshold = flags(threshold=None if record["threshold_from"] == "model" else record["threshold"])
    protect = ["redan", "protect", *files, *threshold, "--scrub", "--out", "protected.redan"]
    steps: list[Block] = [with_fresh_outputs(protect, why, run=record["digests"])]
    if record["model"].get("protected"):
        steps = ["Deploy this protected file, and run it through Redan, which makes the repairs."]
    if record["aim"] == "accuracy":
        why = "Find flips that let malware through and raise no more false alarms:"
        steps.append(Command([*command, "--aim", "quiet"], why))
    return [Section(NEXT_STEPS, steps), how_to_repeat(Command([*command, "--out", "flips"]), [])]
