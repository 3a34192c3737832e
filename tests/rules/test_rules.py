import tomllib

import numpy as np
import polars as pl
import pytest

from redan import InputError
from redan.api.drafting import draft_rules
from redan.data import table_from
from redan.rules.choose import choose
from redan.rules.draft import draft
from redan.rules.expressions import parse_constraints, parse_formula
from redan.rules.resolve import resolve
from redan.rules.threat import settle

FLAGS = table_from(pl.DataFrame({"permission :: SMS": [0, 1], "permission :: NET": [1, 1], "exec": [1, 0]}))
MIXED = table_from(pl.DataFrame({"bytes": [10, 900, 40, 7], "retries": [0, 0, 0, 0], "tls": [0, 1, 1, 0]}))


def threat_of(text, table=FLAGS):
    rules, source = choose(tomllib.loads(text), table)
    return resolve(rules, table, source)


def test_a_later_entry_overrides_an_earlier_one():
    threat = threat_of("""
        default = "none"
        features = [
            {match = ["permission :: *"], allow = "increase", price = 2},
            {names = ["permission :: NET"], allow = "decrease"},
        ]""")
    assert threat.increase.tolist() == [True, False, False] and threat.decrease.tolist() == [
        False,
        True,
        False,
    ]
    assert threat.price[:2].tolist() == [2, 1] and threat.frozen.tolist() == [False, False, True]
    assert threat.budget == 10


def test_a_count_that_happens_to_be_0_or_1_is_not_capped():
    counted = threat_of(
        'default = "both"\nfeatures = [{names = "exec", allow = "both", price = 1, integer = true}]'
    )
    assert counted.binary.tolist() == [True, True, False] and counted.high[2] == np.inf
    mixed = threat_of('features = [{match = "*", allow = "increase", price = 1}]', MIXED)
    assert not mixed.binary.any() and mixed.budget is None


@pytest.mark.parametrize(
    ("text", "table", "cause"),
    [
        ('features = [{names = "exec", allow = "both"}]', FLAGS, "no entry covers 'permission :: SMS'"),
        ('features = [{names = "exce", allow = "both"}]', FLAGS, "Did you mean 'exec'"),
        ('features = [{match = "Permission*", allow = "both"}]', FLAGS, "matches no feature"),
        ('features = [{allow = "both"}]', FLAGS, "names no column"),
        ('features = [{match = "*"}]', FLAGS, "allow is missing"),
        ('features = [{match = "*", allow = "add"}]', FLAGS, "'increase'"),
        ('features = [{match = "*", allow = "both", prize = 2}]', FLAGS, "Did you mean 'price'"),
        ('features = [{match = "*", allow = "both", price = -1}]', FLAGS, "price is -1"),
        ('features = [{match = "*", allow = "both", price = nan}]', FLAGS, "price is nan"),
        ('features = [{match = "*", allow = "both", default = "none"}]', FLAGS, "Move it above"),
        ('default = "both"\nconstraints = ["exec <= SMS"]', FLAGS, "'SMS'.* is not a column"),
        ('default = "both"\nconstraints = ["exec + 1"]', FLAGS, "compares nothing"),
        ("default = 'both'\nconstraints = ['__import__(\"os\") <= 1']", FLAGS, "something other than"),
        (f'default = "both"\nconstraints = ["{"-" * 100}exec <= 1"]', FLAGS, "nesting"),
        ('default = "both"', MIXED, "these are numeric: 'bytes'"),
        ('features = [{match = "*", allow = "both"}]', MIXED, "no price"),
        ('features = [{match = "*", allow = "both", binary = true}]', MIXED, "other than 0 and 1"),
        (
            'features = [{match = "*", allow = "both", price = 1, min = 2, max = 1}]',
            MIXED,
            "min is above max",
        ),
        ('default = "none"\nderived = {bytes = "tls", tls = "bytes"}', MIXED, "depend on themselves"),
        ('default = "none"\none_hot = [{match = "*"}]', MIXED, "needs 0/1 features"),
    ],
)
def test_a_slip_is_an_error_that_names_it(text, table, cause):
    with pytest.raises(InputError, match=cause):
        threat_of(text, table)


def test_alternatives_hold_where_one_of_them_does():
    a, b = cells = np.array([[0, 1, 1, 3, 3, np.nan, np.nan], [0, 0, 2, 2, 4, 2, 9]])
    (either,) = parse_constraints("a <= 0 or 1 <= a < b or (b > 5 and b ** 2 == 81)", {"a": 0, "b": 1})
    expected = (a <= 0) | ((a >= 1) & (a < b)) | (b == 9)
    np.testing.assert_array_equal(either.holds(cells.__getitem__), expected)
    assert len(parse_constraints("a <= b and b <= 3", {"a": 0, "b": 1})) == 2
    with pytest.raises(InputError, match="compares nothing"):
        parse_constraints("a or b > 1", {"a": 0, "b": 1})


def test_a_power_of_a_missing_cell_is_missing():
    formula = parse_formula("-a ** 2 + exp(a ** 0 - 1)", {"a": 0})
    np.testing.assert_array_equal(formula.evaluate(lambda _: np.array([3, np.nan])), [-8, np.nan])


def test_numeric_data_needs_rules():
    with pytest.raises(InputError, match="redan rules"):
        choose(None, MIXED)


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    (tmp_path / "rules.toml").write_bytes(b'\xef\xbb\xbfdefault = "increase"\r\n')
    assert choose(tmp_path / "rules.toml", FLAGS)[0] == choose("add-only", FLAGS)[0]


def test_the_drebin_preset_goes_by_family():
    ways = {
        "increase": ["feature::android.hardware.wifi", "permission::SEND_SMS", "intent::MAIN", "SEND_SMS"],
        "both": ["activity::.Main", "api_call::exec", "call::getDeviceId", "url::a.example", "bindService"],
        "none": ["real_permission::SEND_SMS"],
    }
    table = table_from(pl.DataFrame({name: [0, 1] for names in ways.values() for name in names}))
    threat = resolve(choose("drebin", table)[0], table, "")
    assert threat.increase.tolist() == [True] * 9 + [False]
    assert threat.decrease.tolist() == [False] * 4 + [True] * 5 + [False]


def test_a_draft_reads_back_whatever_the_names():
    names = ['a"b\\', "x\ny\x1b\x7f", "[*]", "ü\U0001f600"]
    table = table_from(pl.DataFrame([[0, 1, 0, 2.5], [1, 1, 1, 12.5]], names, orient="row"))
    text = draft(table)
    threat = threat_of(text, table)
    assert "\x1b" not in text and threat.free.all()
    assert threat.binary.tolist() == [True, True, True, False] and threat.price[3] == 0.2


def test_costs_are_rounded_as_people_add_them():
    assert settle([0.1 + 0.1 + 0.1, 1 / 3 + 2 / 3, 1e-12]).tolist() == [0.3, 1, 1e-12]


def test_a_draft_reads_a_0_or_1_column_beside_counts_as_a_count():
    threat = threat_of(draft(MIXED), MIXED)
    assert not threat.binary.any()
    assert threat.high.tolist() == [np.inf] * 3
    later = table_from(pl.DataFrame({"bytes": [3, 4], "retries": [0, 6], "tls": [1, 0]}))
    assert threat_of(draft(MIXED), later).integer.all()


def test_cutting_a_table_down_does_not_turn_a_count_into_a_flag():
    rules, source = choose({"features": [{"match": "*", "allow": "increase", "price": 1}]}, MIXED)
    assert not resolve(rules, MIXED.keep(("retries", "tls")), source, uncut=MIXED).binary.any()


def test_a_draft_leaves_out_dropped_columns_and_points_out_a_leak():
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=400)
    frame = pl.DataFrame({"bytes": rng.integers(900, size=400), "vt_score": rng.random(400)})
    text = draft_rules(frame.with_columns(signature=np.where(y, "worm", "")), y, drop="vt_*")
    assert "vt_score" not in text
    assert "give the label away: 'signature'" in text
