"""The public data sets load as published, with the counts that their publishers give."""

import pytest

from redan.data import read_table
from redan.data.flows.cicflowmeter import canonical_key

FILES = [
    ("drebin215/drebin-215-dataset-5560malware-9476-benign.csv.gz", None, 15036, 215, 5560),
    ("defensedroid", None, 11975, 2877, 6000),
    ("ctu13", "argus", 12124, 8, 4630),
    ("iot23/34-1.conn.log.labeled.gz", "zeek", 23145, 16, 21222),
    ("iot23/mixed-sample.tsv.gz", "zeek", 11111, 21, 1111),
    ("cicids2017-improved", "cicflowmeter", 10736, 82, 5736),
    ("cicids2017/Friday-WorkingHours-Afternoon-DDos.first299.csv", "cicflowmeter", 299, 78, 0),
    ("cicids2017/cicids2017_sample.first2800.csv.gz", "cicflowmeter", 2800, 77, 547),
    ("cse-cic-ids2018-tiny", "cicflowmeter", 180, 77, 140),
    ("zeek-conn/conn.log", "zeek", 360, 17, None),
    ("zeek-conn/conn.json.log", "zeek", 50, 14, None),
]


@pytest.mark.parametrize(("name", "layout", "rows", "width", "malicious"), FILES)
def test_published_file(real_data, name, layout, rows, width, malicious):
    table = read_table(real_data / name, need_labels=malicious is not None)
    assert (table.layout, table.X.shape) == (layout, (rows, width))
    assert malicious == (None if table.y is None else table.y.sum())
    if layout == "cicflowmeter":
        assert len(set(map(canonical_key, table.names))) == width
