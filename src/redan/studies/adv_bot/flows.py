"""The paper's preparation: TCP flows in the features that Argus and CICFlowMeter share, and their rules."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from redan.core.arrays import to_dense
from redan.core.errors import InputError
from redan.core.progress import Progress
from redan.data import Table, read_table, table_from
from redan.data.flows.cicflowmeter import canonical
from redan.data.streams import chunks
from redan.rules.expressions import parse_formula

FACTORS = ("Dur", "TotPkts", "InBytes", "OutBytes")
DEPENDENT = ("TotBytes", "BytesPerPkt", "BytesPerSec", "PktsPerSec", "RatioOutIn")
# A class needs this many distinct flows to give each side a test set.
FEWEST = 160
OUTLIERS = 0.99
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
_READ = {
    *("Dur", "TotPkts", "SrcBytes", "DstBytes", "flow_duration", "protocol", "init_fwd_win_byts"),
    *("tot_fwd_pkts", "tot_bwd_pkts", "totlen_fwd_pkts", "totlen_bwd_pkts"),
}
_PORTS = {"well-known": (0, 1023), "registered": (1024, 49151), "dynamic": (49152, 65535)}


@dataclass(frozen=True)
class Corpus:
    """Distinct flows of one source: the features, then `family`, which is null for a benign flow."""

    name: str
    layout: str
    botnet: bool
    flows: pl.DataFrame
    # The formula of each dependent feature, capped at the greatest value seen.
    formulas: dict[str, str]

    def rules(self, shrink: bool) -> dict[str, Any]:
        """The paper's attacker, priced: 1 buys a second, a packet and 100 bytes each way."""
        allow, sizes = "both" if shrink else "increase", self.flows["BytesPerPkt"].to_numpy()
        return {
            "combine": "max",
            "default": "none",
            "constraints": [f"{sizes.min()} * TotPkts <= TotBytes <= {sizes.max()} * TotPkts"],
            "features": [
                {"names": ["Dur"], "allow": allow, "price": 1.0, "min": 0.0},
                {"names": ["TotPkts"], "allow": allow, "price": 1.0, "min": 1.0, "integer": True},
                {
                    "names": ["InBytes", "OutBytes"],
                    "allow": allow,
                    "price": 0.01,
                    "min": 0.0,
                    "integer": True,
                },
            ],
            "derived": self.formulas,
        }

    def sides(self, most: int, seed: int) -> dict[str, tuple[Table, Table]]:
        """The attacker's and the defender's training and test flows: halves, 75:25, balanced, none shared."""
        rng, benign = np.random.default_rng(seed), self.flows["family"].is_null().to_numpy()
        count = min(benign.sum(), (~benign).sum(), most) // 8 * 8
        drawn = np.array([rng.permutation(np.flatnonzero(own))[:count] for own in (benign, ~benign)])
        table = table_from(self.flows.drop("family"), ~benign)
        parts = [
            table.take(rng.permutation(part.ravel()))
            for part in np.split(drawn, count // 8 * np.array([3, 4, 7]), 1)
        ]
        return {"attacker": (parts[0], parts[1]), "defender": (parts[2], parts[3])}


def find_corpora(folder: Path, most: int, progress: Progress) -> tuple[list[Corpus], list[str]]:
    """The data sets under `folder`, and a sentence on each that was passed over.

    All Argus files are one set, as CTU-13's scenarios are. CICFlowMeter files are one set a folder, with
    attacks other than botnets apart. At most `most` flows of a label are kept from each file.
    """
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Give --data the folder that holds the flow files.")
    found, notes, files = defaultdict(list), [], list(_flow_files(folder))
    for done, path in enumerate(files):
        progress("Reading flows", done, len(files))
        try:
            table = read_table(path)
        except InputError as error:
            notes.append(f"Passed over a file. {error}")
            continue
        if table.layout in _READERS:
            name = "Argus" if table.layout == "argus" else path.absolute().parent.name
            flows = _READERS[table.layout](table)
            found[name, table.layout].append(
                flows.filter(pl.int_range(pl.len()).shuffle(0).over("family") < most)
            )
    corpora = []
    for (name, layout), frames in found.items():
        # A column that only some files have would tell which file a flow came from.
        shared = [column for column in frames[0].columns if all(column in frame for frame in frames)]
        flows = pl.concat(frame.select(shared) for frame in frames)
        flows = flows.select(pl.exclude("family").fill_null(0), "family")
        botnet = pl.col("family").str.contains("(?i)bot") | (layout == "argus")
        for is_botnet, title in ((True, f"{name}, botnets"), (False, f"{name}, other attacks")):
            own = flows.filter(pl.col("family").is_null() | (botnet == is_botnet))
            if own["family"].is_not_null().any():
                own, formulas = _cleaned(own)
                if (count := min(own["family"].null_count(), own["family"].count())) >= FEWEST:
                    corpora.append(Corpus(title, layout, is_botnet, own, formulas))
                else:
                    notes.append(
                        f"Passed over {title}: a class has {count} distinct TCP flows, under {FEWEST}."
                    )
    if not corpora:
        raise InputError(
            f"{folder} has no labelled Argus or CICFlowMeter files with {FEWEST} distinct TCP flows a class. "
            f"Give a folder with CTU-13's binetflow files or the CIC CSV files. {' '.join(notes[:1])}".strip()
        )
    return sorted(corpora, key=lambda corpus: (not corpus.botnet, corpus.layout, corpus.name)), notes


def _flow_files(folder: Path) -> Iterator[Path]:
    """Files whose first line names an Argus or CICFlowMeter column."""
    for path in sorted(folder.rglob("*")):
        if path.is_file() and {".csv", ".binetflow"} & {suffix.lower() for suffix in path.suffixes}:
            try:
                header = next(chunks(path), b"").partition(b"\n")[0][:8192].decode(errors="replace")
            except InputError:
                header = "SrcBytes"  # Reading it in full gives the reason.
            if "SrcBytes" in header or "flow_duration" in map(canonical, header.split(",")):
                yield path


def _records(table: Table) -> pl.DataFrame:
    """Features and side columns together, with the label of each malicious flow as `family`."""
    table = table.keep(tuple(name for name in table.names if (canonical(name) or name) in _READ))
    frame = pl.DataFrame(to_dense(table.X), list(table.names), orient="row")
    assert table.side is not None and table.label is not None
    written = table.side[table.label].cast(pl.String).str.strip_chars()
    family = pl.when(pl.Series(np.asarray(table.y) == 1)).then(written)
    return frame.hstack([column for column in table.side if column.name not in frame]).with_columns(
        family=family
    )


def _port_classes(frame: pl.DataFrame, source: str, destination: str) -> dict[str, pl.Expr]:
    return {
        f"{end} port {kind}": pl.col(column).cast(pl.Int64, strict=False).is_between(*bounds).cast(pl.Float64)
        for end, column in (("source", source), ("destination", destination))
        for kind, bounds in _PORTS.items()
        if column in frame
    }


def _argus(table: Table) -> pl.DataFrame:
    frame = _records(table)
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
    frame = _records(table)
    frame = frame.rename({name: key for name in frame.columns if (key := canonical(name))})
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


def _cleaned(flows: pl.DataFrame) -> tuple[pl.DataFrame, dict[str, str]]:
    """Without broken flows, repeats and outliers, and with the dependent features and their formulas."""
    factors = pl.col(FACTORS)
    flows = flows.filter(pl.all_horizontal(factors.is_finite() & (factors >= 0)), pl.col("TotPkts") >= 1)
    flows = flows.unique(pl.exclude("family"), keep="first", maintain_order=True)
    # The limits are each class's own, so that they cannot cut away a class that is small or extreme.
    limits = factors.quantile(OUTLIERS).over(pl.col("family").is_null())
    flows = flows.filter(pl.all_horizontal(factors <= limits))
    flows = flows.with_columns(TotBytes=pl.col("InBytes") + pl.col("OutBytes"))
    formulas = {"TotBytes": "InBytes + OutBytes"}
    for name, above, below in zip(
        DEPENDENT[1:],
        ("TotBytes", "TotBytes", "TotPkts", "OutBytes"),
        ("TotPkts", "Dur", "Dur", "InBytes"),
        strict=True,
    ):
        ratios = (flows[above] / flows[below]).to_numpy()
        most = ratios[np.isfinite(ratios)].max(initial=1)
        # As in the paper, x / 0 is the greatest value seen, and 0 / 0 is 0.
        formulas[name] = f"when({below}, min({above} / {below}, {most}), when({above}, {most}, 0))"
        cells = flows.select(above, below).to_numpy().T
        values = parse_formula(formulas[name], {above: 0, below: 1}).evaluate(cells.__getitem__)
        flows = flows.with_columns(pl.Series(name, values))
    return flows.select(*FACTORS, *DEPENDENT, pl.exclude(*FACTORS, *DEPENDENT, "family"), "family"), formulas
