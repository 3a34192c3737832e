"""A bit search's result, for the terminal and as a report."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from redan.core.text import counted, percent
from redan.report import text
from redan.report.commands import flags, repeating, suggested
from redan.report.document import (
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
    Table,
)

Record = dict[str, Any]
_RATES = ("accuracy", "detection", "false_positives")
_HEADS = ("accuracy", "detection", "false positives")
_PLACES = ("piece", "point", "state", "to", "input", "gate", "unit", "tree", "node", "leaf")
_LAYOUTS = {
    "library": "An index counts, in C order, the array as the model's own library holds it.",
    "redan": "An index counts, in C order, the array of Redan's stored form, with any scaler folded in.",
}


def document(record: Record) -> Document:
    sections = [
        Section("The flips", [*_lists(record), _timeline(record)]),
        Section("Where the model is fragile", list(_tensors(record))),
        *_sensitivity(record),
        *_unaimed(record),
        Section("How it was measured", [Bullets(list(_method(record)))]),
        *_next(record),
    ]
    lead: list[Block] = [_figures(record), _facts(record), _curves(record)]
    return Document(f"Bit faults in {record['model']['description']}", _verdict(record), lead, sections)


def lines(record: Record) -> list[str]:
    notes = Facts([("Note", note) for note in _notes(record)])
    return text.lines([_verdict(record), _facts(record), _lists(record)[0], notes])


def where(entry: Record) -> str:
    """A parameter's place in the model: its feature, and its unit, state or node."""
    parts = [entry["feature"], *(f"{key} {entry[key]}" for key in _PLACES if key in entry)]
    return ", ".join(filter(None, parts))


def _aimed(record: Record) -> str:
    return "accuracy" if record["aim"] == "accuracy" else "detection"


def _verdict(record: Record) -> str:
    flips, start, key = record["strongest"], record["start"], _aimed(record)
    if start[key] - flips[-1][key] < 0.001:
        tried = counted(len(record["steps"]), "flipped bit")
        return f"{tried} took under 0.1 points off this detector's {key}, {percent(start[key])}."
    takes = f"{counted(len(flips), 'flipped bit')} {'takes' if len(flips) == 1 else 'take'}"
    fall = f"{takes} this detector's {key} {_change(start, flips[-1], key)}"
    if record["aim"] == "quiet":
        return f"{fall}, and its false positives {_change(start, flips[-1], 'false_positives')}."
    return f"{fall}. Always giving one answer scores {percent(record['constant_guess'])}."


def _change(before: Record, after: Record, key: str) -> str:
    return f"from {percent(before[key])} to {percent(after[key])}"


def _figures(record: Record) -> Figures:
    flips, key = record["strongest"], _aimed(record)
    items: list[Any] = [
        (percent(record["start"][key]), f"{key} before any flip", "good"),
        (percent(record["steps"][0][key]), "after one flip", "doubt"),
        (percent(flips[-1][key]), f"after {len(flips)} flips", "bad"),
    ][: 2 + (len(flips) > 1)]
    if capacity := record["capacity"]:
        items.append((f"{capacity['bits'] // 8:,}", "bytes could be overwritten unnoticed", "quiet"))
    return Figures(items)


def _facts(record: Record) -> Facts:
    data, key, held = record["data"], _aimed(record), record["held_out"]
    origin = {"model": "the model's own", "given": "as given", "assumed": "ASSUMED: set it with --threshold"}
    signs = "with" if record["sign_bit"] else "without"
    every = "all tried at each step" if record["exhaustive"] else "those of the gates shortlisted by gradient"
    threshold = f"threshold {record['threshold']:.6g} ({origin[record['threshold_from']]})"
    stored, given = percent(record["baseline"]), percent(record["original"]["accuracy"])
    among = "at its turn" if record["exhaustive"] else "of those tried"
    steps = f"{counted(len(record['steps']), 'flip')}, each the most damaging {among}"
    items = [
        ("Model", f"{record['model']['description']}; {threshold}"),
        ("Data", f"{data['malicious']:,} malicious and {data['benign']:,} benign rows of {data['source']}"),
        ("Stored as", f"{record['storage']}: accuracy {stored}; as given, {given}"),
        ("Searched", f"{record['candidates']:,} bits, {signs} sign bits, {every}"),
        ("Step by step", f"{steps}: {key} {_change(record['start'], record['steps'][-1], key)}"),
    ]
    if held:
        count, keys = len(record["strongest"]), [key, *["false_positives"] * (key == "detection")]
        after = held["frontier"][count - 1]
        falls = ", ".join(f"{own.replace('_', ' ')} {_change(held['start'], after, own)}" for own in keys)
        items.append(("Unseen rows", f"{counted(count, 'flip')} chosen on half, judged on the rest: {falls}"))
    if capacity := record["capacity"]:
        spare = f"the low {capacity['low_bits']} of each of {capacity['parameters']:,} float32 parameters"
        items.append(("Spare bits", f"{capacity['bits']:,}: {spare}, for at most half a point of accuracy"))
    if faults := record["random"]:
        own = next((fault for fault in faults if fault["harmful"]), faults[-1])
        low, high = map(percent, own["harmful_interval"])
        harm = f"{own['harmful']} of {own['trials']} trials lose over a point (95% interval {low} to {high})"
        items.append(("Random faults", f"at a bit error rate of {own['rate']:g}, {harm}"))
    return Facts(items)


def curve(name: str, start: Record, steps: Sequence[Record], key: str, **looks: Any) -> Series:
    return Series(name, range(len(steps) + 1), [step[key] for step in (start, *steps)], **looks)


def _curves(record: Record) -> Lines:
    key, start, held = _aimed(record), record["start"], record["held_out"]
    series = [
        curve("strongest found", start, record["frontier"], key, tone="bad"),
        curve("step by step", start, record["steps"], key, dashed=True),
    ]
    if held:
        name = "chosen on half, judged on the rest"
        series.append(curve(name, held["start"], held["frontier"], key, tone="doubt"))
    if record["aim"] == "quiet":
        series.append(curve("false positives", start, record["frontier"], "false_positives", tone="quiet"))
    else:
        guess = [record["constant_guess"]] * 2
        series.append(
            Series("always one answer", [0, len(record["steps"])], guess, tone="quiet", dashed=True)
        )
    return Lines(series, "flipped bits", key, f"The detector's {key} as bits are flipped.", y_scale="share")


def _lists(record: Record) -> list[Block]:
    """The flips of the verdict, and those of the search step by step where they are others."""
    flips, strongest = record["steps"], record["strongest"]
    if flips[: len(strongest)] == strongest:
        return [flip_table(flips)]
    caption = 'These do more than as many steps. In result.json they are "strongest", and ' + (
        '"flips" begins with them.' if record["beam"] > 1 else '"flips" are the steps.'
    )
    return [flip_table(strongest, caption), Section("Step by step", [flip_table(flips)], folded=True)]


def flip_table(flips: Sequence[Record], caption: str = "") -> Table:
    likely = list(flips[0].get("log_likelihood", ()))
    rows = [
        [
            *map(str, (number, flip["tensor"], flip["index"], flip["bit"])),
            *(percent(flip[rate]) for rate in _RATES),
            *(f"{flip['log_likelihood'][name]:.2f}" for name in likely),
            where(flip),
        ]
        for number, flip in enumerate(flips, 1)
    ]
    head = ["flip", "tensor", "index", "bit", *_HEADS, *(f"log-l. {name}" for name in likely), "place"]
    return Table(head, rows, caption)


def timeline(flips: Sequence[Record], start: float, key: str = "accuracy") -> Bars:
    """What each flip costs, in order and coloured by tensor."""
    before = [start, *(flip[key] for flip in flips)]
    series = [
        (
            name,
            [
                max(old - flip[key], 0) if flip["tensor"] == name else None
                for old, flip in zip(before, flips, strict=False)
            ],
        )
        for name in dict.fromkeys(flip["tensor"] for flip in flips)
    ]
    labels = [f"{number}. {flip['feature'] or where(flip)}" for number, flip in enumerate(flips, 1)]
    return Bars(labels, series, f"{key} lost", "What each flip costs, in the order found.", "share")


def _timeline(record: Record) -> Bars:
    flips = record["steps"] if len(_lists(record)) == 1 else record["strongest"]
    return timeline(flips[:30], record["start"][_aimed(record)], _aimed(record))


def _tensors(record: Record) -> Iterator[Block]:
    key = _aimed(record)
    rows = [
        [
            own["name"],
            f"{math.prod(own['shape']):,}",
            str(own["flips"]),
            percent(own["worst_single"][key]) if own["worst_single"] else "-",
        ]
        for own in record["tensors"]
    ]
    yield Table(
        ["tensor", "parameters", "flips", f"{key} after its worst single flip"],
        rows,
        searchable=len(rows) > 20,
    )
    if alone := record["by_tensor"]:
        series = [curve(name, record["start"], own["frontier"], key) for name, own in alone.items()]
        yield Lines(series, "flipped bits", key, "The search within each tensor alone.", y_scale="share")
        yield from (Section(name, [flip_table(own["flips"])], folded=True) for name, own in alone.items())


def sensitivity_blocks(matrices: Sequence[Record]) -> Iterator[Block]:
    """Each emission matrix's most sensitive entries, and what they have in common with the search."""
    rows = []
    for matrix in matrices:
        steady = [entry for entry in matrix["entries"] if entry["steady"]]
        named = (
            [entry["feature"] or where(entry) for entry in steady if entry["flipped"] or every]
            for every in (True, False)
        )
        rows.append([matrix["tensor"], *("; ".join(dict.fromkeys(names)) or "-" for names in named)])
    yield Table(
        ["matrix", "among the ten most sensitive at every level", "of those, also flipped by the search"],
        rows,
    )
    for matrix in matrices:
        if matrix["tensor"].endswith("emissions"):
            series = [Series(where(own), matrix["levels"], own["change"]) for own in matrix["entries"][:6]]
            rows_used = f"on {matrix['rows']:,} rows of its class"
            caption = f"The six most sensitive entries of {matrix['tensor']}, {rows_used}."
            yield Lines(
                series,
                "change of the probability, up or down",
                "change of mean log-likelihood",
                caption,
                "share",
            )


def _sensitivity(record: Record) -> Iterator[Section]:
    if matrices := record.get("sensitivity"):
        how = "Each probability in turn is scaled up and down by 5 to 75%, and its row renormalised."
        yield Section("Proportional sensitivity", [how, *sensitivity_blocks(matrices)])


def _unaimed(record: Record) -> Iterator[Section]:
    if capacity := record["capacity"]:
        said = (
            f"Overwriting the low {capacity['low_bits']} bits of every float32 parameter with random ones "
            f"cost at most half a point of accuracy in each of {capacity['draws']} draws. That is "
            f"{capacity['bits']:,} bits in which data could be hidden; {capacity['lossless_bits']:,} cost "
            "nothing at all on these rows."
        )
        series = [
            Series("inverted", range(32), [capacity["baseline"], *record["sweep"]]),
            Series(
                "overwritten at random, worst draw", range(1, len(capacity["worst"]) + 1), capacity["worst"]
            ),
        ]
        caption = "Bits 0 to 22 are the mantissa, and 23 to 30 the exponent."
        yield Section(
            "Spare bits",
            [
                said,
                Lines(series, "low bits changed in every parameter", "accuracy", caption, y_scale="share"),
            ],
        )
    if faults := record["random"]:
        head = [
            "bit error rate",
            "flips expected",
            "mean accuracy",
            "middle 95% of trials",
            "lose over a point",
            "95% interval",
        ]
        rows = [
            [
                f"{own['rate']:g}",
                f"{own['expected_flips']:,.1f}",
                percent(own["mean"]),
                " to ".join(map(percent, own["range"])),
                f"{own['harmful']} of {own['trials']}",
                " to ".join(map(percent, own["harmful_interval"])),
            ]
            for own in faults
        ]
        yield Section(
            "Random faults",
            [Table(head, rows, f"Every stored {record['storage']} bit flips with the given chance.")],
        )


def _notes(record: Record) -> Iterator[str]:
    yield from (*record["model"]["notes"], *record["data"]["notes"])
    if any(
        own["role"] == "thresholds" and own["shape"] != [0] and not own["stored"] for own in record["tensors"]
    ):
        yield "The thresholds do not fit int8, so they stay as they are. --storage float32 searches them too."
    if record["original"]["accuracy"] - record["baseline"] > 0.01:
        yield f"Storing it as {record['storage']} already costs over a point of accuracy."
    if record["aim"] == "accuracy" and record["constant_guess"] > 0.9:
        yield "One class has over 90% of the rows, so accuracy says little. Try --aim quiet."
    if not record["capacity"]:
        yield "Spare bits and random faults were not measured. --trials 30 measures them."


def _method(record: Record) -> Iterator[str]:
    yield "The figures are those of a plain evaluation after each flip. Biases are never flipped."
    yield "Other sets of as many bits may do more damage than those found: this is no proof of safety."
    yield _LAYOUTS[record["layout"]]
    if record["storage"] == "float32":
        yield "Sums are taken in float64. The search leaves out flips that make a parameter infinite or NaN."
    yield from _notes(record)


def _next(record: Record) -> list[Section]:
    given = record["inputs"]
    files = [given["model"] or "MODEL", *(given["data"] or ["DATA"]), *given["options"]]
    command = ["redan", "bitflip", *files, *record["options"]]
    why = "Store the model so that flips are found and repaired, and clear its spare bits:"
    assumed = flags(threshold=None if record["threshold_from"] == "model" else record["threshold"])
    protect = ["redan", "protect", *files, *assumed, "--scrub", "--out", "protected.redan"]
    steps = [suggested(protect, why, run=record["digests"])]
    if record["aim"] == "accuracy":
        why = "Find flips that let malware through and raise no more false alarms:"
        steps.append(Command([*command, "--aim", "quiet"], why))
    return [Section("What to do next", steps), repeating(Command([*command, "--out", "flips"]), [])]
