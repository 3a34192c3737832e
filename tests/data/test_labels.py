import pytest
from support.table_checks import read, said

from redan.core.errors import InputError


def classes(tmp_path, values, name="label", **options):
    """The class of each value, or None where its row is left out."""
    table = read(tmp_path, f"a,{name}\n" + "".join(f"5,{value}\n" for value in values), **options)
    assert sum(table.skipped.values()) == len(values) - len(table)
    found = dict(zip(table.rows.tolist(), table.y.tolist(), strict=True))
    return [found.get(row) for row in range(len(values))]


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        (["0", "1", "1.0"], {}, [0, 1, 1]),
        (["B", "S", " s"], {}, [0, 1, 1]),
        (["False", "TRUE"], {}, [0, 1]),
        (["-1", "+1"], {}, [0, 1]),
        (["0", "1", "-1", ""], {}, [0, 1, None, None]),
        (["BENIGN", "benign", "Okiru", "DoS Hulk", "unknown"], {}, [0, 0, 1, 1, None]),
        (["non-malicious", "malicious"], {}, [0, 1]),
        (["normal.", "abnormal"], {}, [0, 1]),
        (["S"], {}, [1]),
        (["PortScan"], {}, [1]),
        (["0", "1"], {"malicious": ("0",)}, [1, 0]),
        (["0", "1"], {"benign": ("1",)}, [1, 0]),
        (["cat", "dog"], {"malicious": ("DOG",)}, [0, 1]),
        (["0", "1", "-1", "2"], {"malicious": ("1",)}, [0, 1, None, None]),
        (["1", "2", "-1"], {"malicious": ("1", "2")}, [1, 1, None]),
        (["0", "1", "2", "-1"], {"benign": ("0",)}, [0, 1, 1, None]),
        (["0", "1", "-1"], {"malicious": ("1",), "benign": ("0", "-1")}, [0, 1, 0]),
        (["BENIGN", "DDoS", "Bot"], {"malicious": ("Bot",)}, [0, None, 1]),
        (["a", "b", "c"], {"malicious": ("a",), "benign": ("b",)}, [1, 0, None]),
        (["Okiru", "Mirai"], {"benign": ("Benign",)}, [1, 1]),
        (["B"], {"malicious": ("S",)}, [0]),
    ],
)
def test_values(tmp_path, values, options, expected):
    assert classes(tmp_path, values, **options) == expected


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        (["cat", "dog"], {}, "holds 'cat', 'dog'.*--malicious"),
        (["0", "1", "2"], {}, "not plain"),
        (["1", "2"], {}, "not plain"),
        (["benign", "malicious", "suspicious"], {}, "not plain"),
        (["benign", "bengin", "DDoS"], {}, "not plain"),
        (["1", "2", "3"], {"malicious": ("3",)}, "not plain"),
        (["benign", "malware"], {"malicious": ("malwear",)}, "Did you mean 'malware'"),
        (["fine", "evil"], {"benign": ("fien",)}, "never holds 'fien'"),
        (["0", "1"], {"malicious": ("1",), "benign": ("1",)}, "both"),
        (["0", "1"], {"name": "outcome"}, "--label COLUMN. Candidates: 'outcome'"),
        (["0", "1"], {"column": "lable"}, "Did you mean 'label'"),
        (["0", "1"], {"name": "legitimate", "column": "legitimate"}, "may mark the benign rows"),
        (["", "unknown"], {}, "no malicious or benign row"),
    ],
)
def test_unclear_labels_are_refused(tmp_path, values, options, message):
    with pytest.raises(InputError, match=message):
        classes(tmp_path, values, **options)


def test_what_was_recognised_is_stated(tmp_path):
    assert "'class': malicious 'S'; benign 'B'" in said(read(tmp_path, "a,class\n1,S\n0,B\n"))


def test_second_labels_never_become_features(tmp_path):
    header = "a,family,attack_cat,type,Attempted Category,attack,target,label\n"
    table = read(
        tmp_path, header + "2,zeus,DoS,scan,-1,1,0,1\n3,,Normal,none,0,0,0,0\n4,,Normal,none,0,0,1,0\n"
    )
    assert table.names == ("a", "target")


def test_two_label_columns_must_agree(tmp_path):
    assert read(tmp_path, "a,class,label\n2,S,1\n3,B,0\n").names == ("a",)
    with pytest.raises(InputError, match=r"more than one label column.*'class', 'label'"):
        read(tmp_path, "a,class,label\n2,S,0\n3,B,1\n")
    table = read(tmp_path, "a,class,label\n2,S,0\n3,B,1\n", column=" LABEL")
    assert (table.names, table.y.tolist()) == (("a",), [0, 1])


@pytest.mark.parametrize("content", ["a,label\n2,1\n3,-1\n4,0\n", "a,label\n2,x\n3,y\n4,z\n", "a\n2\n3\n4\n"])
def test_prediction_keeps_every_row_and_no_label(tmp_path, content):
    table = read(tmp_path, content, need_labels=False)
    assert (table.names, table.rows.tolist(), table.y) == (("a",), [0, 1, 2], None)


@pytest.mark.parametrize(
    "placeholder",
    ["-", "?", "--", "n/a", "N.A.", "none", "None", "-1", "-999", "Unlabeled", "not labelled", "TBD", "null"],
)
@pytest.mark.parametrize(
    ("known", "options"),
    [(["benign", "DoS"], {}), (["0", "1"], {}), (["fine", "evil"], {"benign": ("fine",)})],
)
def test_a_placeholder_is_never_an_attack(tmp_path, placeholder, known, options):
    assert classes(tmp_path, [*known, placeholder], **options) == [0, 1, None]
    assert classes(tmp_path, [known[0], placeholder], benign=(known[0],)) == [0, None]


def test_none_may_be_the_benign_class_if_the_user_says_so(tmp_path):
    assert classes(tmp_path, ["None", "DoS"], benign=("none",)) == [0, 1]
    assert classes(tmp_path, ["None", "DoS"], malicious=("dos",)) == [0, 1]
    assert classes(tmp_path, ["1", "-1"], benign=("1",)) == [0, 1]
    with pytest.raises(InputError, match="not plain"):
        classes(tmp_path, ["None", "DoS"])
