import json

import pytest

from redan.core.errors import InputError
from redan.core.text import percent
from redan.report.html import page
from redan.report.markdown import markdown
from redan.studies import bit_level
from redan.studies.bit_level.experiments import MODELS, QUICK
from redan.studies.harness import StudySettings
from redan.training.synthetic import synthetic_apps


def test_both_splits_of_every_model_stand_beside_the_paper(tmp_path):
    pytest.importorskip("hmmlearn")
    pytest.importorskip("torch")
    apps = synthetic_apps(400)
    apps.vstack(apps).write_csv(tmp_path / "synthetic-drebin215.csv")
    brief = {
        **QUICK["settings"],
        "hmm": {"iterations": 2, "states": 3},
        "lstm": {"updates": 3, "hidden": 2},
    }
    size = QUICK | {"rows": 300, "flips": 2, "mlp_flips": 2, "settings": brief}
    result = json.loads(json.dumps(bit_level.run(StudySettings(tmp_path), size), allow_nan=False))
    random, distinct = result["splits"].values()
    assert random["leaked"] > 0.1 and distinct["leaked"] == 0
    assert list(random["models"]) == list(distinct["models"]) == list(MODELS)
    for own in distinct["models"].values():
        assert own["frontier"][-1]["accuracy"] <= own["greedy"][-1]["accuracy"]
    assert sum(distinct["models"]["svm"]["features"].values()) == 2
    document = bit_level.document(result)
    svm, text = random["models"]["svm"], markdown(document)
    ours = " | ".join(percent(svm[key][1]["accuracy"]) for key in ("greedy", "flips", "frontier"))
    assert f"| linear SVM | 2 | 79.5% | {ours} |" in text and "IBinder; Binder; ServiceConnection" in text
    assert "How often each feature is hit" in page(document)


def test_a_folder_without_the_data_is_refused(tmp_path):
    (tmp_path / "other.csv").write_text("a,label\n0,1\n")
    with pytest.raises(InputError, match="has no Drebin-215"):
        bit_level.run(StudySettings(tmp_path))
