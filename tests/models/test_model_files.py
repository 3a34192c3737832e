import gzip
import hashlib
import json
import pickle
import re
import subprocess
import sys
import zipfile

import joblib
import lightgbm as lgb
import numpy as np
import pytest
import xgboost as xgb
from support.parity_checks import assert_parity, numbers

from redan.core.errors import InputError
from redan.models.detector import Options
from redan.models.load import as_detector

X, y = numbers()


@pytest.fixture(scope="module")
def saved():
    """Each format's bytes, and the scores that they should give."""
    first = xgb.XGBClassifier(n_estimators=3, max_depth=2).fit(X, y)
    second = lgb.train({"objective": "binary", "num_leaves": 4, "verbose": -1}, lgb.Dataset(X, y), 3)
    files = {
        kind: (bytes(first.get_booster().save_raw(kind)), first.predict_proba(X)[:, 1])
        for kind in ("json", "ubj")
    }
    return files | {"text": (second.model_to_string().encode(), second.predict(X))}


def written(tmp_path, data, name="model.bin"):
    (tmp_path / name).write_bytes(data)
    return tmp_path / name


@pytest.mark.parametrize("kind", ["json", "ubj", "text"])
def test_files_are_known_by_their_content(tmp_path, saved, kind):
    data, expected = saved[kind]
    copies = [data, gzip.compress(data)]
    if kind != "ubj":
        copies.append(b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"))
    for copy in copies:
        detector = as_detector(str(written(tmp_path, copy, "model.pkl")))
        assert detector.digest == hashlib.sha256(copy).hexdigest()
        assert_parity(detector, X, expected)


class Marker:
    """Leaves a file behind if it is ever unpickled."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


@pytest.mark.parametrize("how", [0, 1, 2, 5, "plain", "zlib", "gzip", "bz2", "xz", "lzma"])
def test_pickles_open_only_on_trust(tmp_path, how):
    def dump(value):
        with (tmp_path / "model.json").open("wb") as file:
            if isinstance(how, int):
                pickle.dump(value, file, how)
            else:
                joblib.dump(value, file, 0 if how == "plain" else (how, 3))
        return tmp_path / "model.json"

    with pytest.raises(InputError, match=r"model\.json is a pickle.*save_model.*--trust-pickle"):
        as_detector(dump(Marker(tmp_path / "ran")))
    assert not (tmp_path / "ran").exists()
    model = xgb.XGBClassifier(n_estimators=2).fit(X, y)
    assert_parity(as_detector(dump(model), Options(trust_pickle=True)), X, model.predict_proba(X)[:, 1])


@pytest.mark.parametrize("zipped", [False, True])
def test_pickled_torch_files_open_only_on_trust(tmp_path, zipped):
    torch = pytest.importorskip("torch")
    path, network = tmp_path / "model.onnx", torch.nn.Sequential(torch.nn.Linear(4, 1), torch.nn.Sigmoid())
    torch.save(network, path, _use_new_zipfile_serialization=zipped)
    with pytest.raises(InputError, match=r"is a pickle.*torch\.export"):
        as_detector(path)
    expected = network(torch.tensor(X, dtype=torch.float32)).detach().numpy()[:, 0]
    assert as_detector(path, Options(trust_pickle=True)).score(X) == pytest.approx(expected, abs=1e-5)
    torch.save(network.state_dict(), path, _use_new_zipfile_serialization=zipped)
    with pytest.raises(InputError, match="weights without their network"):
        as_detector(path, Options(trust_pickle=True))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"class,a\n1,0\n", "not a model file"),
        (b'{"a": 1}', "not a model file"),
        (b'{"learner": {}}', "is damaged"),
        (b"PK\x03\x04 and no more", "is damaged"),
        (b"\x1f\x8b and no more", "is damaged"),
        (b"tree\nversion=v4\n", "cut short"),
        (b"booster[0]:\n0:[f1<1]", "is a dump"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    ],
)
def test_wrong_files_are_named(tmp_path, data, message):
    with pytest.raises(InputError, match=rf"model\.bin .*{message}"):
        as_detector(written(tmp_path, data))


def test_missing_files_and_missing_libraries(tmp_path, saved, monkeypatch):
    with pytest.raises(InputError, match="does not exist"):
        as_detector(tmp_path / "none")
    with pytest.raises(InputError, match="is a folder"):
        as_detector(tmp_path)
    for kind, library in (("json", "xgboost"), ("text", "lightgbm")):
        monkeypatch.setitem(sys.modules, library, None)
        with pytest.raises(InputError, match=f"pip install {library}"):
            as_detector(written(tmp_path, saved[kind][0]))


CAPPED = """
import pathlib, resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
import numpy as np
from redan.core.errors import InputError
from redan.models.load import as_detector
for path in sorted(pathlib.Path(sys.argv[1]).iterdir()):
    print("\\n@", path.name, end=" ", flush=True)
    try:
        detector = as_detector(path)
        detector.score(np.random.default_rng(0).normal(size=(9, detector.width)))
        print("scored", flush=True)
    except InputError as error:
        print("refused:", error, flush=True)
"""


def open_all_capped(folder):
    """What becomes of each file, in a process with little memory and time, which a crash would end."""
    done = subprocess.run([sys.executable, "-c", CAPPED, folder], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout[-300:] + done.stderr[-2000:]
    return dict(re.findall(r"(?m)^@ (\S+) (.*)", done.stdout))


def test_no_damaged_number_reaches_native_code(tmp_path, saved):
    rng = np.random.default_rng(0)
    for kind in ("json", "text"):
        data = saved[kind][0]
        spots = list(re.finditer(rb"-?\d+(\.\d+)?([eE]-?\d+)?", data.partition(b"end of trees")[0]))
        for number in range(300):
            spot = spots[rng.integers(len(spots))]
            wrong = rng.choice(
                [b"-1", b"0", b"1", b"2", b"7", b"-9", b"2000000000", b"-2000000000", b"1.5", b""]
            )
            written(tmp_path, data[: spot.start()] + wrong + data[spot.end() :], f"{kind}{number}")
    for number in range(200):
        data = bytearray(saved["ubj"][0])
        data[rng.integers(len(data))] = rng.integers(256)
        written(tmp_path, data if number % 8 else data[: rng.integers(len(data))], f"ubj{number}")
    outcomes = open_all_capped(tmp_path)
    assert len(outcomes) == 800
    assert 200 < sum(outcome.startswith("refused") for outcome in outcomes.values()) < 700


def test_limits_refuse_within_a_cap_on_memory_and_time(tmp_path, saved):
    with (tmp_path / "large").open("wb") as file:
        file.truncate(5 * 2**30)
    wide = json.loads(saved["json"][0])
    wide["learner"]["learner_model_param"]["num_feature"] = "2000000000"
    written(tmp_path, json.dumps(wide).encode(), "wide")
    written(tmp_path, b'{"learner":' + b"[" * 10**6, "nested.json")
    written(tmp_path, b"{i\x07learner" + b"[" * 10**6, "nested.ubj")
    written(tmp_path, b'{"learner":[' + b'{"left_children":[]},' * 300_000, "trees.json")
    written(tmp_path, b"tree\n" + b"\nTree=0" * 300_000, "trees.txt")
    written(tmp_path, gzip.compress(b'{"learner":') + gzip.compress(b" " * 2**24) * 8, "bomb.gz")
    with zipfile.ZipFile(tmp_path / "bomb.zip", "w") as archive:
        archive.writestr("schema.json", "{}")
        archive.filelist[0].file_size = 5 * 2**30
    expected = {
        "large": "limit of 4,294,967,296 bytes",
        "wide": "5,000,000 columns",
        "nested.json": "nested too deeply",
        "nested.ubj": "levels of nesting",
        "trees.json": "200,000 trees",
        "trees.txt": "200,000 trees",
        "bomb.gz": "for each packed byte",
        "bomb.zip": "Once decompressed",
    }
    outcomes = open_all_capped(tmp_path)
    assert {name: words for name, words in expected.items() if words in outcomes[name]} == expected


def test_a_file_that_needs_a_missing_library_names_the_install_command(tmp_path, monkeypatch):
    (tmp_path / "model.pkl").write_bytes(
        pickle.dumps(xgb.XGBClassifier(n_estimators=1).fit([[0], [1]], [0, 1]))
    )
    for name in [name for name in sys.modules if name.partition(".")[0] == "xgboost"]:
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(InputError, match="pip install xgboost"):
        as_detector(tmp_path / "model.pkl", Options(trust_pickle=True))
