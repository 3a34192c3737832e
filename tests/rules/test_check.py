"""Rules against the table: contradicted formulas, and frozen columns that move. On synthetic data."""

import os
import tomllib
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from scipy import sparse

from redan import InputError
from redan.data import read_table, table_from
from redan.data.chunked import ChunkedTable
from redan.data.table import Table
from redan.rules.check import check_rules
from redan.rules.choose import choose
from redan.rules.edits import Proposals, apply
from redan.rules.formulas import contradicted
from redan.rules.frozen import sample_rows
from redan.rules.resolve import resolve, with_actions

EDITABLE = {"names": ["sent", "packets", "duration"], "allow": "increase", "price": 1.0}
RULES = {"default": "none", "features": [EDITABLE]}


def flows(rows=600, seed=0):
    """Three editable columns and three others, correlated and with heavy tails as in real flows."""
    rng = np.random.default_rng(seed)
    packets = np.ceil(rng.lognormal(1.5, 1.2, rows))
    return {
        "sent": np.round(packets * rng.uniform(0, 900, rows) * (rng.random(rows) < 0.8)),
        "packets": packets,
        "duration": np.round(rng.lognormal(0, 2, rows) * (packets > 1), 6),
        "received": np.round(packets * rng.lognormal(4, 1.5, rows)),
        "ttl": rng.choice([64.0, 128.0, 255.0], rows),
        "tls": rng.integers(2, size=rows).astype(float),
    }


def checked(columns, rules=RULES, read=None):
    table = columns if isinstance(columns, Table) else table_from(pl.DataFrame(columns))
    read = np.array([table.position[name] for name in read or table.names])
    written, source = choose(rules, table)
    table = with_actions(written, table)
    return check_rules(written, resolve(written, table, source), table, read), table


def refusal(*arguments, **keywords):
    with pytest.raises(InputError) as raised:
        checked(*arguments, **keywords)
    return str(raised.value)


def advice(message):
    """The two alternatives of a refusal, parsed."""
    derived, frozen = message[message.index("[derived]") :].split(
        "Or, for what truly stays fixed under attack:"
    )
    return tomllib.loads(derived)["derived"], tomllib.loads(frozen)["features"]


def engineered(text, columns):
    with np.errstate(all="ignore"):
        return eval(text, {"np": np}, dict(columns)).astype(float)


STATED = [
    "sent",
    "8 * sent",
    "sent + received",
    "sent - received",
    "sent + 40 * packets + 12",
    "0.25 * sent + 3.5 * duration - received",
    "sent / packets",
    "received / packets",
    "sent / duration",
    "np.nan_to_num(sent / duration, posinf=0)",
    "sent / (duration + 1e-9) * (duration > 0)",
    "sent / (received + 1)",
    "sent / (sent + received)",
    "np.nan_to_num((sent + received) / duration, posinf=0)",
    "packets * duration",
    "np.log1p(sent)",
    "np.log10(packets)",
    "np.sqrt(duration)",
    "np.log1p(sent / packets)",
    "(sent - sent.mean()) / sent.std()",
    "sent > 0",
    "duration > 2.5",
    "packets == 2",
    "np.clip(sent, 100, 5000)",
    "sent // packets",
    "(sent + received) / packets",
]
UNSTATED = [
    "np.tanh(sent / 5000)",
    "np.sort(sent).searchsorted(sent)",
    "np.digitize(sent, [100, 1000, 5000])",
]
PRINTED = {
    "in full": lambda values: values,
    "float32": lambda values: values.astype(np.float32).astype(float),
    "three decimals": lambda values: values.round(3),
    "four digits": lambda values: np.array([float(f"{value:.4g}") for value in values]),
}


@pytest.mark.parametrize("printed", PRINTED)
@pytest.mark.parametrize("text", STATED + UNSTATED)
def test_a_frozen_function_of_editable_columns_is_refused(text, printed):
    columns = flows()
    columns["extra"] = PRINTED[printed](engineered(text, columns))
    message = refusal(columns, read=["extra", "packets"])
    assert "'extra'" in message
    checked(columns, RULES | {"features": [EDITABLE, *advice(message)[1]]}, read=["extra", "packets"])


@pytest.mark.parametrize("text", STATED)
def test_the_formula_in_a_refusal_settles_it_and_holds_on_other_rows(text):
    columns, others = flows(), flows(seed=1)
    columns["extra"] = engineered(text, columns)
    derived = advice(refusal(columns))[0]
    assert list(derived) == ["extra"]
    threat, _ = checked(columns, RULES | {"derived": derived})
    if "mean" not in text:
        others["extra"] = engineered(text, others)
        assert contradicted(threat, np.column_stack(list(others.values()))).mean() < 0.01


@pytest.mark.parametrize(
    "text",
    [
        "sent > received",
        "(sent > 300) & (sent < 2000)",
        "np.digitize(sent + received, [500, 2000, 9000])",
        "np.round(sent / 1024, 1)",
        "sent % 8",
    ],
)
def test_the_formula_for_a_coarse_column_settles_its_refusal(text):
    columns = flows()
    columns["extra"] = engineered(text, columns)
    threat, table = checked(columns, RULES | {"derived": advice(refusal(columns))[0]})
    assert not contradicted(threat, table.X).any()


@pytest.mark.parametrize("text", ["sent / (packets + 1)", "sent / (sent + duration)", "duration < 1"])
def test_columns_that_resemble_the_operands_do_not_hide_them(text):
    rng, columns = np.random.default_rng(0), flows()
    columns["extra"] = engineered(text, columns)
    sources = [columns["extra"], *(columns[name] for name in EDITABLE["names"])]
    alike = {
        f"like_{k}": sources[k % 4] * rng.lognormal(0, 0.1, 600) + rng.random(600) / 50 for k in range(40)
    }
    rules = RULES | {"features": [EDITABLE, {"match": "like_*", "allow": "both", "price": 1.0}]}
    assert "'extra'" in refusal(columns | alike, rules, read=["extra", "sent"])


@pytest.mark.parametrize(
    "text",
    [
        "(sent - 1500.5) ** 2",
        "(packets - 4.3) ** 2",
        "np.abs((duration - duration.mean()) / duration.std())",
        "sent % 8",
        "packets % 2",
        "np.sin(duration)",
        "np.sin(packets)",
        "np.hypot(sent, received)",
        "np.hypot(sent - 2000, 1000)",
        "np.abs(sent - received)",
        "np.minimum(sent // 1000 * 1000, 5000)",
    ],
)
def test_curves_remainders_and_distances_are_refused(text):
    columns = flows()
    columns["extra"] = engineered(text, columns)
    assert "'extra'" in refusal(columns, read=["extra", "packets"])


def test_codes_that_happen_to_be_in_the_order_of_an_editable_column_are_accepted():
    columns = flows()
    checked(columns | {"ttl": np.array([0.0, 64, 127])[np.digitize(columns["packets"], [2, 10])]})


def test_an_editable_operand_that_makes_no_difference_is_no_relation():
    rng, columns = np.random.default_rng(0), flows()
    columns["duration"] = 4_294_000 + rng.integers(900, size=600) * 1.0
    columns["retries"] = rng.integers(6, size=600) * 1.0
    checked(columns | {"retried_bytes": 140 * columns["retries"] + (columns["duration"] < 4_294_010)})


def test_a_text_column_is_refused_only_if_all_of_it_follows():
    columns = flows()
    other = np.random.default_rng(0).choice(["reset", "closed"], 600)
    checked(columns | {"state": np.where(columns["packets"] == 1, "attempt", other)})
    size = np.array(["small", "medium", "large"])[np.digitize(columns["sent"], [500, 3000])]
    assert "size=small" in refusal(columns | {"size": size})


def check_cut(columns, read):
    """Check the rules as an audit does, on a table that is cut to the columns which are read or named."""
    uncut = table_from(pl.DataFrame(columns))
    table = uncut.keep((*EDITABLE["names"], read))
    rules, source = choose(RULES, table)
    check_rules(rules, resolve(rules, table, source), table, np.array([0, 3]), uncut)


def test_an_operand_that_nothing_reads_is_found():
    with pytest.raises(InputError, match='"extra" = "sent / received"'):
        check_cut(flows() | {"extra": flows()["sent"] / flows()["received"]}, read="extra")


@pytest.mark.parametrize("text", ["sent / received", "sent + received"])
def test_a_result_that_nothing_reads_is_not_taken_for_an_operand(text):
    check_cut(flows() | {"extra": engineered(text, flows())}, read="received")


@pytest.mark.parametrize("text", ["sent / received", "sent + received"])
def test_an_unread_operand_is_found_after_its_result(text):
    with pytest.raises(InputError, match="the model reads 'extra'"):
        check_cut({"extra": engineered(text, flows())} | flows(), read="extra")


def test_a_chain_through_an_unread_column_is_found_and_its_formulas_settle_it():
    columns = flows()
    columns["wire"] = engineered("sent + 40 * packets + 300 * duration", columns)
    columns["extra"] = columns["wire"] / columns["received"]
    with pytest.raises(InputError, match=r"the model reads 'extra'[.]") as raised:
        check_cut(columns, read="extra")
    derived = advice(str(raised.value))[0]
    assert set(derived) == {"wire", "extra"}
    checked(columns, RULES | {"derived": derived})


def test_an_unread_copy_does_not_hide_a_ratio():
    columns = flows()
    columns["ratio"] = columns["sent"] / columns["packets"]
    columns["extra"] = np.sqrt(columns["ratio"])
    assert "'extra'" in refusal(columns, read=["extra", "packets"])


def test_a_pattern_does_not_vouch_for_a_column():
    columns = flows() | {"log_sent": np.log1p(flows()["sent"])}
    assert "log_sent" in refusal(columns, {"features": [{"match": "*", "allow": "none"}, EDITABLE]})


def test_a_column_that_the_model_does_not_read_may_be_frozen():
    checked(flows() | {"log_sent": np.log1p(flows()["sent"])}, read=["sent", "received"])


def test_a_transform_of_a_derived_column_is_refused():
    columns = flows()
    columns["wire"] = columns["sent"] + columns["received"] * columns["ttl"]
    columns["root"] = np.sqrt(columns["wire"])
    rules = RULES | {"derived": {"wire": "sent + received * ttl"}}
    assert advice(refusal(columns, rules))[0] == {"root": "sqrt(wire)"}


@pytest.mark.parametrize("formula", ["sent + received", "received / packets"])
def test_the_frozen_input_of_a_formula_is_not_taken_for_its_result(formula):
    columns = flows()
    columns["extra"] = engineered(formula, columns)
    columns["log_received"] = np.log1p(columns["received"])
    checked(columns, RULES | {"derived": {"extra": formula}})


@pytest.mark.parametrize("rows", [3, 12, 40, 150, 1500])
@pytest.mark.parametrize("seed", range(4))
def test_columns_that_merely_correlate_are_accepted(rows, seed):
    rng, columns = np.random.default_rng(seed), flows(rows, seed)
    columns |= {
        "constant": np.full(rows, 7.0),
        "nearly_constant": (columns["sent"] == columns["sent"].max()) * 5.0,
        "noisy_copy": columns["sent"] * rng.lognormal(0, 0.3, rows) + rng.random(rows),
        "noisy_flag": (columns["sent"] * rng.lognormal(0, 2, rows) > 900) * 1.0,
        "frozen_ratio": columns["received"] / columns["ttl"],
        "proto": rng.choice(["tcp", "udp", "icmp"], rows),
    }
    checked(columns)


def test_more_columns_than_rows_are_accepted():
    rng = np.random.default_rng(0)
    X = rng.poisson(rng.lognormal(-1, 2, 400) * rng.lognormal(0, 0.5, (60, 1))).astype(float)
    checked(
        table_from(X), {"default": "none", "features": [{"match": "f*[0-4]", "allow": "both", "price": 1}]}
    )


def apps(rows, width, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.random((rows, width)) < np.minimum(0.4, 10 / np.arange(1, width + 1))
    return {f"perm_{column}": X[:, column] * 1.0 for column in range(width)}


ADD_ONLY = {"default": "none", "features": [{"match": "perm_*", "allow": "increase", "binary": True}]}


def test_the_sum_of_part_of_a_group_is_stated():
    columns = apps(1200, 150)
    members = list(columns)[::4]
    columns["dangerous"] = sum(columns[name] for name in members)
    assert sorted(advice(refusal(columns, ADD_ONLY))[0]["dangerous"].split(" + ")) == sorted(members)


def test_the_total_of_a_group_has_its_rare_and_unset_terms():
    columns = apps(600, 40)
    columns["perm_twin"] = columns["perm_other_twin"] = (np.arange(600) % 100 == 0) * 1.0
    columns["perm_unset"] = np.zeros(600)
    derived = advice(refusal(columns | {"total": sum(columns.values())}, ADD_ONLY))[0]
    assert derived["total"].split(" + ") == list(columns)


def test_a_sum_has_rare_terms_that_always_come_together():
    columns = apps(600, 40)
    columns["perm_twin"] = columns["perm_other_twin"] = (np.arange(600) % 100 == 0) * 1.0
    members = [*list(columns)[10:40:2], "perm_twin", "perm_other_twin"]
    message = refusal(columns | {"part": sum(columns[name] for name in members)}, ADD_ONLY)
    assert advice(message)[0]["part"].split(" + ") == members


def test_the_total_of_a_wide_sparse_table_is_found():
    flags = sparse.random_array((300, 20_000), density=0.002, random_state=0).astype(bool).astype(float)
    X = sparse.csr_array(sparse.hstack([flags, np.log1p(flags.sum(axis=1))[:, None]]))
    names = (*(f"perm_{column}" for column in range(20_000)), "size")
    assert "'size'" in refusal(Table(names, X, None, np.arange(300)), ADD_ONLY)


@pytest.mark.parametrize(
    ("text", "formula"),
    [
        ("perm_3", "perm_3"),
        ("1 - perm_3", "1 - perm_3"),
        ("perm_3 + perm_40 > 0", "min(perm_3 + perm_40, 1)"),
    ],
)
def test_a_flag_that_follows_from_flags_is_refused(text, formula):
    columns = apps(600, 60)
    columns["extra"] = engineered(text, columns)
    assert advice(refusal(columns, ADD_ONLY))[0] == {"extra": formula}


def test_rare_flags_that_coincide_are_accepted():
    columns = apps(2000, 60)
    columns["perm_rare"] = columns["library"] = (np.arange(2000) % 150 == 0) * 1.0
    checked(columns, ADD_ONLY)


def test_the_frozen_member_of_a_one_hot_group_is_accepted():
    kind = np.random.default_rng(0).integers(3, size=600)
    columns = apps(600, 30) | {
        "perm_a": (kind == 0) * 1.0,
        "perm_b": (kind == 1) * 1.0,
        "c": (kind == 2) * 1.0,
    }
    checked(columns, ADD_ONLY | {"one_hot": [{"names": ["perm_a", "perm_b", "c"]}]})


def test_other_units_are_refused_with_their_factor():
    columns = flows()
    columns["rate"] = engineered("packets / (duration + 1)", columns)
    message = refusal(columns, RULES | {"derived": {"rate": "1e6 * packets / (duration + 1)"}})
    assert "1e-06 times" in message


@pytest.mark.parametrize("printed", PRINTED)
def test_printed_digits_do_not_contradict_a_formula(printed):
    columns = flows()
    columns["duration"] += np.random.default_rng(0).uniform(0.01, 1, 600)
    columns["rate"] = columns["sent"] / columns["duration"]
    columns = {name: PRINTED[printed](values) for name, values in columns.items()}
    threat, table = checked(columns, RULES | {"derived": {"rate": "sent / duration"}})
    assert not contradicted(threat, table.X).any()


def test_a_few_odd_rows_are_accepted_and_marked():
    columns = flows()
    columns["total"] = columns["sent"] + columns["received"]
    columns["total"][[5, 77]] *= 2
    rules = RULES | {"derived": {"total": "sent + received"}}
    threat, table = checked(columns, rules)
    assert np.flatnonzero(contradicted(threat, table.X)).tolist() == [5, 77]
    unread, _ = checked(columns, rules, read=["sent"])
    assert not contradicted(unread, table.X).any()


def test_a_range_must_hold_the_recorded_value():
    columns = flows()
    checked(columns, RULES | {"derived": {"sent": "between(0, 900) * packets"}})
    assert "'sent'" in refusal(columns, RULES | {"derived": {"sent": "between(0, 90) * packets"}})


@pytest.mark.parametrize(
    ("slip", "cause"),
    [
        ({"constraints": ["packets <= 0.001 * ttl"]}, "break the constraint"),
        ({"features": [EDITABLE, EDITABLE | {"names": ["packets"], "max": 0.5}]}, "beyond max = 0.5"),
    ],
)
def test_rules_for_another_table_are_refused(slip, cause):
    assert cause in refusal(flows(), RULES | slip)


def test_entries_that_reach_nothing_the_model_reads_are_refused():
    assert "can change nothing" in refusal(flows(), read=["ttl", "tls"])


def test_rules_may_free_nothing():
    assert checked(flows(), {"default": "none"})[0].frozen.all()


@pytest.mark.parametrize("recorded", [0.0, -1.0, np.inf, np.nan])
def test_a_division_by_zero_gives_what_the_table_records(recorded):
    columns = flows()
    columns["rate"] = np.where(columns["duration"] > 0, engineered("packets / duration", columns), recorded)
    threat, table = checked(columns, RULES | {"derived": {"rate": "packets / duration"}})
    row = np.flatnonzero(columns["duration"] == 0)[:1]
    edit = Proposals(row, np.array([0, 1]), np.array([table.position["packets"]]), np.array([9.0]))
    np.testing.assert_equal(apply(threat, table.X, edit).X[0, table.position["rate"]], recorded)
    assert not contradicted(threat, table.X).any()


def test_the_sample_does_not_depend_on_chunks():
    table = table_from(pl.DataFrame(flows()))
    first, *rest = (table.take(rows) for rows in np.array_split(np.arange(600), 7))
    chunked = ChunkedTable.of(first, rest, side_of=lambda _: None)
    np.testing.assert_array_equal(sample_rows(chunked, 50), sample_rows(table, 50))


@pytest.mark.skipif("REDAN_DATA" not in os.environ, reason="needs the real tables")
@pytest.mark.parametrize(
    "file",
    ["kronodroid/2019.csv.gz", "kronodroid/2020.csv.gz", "published/botnet/rows.csv.gz"],
)
def test_real_tables_pass_with_their_rules(file):
    path = Path(os.environ["REDAN_DATA"], file)
    threat, table = checked(read_table([path], need_labels=False), path.parent / "rules.toml")
    assert not contradicted(threat, table.X).any()


@pytest.mark.parametrize("rows", [slice(-2000, None), slice(None, None, 20)])
def test_header_fields_of_real_netflow_records_may_stay_frozen(real_data, rows):
    table = read_table([real_data / "other-flows/nf-bot-iot-v2.csv.gz"])
    editable = ["IN_BYTES", "IN_PKTS", "FLOW_DURATION_MILLISECONDS"]
    read = [*editable, "PROTOCOL", "L7_PROTO", "MIN_TTL", "MAX_TTL", "TCP_FLAGS", "RETRANSMITTED_IN_BYTES"]
    rules = {"default": "none", "features": [EDITABLE | {"names": editable}]}
    checked(table.take(np.arange(len(table))[rows]), rules, read=read)
