"""Every form, a protected file and the networks' files are served with their own verdicts."""

import numpy as np
import pytest
from support.saved_forms import NAMES, ROWS, small_models
from support.serving import served

from redan.faults.protect import protect
from redan.models.detector import Options


def records(names, X):
    return [dict(zip(names, row, strict=True)) for row in X.tolist()]


@pytest.mark.parametrize("protected", [False, True], ids=["plain", "protected"])
@pytest.mark.parametrize("form", list(small_models()))
def test_a_form(tmp_path, form, protected):
    model, path = small_models()[form], tmp_path / "m.redan"
    if protected:
        path.write_bytes(protect(model).file)
    else:
        model.save(path)
    scores = model.detector().score(ROWS)
    threshold = None if form == "pool" else (scores.min() + scores.max()) / 2
    with served(path, guard=None, options=Options(threshold=threshold)) as client:
        assert client.flagged(*records(NAMES, ROWS)) == (scores > (threshold or 0.5)).tolist()
        assert client.worker.model.check() == 0


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", ["pt2", "onnx"])
def test_a_network_exported_for_one_row_at_a_time(tmp_path, suffix):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    layers = torch.nn.Linear(3, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1), torch.nn.Sigmoid()
    network, path, example = torch.nn.Sequential(*layers).eval(), tmp_path / f"m.{suffix}", torch.zeros(1, 3)
    if suffix == "onnx":
        torch.onnx.export(network, (example,), path, dynamo=False)
    else:
        torch.export.save(torch.export.export(network, (example,)), path)
    X, names = np.random.default_rng(0).normal(size=(40, 3)), ("f0", "f1", "f2")
    scores = network(torch.tensor(X).float())[:, 0].detach().numpy()
    with served(path, guard=None, options=Options(threshold=float(np.median(scores)))) as client:
        assert client.flagged(*records(names, X)) == (scores > np.median(scores)).tolist()
        assert client.ask(dict.fromkeys(names, 1e308)).status_code == 422
