"""Choosing, for a draft, among the relations in a table, and measuring each on held-out rows.

A relation restricts the attacker, so one that holds by habit or by chance would flatter the detector. Only
those that the rows establish are put in force. The others are suggested.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from redan.core.arrays import Bools, Floats, Matrix, take_columns, to_dense, zero_one
from redan.core.stats import wilson
from redan.data.table import Table
from redan.rules import formulas
from redan.rules.column_types import spread
from redan.rules.edits import columns_of
from redan.rules.expressions import quote_name
from redan.rules.frozen import SAMPLE_ROWS, sample_rows
from redan.rules.relations import Relation, find_relations
from redan.rules.relations.sample import LONG_SUM, MANY_VALUES, informative_rows, off_mode
from redan.rules.relations.sums import prefix_families, runs_with_sums
from redan.rules.resolve import resolve
from redan.rules.rounding import decimal_unit, has_more_decimals
from redan.rules.schema import Rules

# A third of the rows is held out, and more of a large table.
_HELD_OUT_SHARE = 1 / 3
_MOST_ROWS = 12_000
# An audit asks about a few frozen columns, and a draft about all.
_EFFORT = 3
_MOST_FAMILIES = 24
# A formula may fail in this share of the rows, as on corrupt records. Look-alikes fail more often.
_MOST_FAILING = 0.001
_LEAST_SUGGESTED = 0.9
# Two flags that always come together show one case. A formula is established by this many.
_FEWEST_CASES = 8
_MOST_ORDERED_COLUMNS = 150
_MOST_SUGGESTED_ORDERINGS = 5
# Numbers that were measured have at most this many decimals. Those that were computed often have more.
_MEASURED_DECIMALS = 6
# A formula may ignore a column's rounding if its last digit is at most this share of its spread.
_FINE_STEP = 1e-3
# An error of this share of the last digit comes from arithmetic, and not from rounding to that digit.
_EXACT = 0.01


@dataclass(frozen=True)
class Finding:
    """A formula, a constraint or a one-hot group, with its record on the held-out rows."""

    text: str
    inputs: tuple[int, ...]
    # Whether the rows establish it.
    in_force: bool
    # The lower end of the 95% interval of the share of rows on which it holds.
    share: float
    # Whether no row fails it.
    is_exact: bool = True


class Discovery:
    """The relations among the `quantities` columns of a table."""

    def __init__(self, table: Table, quantities: Bools) -> None:
        self._table = table
        self._quantities = quantities
        rows = sample_rows(table, _MOST_ROWS)
        self._rows = rows[np.random.default_rng(0).permutation(rows.shape[0])]
        self._searched = min(SAMPLE_ROWS, rows.shape[0] - int(_HELD_OUT_SHARE * rows.shape[0]))
        self.families = prefix_families(table.names, np.flatnonzero(quantities).tolist())[:_MOST_FAMILIES]
        # After `formulas`: by column, the relations for which no formula is known.
        self.unstated: dict[int, Relation] = {}

    def formulas(self) -> dict[int, Finding]:
        """Formulas for the columns that follow from others. None depends on itself."""
        X = self._rows[: self._searched]
        rank = _complexity(X)
        found: dict[int, Finding] = {}
        usable = self._quantities.copy()
        # Copies go first, since every other relation has a twin for each. Sums show their own direction.
        for stage in ("copies", "sums", "others"):
            targets = usable & ~np.isin(np.arange(len(usable)), list(_in_force(found)))
            if stage == "copies":
                relations = _copies(X, self._table.names, usable)
                usable[[relation.column for relation in relations]] = False
            else:
                excluded = _exclusions(X, found, targets, rank if stage == "others" else None)
                relations = self._search(X, usable, targets, excluded, linear_only=stage == "sums")
            for relation in sorted(relations, key=lambda relation: -rank[relation.column]):
                finding = self._measured(relation)
                if finding and not finding.is_exact and len(relation.inputs) > LONG_SUM:
                    finding = self._with_rare_terms(relation.column, finding, usable)
                if finding and not _is_circular(found, relation.column, finding):
                    found[relation.column] = finding
                elif relation.formula is None:
                    self.unstated[relation.column] = relation
        return found

    def _search(
        self, X: Matrix, usable: Bools, targets: Bools, excluded: dict[int, set[int]], *, linear_only: bool
    ) -> list[Relation]:
        """`find_relations` among the `usable` columns alone."""
        columns = np.flatnonzero(usable).tolist()
        place = {column: k for k, column in enumerate(columns)}

        def places(some: Iterable[int]) -> list[int]:
            return [place[column] for column in some if column in place]

        relations = find_relations(
            take_columns(X, np.flatnonzero(usable)),
            names=[self._table.names[column] for column in columns],
            targets=targets[usable],
            drivers=usable[usable],
            groups=[np.array(group) for group in map(places, self.families) if len(group) > 3],
            excluded={k: set(places(excluded.get(column, ()))) for column, k in place.items()},
            linear_only=linear_only,
            effort=_EFFORT,
        )
        return [
            replace(found, column=columns[found.column], inputs=tuple(columns[k] for k in found.inputs))
            for found in relations
        ]

    def _measured(self, relation: Relation) -> Finding | None:
        """The relation with its share of rows, by the test that an audit applies to a formula."""
        # Rounded inputs can hide from the search that a column is the very expression it is monotone in.
        if not (text := relation.formula or relation.argument):
            return None
        table, column = self._table, relation.column
        rules = Rules(default="none", derived={table.names[column]: text})
        threat = formulas.calibrated(resolve(rules, table, "the draft"), self._rows[: self._searched])
        fails = formulas.contradictions(threat, dict(threat.derived), self._rows)[column]
        if fails.mean() > 1 - _LEAST_SUGGESTED:
            return None
        cells = self._cells([column, *relation.inputs])
        cases = len(np.unique(cells[off_mode(cells[:, 0])][:SAMPLE_ROWS], axis=0))
        # A near copy is often the lesser of two columns, and bins may go on beyond those seen.
        most_failing = _MOST_FAILING if len(relation.inputs) > 1 else 0
        has_bins = text.count("when(") > 1
        in_force = bool(fails.mean() <= most_failing and cases >= _FEWEST_CASES and not has_bins)
        formula = dict(threat.derived)[column]
        computed = formula.evaluate(columns_of(self._rows, formula.columns()).__getitem__)
        text = _with_rounding(text, computed[~fails], cells[~fails, 0])
        return Finding(text, relation.inputs, in_force, self._share(fails), not fails.any())

    def _with_rare_terms(self, column: int, finding: Finding, usable: Bools) -> Finding:
        """A long sum found again in all the rows. It keeps its share, as none are left to test it on."""
        target = np.arange(len(usable)) == column
        for relation in self._search(self._rows[: 2 * SAMPLE_ROWS], usable, target, {}, linear_only=True):
            if (refitted := self._measured(relation)) and refitted.is_exact:
                return replace(refitted, share=finding.share)
        return finding

    def orderings(self, found: dict[int, Finding]) -> list[Finding]:
        """Constraints a <= b that no row breaks, and that neither scale nor a formula explains.

        One is in force if the rows meet it with equality at many values, and strictly at many: they then
        press against a boundary. A minimum and a maximum do so where there is one packet.
        """
        numeric = np.flatnonzero(self._quantities & ~self._table.zero_one).tolist()
        # No constraint may read a range.
        ranged = {column for column, finding in found.items() if finding.text.startswith("between(")}
        numeric = [column for column in numeric if ranged.isdisjoint(with_inputs(found, [column]))]
        # A function of one column would repeat that column's orderings.
        columns = np.array([k for k in numeric if k not in found or len(found[k].inputs) > 1], np.int64)
        busiest = np.argsort(-informative_rows(self._cells(columns)), kind="stable")
        columns = np.sort(columns[busiest[:_MOST_ORDERED_COLUMNS]])
        cells = self._cells(columns)
        searched, held_out = cells[: self._searched], cells[self._searched :]
        below = np.array([~(column[:, None] > searched).any(axis=0) for column in searched.T], bool)
        below = below.reshape(len(columns), len(columns))
        below &= ~below.T
        # Of a <= b <= c, the ordering of a and c follows.
        direct = below & ~(below @ below)
        findings = []
        for low, high in np.argwhere(direct):
            a, b = searched[:, low], searched[:, high]
            pair = (int(columns[low]), int(columns[high]))
            has_formula = pair[0] in with_inputs(found, pair[1:]) or pair[1] in with_inputs(found, pair[:1])
            # With the rows shuffled, an ordering by scale would hold as well.
            is_surprising = np.count_nonzero(a > np.roll(b, 1)) >= max(MANY_VALUES, len(a) / 10)
            if has_formula or not is_surprising or (held_out[:, low] > held_out[:, high]).any():
                continue
            in_force = min(len(np.unique(a[a == b])), len(np.unique(a[a < b]))) >= MANY_VALUES
            text = " <= ".join(quote_name(self._table.names[column]) for column in pair)
            share = self._share(~(cells[:, low] <= cells[:, high]))
            findings.append(Finding(text, pair, in_force, share))
        suggested = [finding for finding in findings if not finding.in_force][:_MOST_SUGGESTED_ORDERINGS]
        return [finding for finding in findings if finding.in_force] + suggested

    def one_hot_groups(self) -> list[Finding]:
        """Runs and families of 0/1 columns of which every row sets exactly one, less those that none sets."""
        X = self._rows[: self._searched]
        flags = self._quantities & self._table.zero_one
        findings: list[Finding] = []
        for group in [*map(np.array, self.families), *runs_with_sums(X, np.ones((X.shape[0], 1)))]:
            if not flags[group].all():
                continue
            members = np.compress(take_columns(self._rows, group).sum(axis=0) > 0, group)
            fails = take_columns(self._rows, members).sum(axis=1) != 1
            is_new = not any(set(members) & set(finding.inputs) for finding in findings)
            if not is_new or fails.any():
                continue
            # One member that nearly every row sets is no evidence of a group.
            if len(fails) - self._cells(members).sum(axis=0).max() >= MANY_VALUES:
                findings.append(Finding("", tuple(members.tolist()), True, self._share(fails)))
        return findings

    def _cells(self, columns: Sequence[int] | np.ndarray) -> Floats:
        return to_dense(take_columns(self._rows, np.array(columns, np.int64)))

    def _share(self, fails: Bools) -> float:
        held_out = fails[self._searched :]
        return wilson(int(np.count_nonzero(~held_out)), len(held_out))[0]


def _with_rounding(text: str, computed: Floats, recorded: Floats) -> str:
    """The formula with the rounding that its column shows, if that is coarse.

    Left unrounded, it would be off by up to a step of the column, and a proof would be about other values.
    """
    known = np.isfinite(computed) & np.isfinite(recorded)
    computed, recorded = computed[known], recorded[known]
    unit = decimal_unit(recorded)
    steps = np.abs(computed - recorded).max(initial=0) / (unit or np.inf)
    if steps <= _EXACT or unit <= _FINE_STEP * spread(recorded):
        return text
    if (np.floor(computed) == recorded).all():
        return f"floor({text})"
    # Programs differ in which way they round a half, so the formula allows both.
    slack = unit / 2 if steps <= 0.5 + _EXACT else unit
    return f"between({text} - {slack:.9g}, {text} + {slack:.9g})"


def _in_force(found: dict[int, Finding]) -> dict[int, Finding]:
    return {column: finding for column, finding in found.items() if finding.in_force}


def with_inputs(found: dict[int, Finding], columns: Sequence[int]) -> set[int]:
    """These columns, and all that their formulas in force read, directly or through others."""
    reached, waiting = set(columns), list(columns)
    while waiting:
        if (finding := found.get(waiting.pop())) and finding.in_force:
            waiting += set(finding.inputs) - reached
            reached.update(finding.inputs)
    return reached


def _is_circular(found: dict[int, Finding], column: int, finding: Finding) -> bool:
    """Whether the formula reads a result of its column, or is a suggestion that only turns another round."""
    turned = any(column in found[source].inputs for source in finding.inputs if source in found)
    return column in with_inputs(found, finding.inputs) or (turned and not finding.in_force)


def _complexity(X: Matrix) -> np.ndarray:
    """Each column's rank, from the likeliest to be measured to the likeliest to be computed from others.

    Whole numbers come first, then those with few decimals. Within a kind, results are usually added last.
    """
    kind = sum(has_more_decimals(X, decimals).astype(int) for decimals in (0, _MEASURED_DECIMALS))
    return np.argsort(np.argsort(kind, kind="stable"))


def _exclusions(
    X: Matrix, found: dict[int, Finding], targets: Bools, rank: np.ndarray | None
) -> dict[int, set[int]]:
    """For each target, the columns that follow from it, and those of a higher `rank` if that is given."""
    excluded: dict[int, set[int]] = {}
    for column in _in_force(found):
        for source in with_inputs(found, [column]):
            excluded.setdefault(source, set()).add(column)
    if rank is not None:
        varied = np.flatnonzero(targets & ~zero_one(X))
        for target, values in zip(varied.tolist(), to_dense(take_columns(X, varied)).T, strict=True):
            # A column of few values cannot be inverted to give another, so its direction is not in doubt.
            if len(np.unique(values)) >= MANY_VALUES:
                excluded.setdefault(target, set()).update(np.flatnonzero(rank > rank[target]).tolist())
    return excluded


def _copies(X: Matrix, names: Sequence[str], usable: Bools) -> list[Relation]:
    """The columns, of more than a few values, that equal an earlier one."""
    columns = np.flatnonzero(usable & ~zero_one(X))
    first: dict[bytes, int] = {}
    relations = []
    for column, values in zip(columns.tolist(), to_dense(take_columns(X, columns)).T, strict=True):
        original = first.setdefault(values.tobytes(), column)
        if original != column and len(np.unique(values)) >= _FEWEST_CASES:
            relations.append(Relation(column, (original,), quote_name(names[original])))
    return relations
