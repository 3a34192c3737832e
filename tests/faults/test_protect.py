import copy
import pickle
from dataclasses import fields, is_dataclass
from pathlib import Path

import numpy as np
import pytest
from scipy import sparse
from support.saved_forms import ROWS, small_models

import redan
from redan.core import container, ecc, integrity, signing
from redan.core.errors import InputError, IntegrityError
from redan.core.integrity import Watch
from redan.data import table_from
from redan.faults.protect import protect
from redan.faults.scrub import scrub
from redan.models.forms import Blend, Lowered, Pool, storage
from redan.models.load import as_detector
from redan.models.saved import Model, open_model
from redan.training.fit import fit
from redan.training.synthetic import synthetic_apps

every_form = pytest.mark.parametrize("form", storage.FORMS)
KEY = "a key of some thirty characters"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in (signing.KEY, signing.KEY_FILE):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def always_due(monkeypatch):
    monkeypatch.setattr(integrity, "PERIOD", 0)
    monkeypatch.setattr(integrity, "PACE", 0)


def saved(model, **settings):
    Path("p.redan").write_bytes(protect(model, **settings).file)
    return Path("p.redan")


def damage(path, bits):
    cells = bytearray(path.read_bytes())
    for bit in bits:
        cells[bit // 8] ^= 1 << bit % 8
    path.write_bytes(cells)


def arrays_in(part):
    """Every array that can be reached, cached ones too. It shares no code with the watch."""
    if isinstance(part, np.ndarray):
        yield part
    elif sparse.issparse(part):
        yield from (part.data, part.indices, part.indptr)
    elif isinstance(part, tuple) or is_dataclass(part):
        for item in part if isinstance(part, tuple) else vars(part).values():
            yield from arrays_in(item)


def flip(array, rng):
    array.reshape(-1, order="A").view(np.uint8)[rng.integers(array.nbytes)] ^= 1 << rng.integers(8)


@every_form
def test_a_damaged_file_opens_as_it_was(form):
    model, rng = small_models()[form], np.random.default_rng(0)
    whole = saved(model).read_bytes()
    assert len(whole) - len(model.pack()) <= max(256, 0.15 * len(model.pack()))
    assert open_model("p.redan").detector().notes == ()
    for bits in (np.arange(30), 8 * np.arange(30), rng.choice(8 * len(whole), 30, replace=False)):
        damage(path := saved(model), bits)
        assert "Repaired 30 flipped bits" in as_detector(path).notes[0]
        assert open_model(path).pack() == whole != path.read_bytes()


def test_loading_a_damaged_file_warns():
    damage(saved(small_models()["linear"]), [999])
    with pytest.warns(UserWarning, match="Repaired 1 flipped bit "):
        redan.load("p.redan")


def test_a_file_beyond_repair_is_refused():
    whole = saved(small_models()["dense"]).read_bytes()
    for broken in (whole[:32], whole[:200], whole[:-1], whole + b"\n", whole[:300] + bytes(99) + whole[399:]):
        Path("p.redan").write_bytes(broken)
        with pytest.raises(IntegrityError, match=r"p\.redan is damaged beyond repair"):
            as_detector("p.redan")


@every_form
def test_a_flip_in_any_array_is_repaired_before_the_next_answer(form, always_due):
    model, rng = open_model(saved(small_models()[form])), np.random.default_rng(0)
    expected = model.decision_function(ROWS)
    for count, array in enumerate(list(arrays_in(model.lowered)), 1):
        before = array.copy()
        flip(array, rng)
        assert np.array_equal(model.decision_function(ROWS), expected)
        assert model.watch.repaired == count and np.array_equal(array, before)


def test_numbers_names_and_the_parity_itself_are_covered():
    model = open_model(saved(small_models()["blend"]))
    whole, (trees, network) = model.pack(), model.lowered.form.members
    vars(model).update(threshold=0.25, names=("a", "B", "c"), probability=False)
    vars(trees.form)["bias"], vars(network.link.steps[0])["xs"] = -0.25, (-1.0, 0.0, 2.0)
    vars(network.form.layers[0])["activation"] = "rElu"
    model.watch._trailer = bytes([model.watch._trailer[0] ^ 1]) + model.watch._trailer[1:]
    assert model.watch.check() >= 7 and model.watch.check() == 0
    assert model.pack() == whole


def test_what_is_cached_later_does_not_outlive_a_check():
    lowered = small_models()["forest"].lowered
    watch, expected = Watch(lowered), lowered.score(ROWS)
    lowered.form.slot[0] = 1
    assert watch.check() == 0 and np.array_equal(lowered.score(ROWS), expected)


def test_arrays_that_are_shared_or_read_only_are_repaired():
    lowered = small_models()["linear"].lowered
    lowered.score_range(ROWS)
    watch, weights = Watch(lowered, copy.copy(lowered.form.layer)), lowered.form.layer.weights
    weights[0, 0], lowered.fill[1] = -1, -1
    lowered.fill.flags.writeable = False
    assert watch.check() == 3 and weights[0, 0] == lowered.fill[1] == 1


def test_using_a_model_does_not_look_like_damage():
    model = open_model(saved(small_models()["kernel"]))
    model.lowered.score_range(sparse.csr_array(ROWS))
    assert model.watch.check() == 0
    twin = pickle.loads(pickle.dumps(model))
    twin.lowered.form.dual[0] *= -1
    assert (model.watch.check(), twin.watch.check()) == (0, 1)


def test_a_moving_target_keeps_its_turns_across_checks(always_due):
    pool = small_models()["pool"].lowered.form
    turns = Pool(pool.members, np.array([-99.0, 99.0]), np.array([1, 1]), "turns")
    model = open_model(saved(Model(Lowered(turns), None, 0.5, "turns")))
    assert np.diff([model.predict(ROWS[:1])[0] for _ in range(12)]).all()


@pytest.mark.parametrize("name", ["left", "right", "slot", "roots", "used"])
def test_a_wild_index_in_a_forest_is_repaired_between_checks(name, monkeypatch):
    monkeypatch.setattr(integrity, "PERIOD", 1e9)
    model = open_model(saved(small_models()["forest"]))
    expected = model.predict_proba(ROWS)
    getattr(model.lowered.form, name)[0] ^= 1 << 30
    assert np.array_equal(model.predict_proba(ROWS), expected) and model.watch.repaired == 1
    model.lowered.form.left[0] = 0
    assert np.array_equal(model.predict_proba(ROWS), expected)


@pytest.mark.parametrize("form", ["kernel", "neighbours", "hmm", "lstm"])
def test_a_wild_index_of_points_or_columns_is_repaired_between_checks(form, monkeypatch):
    monkeypatch.setattr(integrity, "PERIOD", 1e9)
    model = open_model(saved(small_models()[form]))
    expected = model.predict_proba(ROWS)
    for array in (array for array in arrays_in(model.lowered) if array.dtype.kind == "i"):
        for index in range(array.size):
            before = model.watch.repaired
            array.flat[index] ^= 1 << 30
            assert np.array_equal(model.predict_proba(ROWS), expected) and model.watch.repaired == before + 1
    assert model.watch.repaired >= 3


def test_a_model_beyond_repair_gives_no_answers_and_is_not_saved(always_due):
    model = open_model(saved(small_models()["lstm"]))
    detector, weights = model.detector(), model.lowered.form.recurrent
    weights[:] = np.pi
    for use in (lambda: model.predict(ROWS), lambda: detector.score(ROWS), model.pack):
        with pytest.raises(IntegrityError, match="gives no answers"):
            use()


def test_a_key_refuses_every_file_that_it_did_not_sign(monkeypatch):
    models = small_models()
    unsigned = protect(models["dense"]).file
    monkeypatch.setenv(signing.KEY, KEY.upper())
    other_key = protect(models["dense"]).file
    monkeypatch.setenv(signing.KEY, KEY)
    signed = saved(models["dense"]).read_bytes()
    damage(Path("p.redan"), range(250, 280))
    assert open_model("p.redan").protection.verified

    def sealed(data):
        return data + ecc.trailer_for(data)

    swapped = sealed(signed[:64] + models["linear"].pack())
    stripped = sealed(signed[:32] + bytes(32) + signed[64 : ecc.data_length(len(signed))])
    for forged in (unsigned, other_key, swapped, stripped, models["dense"].pack(), b'{"learner": {}}'):
        Path("f.redan").write_bytes(forged)
        for load in (redan.load, as_detector):
            with pytest.raises(IntegrityError, match=r"not signed|does not match its signature"):
                load("f.redan")
    Path("f.redan").write_bytes(swapped)
    with pytest.raises(IntegrityError):
        protect("f.redan")
    monkeypatch.delenv(signing.KEY)
    assert "was not checked" in as_detector("p.redan").notes[-1]
    assert "the new file is unsigned" in protect("p.redan").notes[-1]


@pytest.mark.parametrize(
    "settings",
    [
        {signing.KEY: ""},
        {signing.KEY: "s3cret"},
        {signing.KEY_FILE: "s3cret"},
        {signing.KEY_FILE: "."},
        {signing.KEY: KEY, signing.KEY_FILE: "s3cret"},
    ],
)
def test_an_unusable_key_is_not_taken_for_none_and_is_not_shown(settings, monkeypatch):
    path = saved(small_models()["linear"])
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match="REDAN_MODEL_KEY") as error:
        redan.load(path)
    assert "s3cret" not in str(error.value)


@pytest.mark.parametrize("form", [form for form in storage.FORMS if form != "neighbours"])
def test_scrubbing_leaves_the_same_file_whatever_the_low_bits_held(form):
    clean, other, rng = small_models()[form], copy.deepcopy(small_models()[form]), np.random.default_rng(0)

    def stir(part):
        for item in part if isinstance(part, tuple) else ():
            stir(item)
        for field in fields(part) if is_dataclass(part) else ():
            value = getattr(part, field.name)
            if (
                field.name in ("weights", "value", "dual", "emissions", "recurrent")
                and type(part) is not Blend
            ):
                value *= 1 + 1e-9 * rng.random(value.shape)
            stir(value)

    stir(other.lowered)
    assert other.pack() != clean.pack()
    assert scrub(other, ROWS, 12).model.pack() == scrub(clean, ROWS, 12).model.pack()


def test_scrubbing_counts_the_verdicts_that_change_and_keeps_the_bits_that_matter():
    rng = np.random.default_rng(0)
    X = 1e5 + rng.normal(size=(600, 4))
    model = fit(table_from(X, X[:, 0] + rng.normal(size=600) > X[:, 1]), "linear")
    rough, chosen = scrub(model, X, 10), scrub(model, X)
    assert rough.changed == (rough.model.predict(X) != model.predict(X)).sum() > 0
    assert 16 < chosen.kept < 52 and chosen.changed == chosen.changed_unseen <= 1 and chosen.unseen == 300
    with pytest.raises(InputError, match="no weights"):
        scrub(small_models()["neighbours"], ROWS)


def test_the_rows_that_scrubbing_calls_unseen_are_no_copies_of_those_it_saw():
    rows = np.repeat(ROWS[:3], [6, 2, 2], axis=0)
    assert scrub(small_models()["linear"], rows).unseen in (2, 6)


@pytest.mark.parametrize("size", [0, 1, 1706, 3999, 4000, 4001, 8097])
def test_even_a_tiny_file_grows_by_no_more_than_15_percent_or_256_bytes(size):
    plain = bytes(size)
    sealed = signing.seal(plain, KEY.encode())
    assert len(sealed) - size <= max(256, 0.15 * size)
    assert signing.unseal(b"\0" + sealed[1:], KEY.encode(), Path())[0] == plain


def test_a_library_forest_keeps_its_verdicts_on_tied_votes():
    from sklearn.ensemble import RandomForestClassifier

    rng = np.random.default_rng(0)
    forest = RandomForestClassifier(random_state=0).fit(rng.random((60, 4)), rng.integers(2, size=60))
    rows = rng.random((2000, 4))
    assert (forest.predict_proba(rows)[:, 1] == 0.5).any()
    assert np.array_equal(open_model(saved(forest)).predict(rows), forest.predict(rows))


def test_a_model_without_a_lowered_form_is_refused():
    with pytest.raises(InputError, match="Cannot protect"):
        redan.protect(lambda X: X[:, 0], ROWS, threshold=1)


def test_the_commands_sign_repair_and_refuse(run, monkeypatch):
    import xgboost

    apps = synthetic_apps(300)
    apps.write_csv("apps.csv")
    table = table_from(apps, need_labels=True)
    booster = xgboost.XGBClassifier(n_estimators=5, n_jobs=1).fit(table.X, table.y)
    booster.save_model("m.json")
    assert run("redan predict m.json apps.csv --out before.csv")[0] == 0
    Path("key").write_text(KEY + "\n")
    monkeypatch.setenv(signing.KEY_FILE, "key")
    status, text = run("redan protect m.json apps.csv --scrub --out p.redan")
    assert status == 0 and "Signed." in text and text.count("Verdicts changed on 0 of 300 rows") == 2
    whole = Path("p.redan").read_bytes()
    damage(Path("p.redan"), [0, 300, 9000])
    status, text = run("redan predict p.redan apps.csv --out after.csv")
    assert status == 0 and "Repaired 3 flipped bits" in text
    flagged = [np.loadtxt(name, delimiter=",", skiprows=1)[:, 2] for name in ("before.csv", "after.csv")]
    assert np.array_equal(*flagged)
    assert (
        run("redan protect p.redan --out clean.redan")[0] == 0 and Path("clean.redan").read_bytes() == whole
    )
    for line, words in (
        ("predict m.json apps.csv --out x.csv", "is not signed"),
        ("protect m.json --scrub --out x.redan", "needs rows"),
        ("protect p.redan --out p.redan", "also uses that file"),
        ("protect absent.redan --out x.redan", "does not exist"),
    ):
        status, text = run(f"redan {line}")
        assert status == 2 and words in text


@pytest.mark.parametrize(
    "line",
    [
        "bitflip p.redan apps.csv --flips 1 --trials 0",
        "audit p.redan apps.csv --limit 2 --access labels",
        "harden apps.csv --like p.redan --rules add-only --budget 1 --fpr 0.1 --method sec-svm --out h",
    ],
    ids=lambda line: line.split()[0],
)
def test_every_command_says_that_it_repaired_and_refuses_what_it_cannot(run, line):
    apps = synthetic_apps(120)
    apps.write_csv("apps.csv")
    path = saved(fit(table_from(apps, need_labels=True), "linear"))
    damage(path, range(0, 300, 10))
    status, text = run(f"redan {line}")
    assert status == 0 and "Repaired 30 flipped bits" in text
    damage(path, range(400, 20_000, 20))
    status, text = run(f"redan {line}")
    assert status == 2 and "beyond repair" in text


def test_a_scan_detector_is_protected_too(always_due):
    from redan.scan.detection.classifier import Classifier
    from redan.scan.detector import ScanDetector, open_detector
    from redan.scan.features import WIDTH
    from redan.scan.records import CONNECTION

    form = small_models()["forest"].lowered.form.remap(np.arange(3), WIDTH)
    ScanDetector(Classifier(form), None, "small").save("scan.redan")
    damage(saved("scan.redan"), [700])
    detector, records = open_detector("p.redan"), np.zeros(3, CONNECTION)
    expected = detector.monitor().observe(records)["score"]
    detector.classifier.form.value[[1, 2]] *= -1
    assert np.array_equal(detector.monitor().observe(records)["score"], expected)
    assert detector.watch.repaired == 2 and "Repaired 1" in detector.notes[0]
    assert container.unpack(Path("p.redan")).digest() == container.unpack(Path("scan.redan")).digest()
    detector.classifier.form.value[1] *= -1
    assert detector.pack() == protect("scan.redan").file
