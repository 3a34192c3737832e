"""TCP flows and their rules, as in the paper "Adv-Bot: Realistic Adversarial Botnet Attacks"."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from redan.core.arrays import to_dense
from redan.core.errors import InputError
from redan.core.progress import Progress
from redan.data import Table, read_table, table_from
from redan.data.flows.cicflowmeter import canonical_key
from redan.data.streams import chunks
from redan.rules.expressions import parse_formula
from redan.rules.schema import Rules, parse_rules

# The features that the attacker sets. The paper calls them modifiable factors.
FACTORS = ("Dur", "TotPkts", "InBytes", "OutBytes")
# With TotBytes, the features that follow from the factors: a numerator and a denominator each.
_RATIOS = {
    "BytesPerPkt": ("TotBytes", "TotPkts"),
    "BytesPerSec": ("TotBytes", "Dur"),
    "PktsPerSec": ("TotPkts", "Dur"),
    "RatioOutIn": ("OutBytes", "InBytes"),
}
# A class needs this many distinct flows to give each side a test set.
_MIN_PER_CLASS = 160
_OUTLIER_QUANTILE = 0.99
# CTU-13 labels carry the number of their capture: V42 is scenario 1.
_BOTS = {
    "Neris": (42, 43, 50),
    "Rbot": (44, 45, 51, 52),
    "Virut": (46, 54),
    "Menti": (47,),
    "Sogou": (48,),
    "Murlo": (49,),
    "NSIS.ay": (53,),
}
_NUMERIC_COLUMNS = {
    *("Dur", "TotPkts", "SrcBytes", "DstBytes", "flow_duration", "protocol", "init_fwd_win_byts"),
    *("tot_fwd_pkts", "tot_bwd_pkts", "totlen_fwd_pkts", "totlen_bwd_pkts"),
}
_PORTS = {"well-known": (0, 1023), "registered": (1024, 49151), "dynamic": (49152, 65535)}


class TrainTest(NamedTuple):
    train: Table
    test: Table


@dataclass(frozen=True)
class FlowSet:
    """Distinct flows of one source: the features, then `family`, which is null for a benign flow."""

    name: str
    layout: str
    botnet: bool
    flows: pl.DataFrame
    # The formula of each dependent feature, capped at the greatest value seen.
    formulas: dict[str, str]

    def rules(self, shrink: bool) -> Rules:
        """The paper's attacker, priced: 1 buys a second, a packet and 100 bytes each way."""
        factor = {"allow": "both" if shrink else "increase", "price": 1.0, "min": 0.0}
        packet_sizes = self.flows["BytesPerPkt"].to_numpy()
        written = {
            "combine": "max",
            "default": "none",
            "constraints": [f"{packet_sizes.min()} * TotPkts <= TotBytes <= {packet_sizes.max()} * TotPkts"],
            "features": [
                factor | {"names": ["Dur"]},
                factor | {"names": ["TotPkts"], "min": 1.0, "integer": True},
                factor | {"names": ["InBytes", "OutBytes"], "price": 0.01, "integer": True},
            ],
            "derived": self.formulas,
        }
        return parse_rules(written, "the study")

    def sides(self, max_per_class: int, seed: int) -> dict[str, TrainTest]:
        """Disjoint, balanced halves of the flows for the attacker and the defender, each split 75:25."""
        rng = np.random.default_rng(seed)
        benign = self.flows["family"].is_null().to_numpy()
        eighth = min(benign.sum(), (~benign).sum(), max_per_class) // 8
        by_class = np.array(
            [rng.permutation(np.flatnonzero(mask))[: 8 * eighth] for mask in (benign, ~benign)]
        )
        table = table_from(self.flows.drop("family"), ~benign)
        positions = np.split(by_class, [3 * eighth, 4 * eighth, 7 * eighth], axis=1)
        parts = [table.take(rng.permutation(rows.ravel())) for rows in positions]
        return {"attacker": TrainTest(*parts[:2]), "defender": TrainTest(*parts[2:])}


def find_flow_sets(folder: Path, max_per_label: int, progress: Progress) -> tuple[list[FlowSet], list[str]]:
    """The data sets under `folder`, and a sentence on each that was passed over.

    All Argus files are one set, as CTU-13's scenarios are. CICFlowMeter files are one set a folder, with
    attacks other than botnets apart. At most `max_per_label` flows of a label are kept from each file.
    """
    frames_by_source = defaultdict(list)
    notes = []
    files = list(_flow_files(folder))
    for done, path in enumerate(files):
        progress("Reading flows", done, len(files))
        try:
            table = read_table(path)
        except InputError as error:
            notes.append(f"Passed over a file. {error}")
            continue
        if table.layout in _READERS:
            name = "Argus" if table.layout == "argus" else path.absolute().parent.name
            sampled = pl.int_range(pl.len()).shuffle(0).over("family") < max_per_label
            frames_by_source[name, table.layout].append(_READERS[table.layout](table).filter(sampled))
    found = []
    for (name, layout), frames in frames_by_source.items():
        # A column that only some files have would tell which file a flow came from.
        shared = [column for column in frames[0].columns if all(column in frame for frame in frames)]
        flows = pl.concat(frame.select(shared) for frame in frames)
        flows = flows.select(pl.exclude("family").fill_null(0), "family")
        is_botnet = pl.col("family").str.contains("(?i)bot") | (layout == "argus")
        for botnet, title in ((True, f"{name}, botnets"), (False, f"{name}, other attacks")):
            subset = flows.filter(pl.col("family").is_null() | (is_botnet == botnet))
            if subset["family"].is_null().all():
                continue
            subset, formulas = _with_dependent_features(_clean_flows(subset))
            count = min(subset["family"].null_count(), subset["family"].count())
            if count >= _MIN_PER_CLASS:
                found.append(FlowSet(title, layout, botnet, subset, formulas))
            else:
                notes.append(
                    f"Passed over {title}: a class has {count} distinct TCP flows, under {_MIN_PER_CLASS}."
                )
    if not found:
        raise InputError(
            f"{folder} has no labelled Argus or CICFlowMeter files with {_MIN_PER_CLASS} distinct TCP flows "
            "a class. Give a folder with CTU-13's binetflow files or the CIC CSV files. "
            f"{' '.join(notes[:1])}".strip()
        )
    return sorted(found, key=lambda each: (not each.botnet, each.layout, each.name)), notes


def _flow_files(folder: Path) -> Iterator[Path]:
    """Files whose first line names an Argus or CICFlowMeter column."""
    for path in sorted(folder.rglob("*")):
        if path.is_file() and {".csv", ".binetflow"} & {suffix.lower() for suffix in path.suffixes}:
            try:
                header = next(chunks(path), b"").partition(b"\n")[0][:8192].decode(errors="replace")
            except InputError:
                header = "SrcBytes"  # Reading it in full gives the reason.
            if "SrcBytes" in header or "flow_duration" in map(canonical_key, header.split(",")):
                yield path


def _labelled_frame(table: Table) -> pl.DataFrame:
    """Features and side columns together, with the label of each malicious flow as `family`."""
    table = table.keep(
        tuple(name for name in table.names if (canonical_key(name) or name) in _NUMERIC_COLUMNS)
    )
    frame = pl.DataFrame(to_dense(table.X), list(table.names), orient="row")
    assert table.side is not None and table.label is not None
    written = table.side[table.label].cast(pl.String).str.strip_chars()
    family = pl.when(pl.Series(np.asarray(table.y) == 1)).then(written)
    side_columns = [column for column in table.side if column.name not in frame]
    return frame.hstack(side_columns).with_columns(family=family)


def _port_classes(frame: pl.DataFrame, source: str, destination: str) -> dict[str, pl.Expr]:
    """A 0/1 feature for each end of a flow and range of ports. The attacker cannot change these."""
    return {
        f"{end} port {kind}": pl.col(column).cast(pl.Int64, strict=False).is_between(*bounds).cast(pl.Float64)
        for end, column in (("source", source), ("destination", destination))
        for kind, bounds in _PORTS.items()
        if column in frame
    }


def _argus(table: Table) -> pl.DataFrame:
    frame = _labelled_frame(table)
    if "Proto" in frame:
        frame = frame.filter(pl.col("Proto").str.to_lowercase() == "tcp")
    bots = {str(number): name for name, numbers in _BOTS.items() for number in numbers}
    bot = pl.col("family").str.extract(r"-V(\d+)").replace_strict(bots, default="Botnet")
    return frame.select(
        "Dur",
        "TotPkts",
        InBytes="DstBytes",
        OutBytes="SrcBytes",
        **_port_classes(frame, "Sport", "Dport"),
        **{name: pl.col(name).cast(pl.Float64, strict=False) for name in ("sTos", "dTos") if name in frame},
        family=pl.when(pl.col("family").is_not_null()).then(bot),
    )


def _cicflowmeter(table: Table) -> pl.DataFrame:
    frame = _labelled_frame(table)
    frame = frame.rename({name: key for name in frame.columns if (key := canonical_key(name))})
    if "protocol" in frame:
        frame = frame.filter(protocol=6)
    elif "init_fwd_win_byts" in frame:
        # Files without the protocol write -1 for the TCP window of other flows.
        frame = frame.filter(pl.col("init_fwd_win_byts") >= 0)
    return frame.select(
        Dur=pl.col("flow_duration") / 1e6,
        TotPkts=pl.col("tot_fwd_pkts") + pl.col("tot_bwd_pkts"),
        InBytes="totlen_bwd_pkts",
        OutBytes="totlen_fwd_pkts",
        **_port_classes(frame, "src_port", "dst_port"),
        family="family",
    )


_READERS = {"argus": _argus, "cicflowmeter": _cicflowmeter}


def _clean_flows(flows: pl.DataFrame) -> pl.DataFrame:
    """Without impossible flows, repeats and outliers."""
    factors = pl.col(FACTORS)
    flows = flows.filter(pl.all_horizontal(factors.is_finite() & (factors >= 0)), pl.col("TotPkts") >= 1)
    flows = flows.unique(pl.exclude("family"), keep="first", maintain_order=True)
    # The limits are each class's own, so that they cannot cut away a class that is small or extreme.
    limits = factors.quantile(_OUTLIER_QUANTILE).over(pl.col("family").is_null())
    return flows.filter(pl.all_horizontal(factors <= limits))


def _with_dependent_features(flows: pl.DataFrame) -> tuple[pl.DataFrame, dict[str, str]]:
    """The flows with those features after the factors, and the formula of each."""
    flows = flows.with_columns(TotBytes=pl.col("InBytes") + pl.col("OutBytes"))
    formulas = {"TotBytes": "InBytes + OutBytes"}
    for name, (above, below) in _RATIOS.items():
        ratios = (flows[above] / flows[below]).to_numpy()
        cap = ratios[np.isfinite(ratios)].max(initial=1)
        # As in the paper, x / 0 is the greatest value seen, and 0 / 0 is 0.
        formulas[name] = f"when({below}, min({above} / {below}, {cap}), when({above}, {cap}, 0))"
        operands = flows.select(above, below).to_numpy().T
        values = parse_formula(formulas[name], {above: 0, below: 1}).evaluate(operands.__getitem__)
        flows = flows.with_columns(pl.Series(name, values))
    return flows.select(*FACTORS, *formulas, pl.exclude(*FACTORS, *formulas, "family"), "family"), formulas
