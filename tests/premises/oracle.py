"""Brute force over every row that the rules allow, judged by the model's own `predict`, without Redan."""

import itertools

import numpy as np
import pandas as pd

from premises.data import TEXT

FLAGGED, PASSED, REFUSED = 1, 0, -1
# Redan rounds costs to 10 digits, and a float32 cell is not exactly the decimal that a file shows.
COST_TOLERANCE = 1e-6


class Oracle:
    """Every allowed edit of every malicious row, with its cost and the model's verdict."""

    def __init__(self, data, flags):
        """`flags` maps a pandas frame to whether the owner's model flags each row."""
        self.data = data
        self.malicious = np.flatnonzero(data.audited_labels != data.benign)
        self.columns = list(data.edits)
        origins, variants, costs = [], [], []
        for row in self.malicious:
            options = [self._options(column, data.audited[column].iloc[row]) for column in self.columns]
            for combination in itertools.product(*options):
                origins.append(row)
                variants.append([value for value, _ in combination])
                costs.append(sum(cost for _, cost in combination))
        self.origin, self.cost = np.array(origins), np.array(costs)
        self.rows = data.audited.iloc[self.origin].reset_index(drop=True)
        for column, values in zip(self.columns, zip(*variants, strict=True), strict=True):
            dtype = data.audited[column].dtype
            self.rows[column] = pd.Series(
                values, dtype=data.training[column].dtype if dtype == "category" else dtype
            )
        self.verdict = self._verdicts(flags)

    def _options(self, column, old):
        """The values that a cell may take, with their costs. The first is its own."""
        edit = self.data.edits[column]
        if column == TEXT:
            return [(old, 0), *((new, edit.price) for new in edit.values if not _same(new, old))]
        if pd.isna(old):
            return [(old, 0)]
        allowed = {"increase": np.greater, "decrease": np.less, "both": np.not_equal}[edit.allow]
        moves = [new for new in edit.values if allowed(new, float(old))]
        return [(old, 0), *((new, edit.price * abs(new - float(old))) for new in moves)]

    def _verdicts(self, flags):
        """A model refuses a whole batch for one bad cell, so rows with the same odd cells go together."""
        try:
            return np.asarray(flags(self.rows), int)
        except Exception:
            verdict = np.full(len(self.rows), REFUSED)
        odd = pd.DataFrame({"missing": self.rows.isna().any(axis=1), "infinite": _infinite(self.rows)})
        for group in odd.groupby(["missing", "infinite"]).indices.values():
            try:
                verdict[group] = flags(self.rows.iloc[group])
            except Exception:
                if not odd.iloc[group[0]].any():
                    raise
        return verdict

    def check(self, result, budget):
        """What is wrong with one line of an audit's results, or None."""
        variants = np.flatnonzero(self.origin == result["row"])
        unedited = self.verdict[variants[0]]
        if (result["status"] == "missed") != (unedited == PASSED) and not self._may_be_unscored(
            result, variants
        ):
            return f"wrong missed: the row is {result['status']}, and the model's verdict is {unedited}"
        if unedited == REFUSED and result["status"] != "open":
            return f"false proof: the model refuses the row, which is {result['status']}"
        if unedited != FLAGGED:
            return None
        passing = variants[(self.verdict[variants] == PASSED) & self._surely_allowed(variants)]
        cheapest = self.cost[passing].min(initial=np.inf)
        if result["lower"] > cheapest + COST_TOLERANCE or (
            result["status"] == "proven" and cheapest < budget - COST_TOLERANCE
        ):
            best = self.rows.iloc[passing[self.cost[passing].argmin()]].to_dict()
            return f"false proof: lower is {result['lower']}, but {best} passes at {cheapest}"
        return None if result["upper"] is None else self._check_evasion(result, variants)

    def is_open_though_it_passes(self, result):
        return result["status"] == "open" and self.verdict[np.argmax(self.origin == result["row"])] == PASSED

    def _may_be_unscored(self, result, variants):
        """Whether the row is open, and has a cell of which some models make NaN, and then any verdict."""
        row = self.rows.iloc[variants[:1]]
        return result["status"] == "open" and (row.isna().any(axis=None) or _infinite(row).any())

    def _surely_allowed(self, variants):
        """Redan may not know of a text value that only the training rows have."""
        if TEXT not in self.columns:
            return True
        return self.rows[TEXT].iloc[variants].isin(self.data.audited[TEXT].unique()).to_numpy()

    def _check_evasion(self, result, variants):
        edits = dict(result["edits"])
        matches = np.ones(len(variants), bool)
        for column in self.columns:
            cells = self.rows[column].iloc[variants]
            new = edits.pop(self.data.audit_name(column), cells.iloc[0])
            if column == TEXT and new == "":
                new = None
            matches &= np.array([_same(cell, new) for cell in cells])
        if edits or not matches.any():
            return f"false evasion: the rules do not allow {result['edits']}"
        variant = variants[matches][0]
        if self.verdict[variant] != PASSED:
            return f"false evasion: the model's verdict on {result['edits']} is {self.verdict[variant]}"
        if abs(self.cost[variant] - result["upper"]) > COST_TOLERANCE:
            return f"false evasion: {result['edits']} costs {self.cost[variant]}, not {result['upper']}"
        return None


def _same(one, other):
    if pd.isna(one) or pd.isna(other):
        return pd.isna(one) and pd.isna(other)
    return one == other if isinstance(one, str) else float(one) == float(other)


def _infinite(frame):
    return np.isinf(frame.select_dtypes("number").to_numpy(float)).any(axis=1)
