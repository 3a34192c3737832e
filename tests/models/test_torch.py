import copy
import json
import zipfile

import numpy as np
import pytest
import torch
from support.graph_checks import assert_exact, assert_faithful
from torch import nn
from torch.nn import functional

import redan
from redan.core.errors import InputError
from redan.models.detector import NotLowerable, Options
from redan.models.load import as_detector

pytestmark = pytest.mark.filterwarnings("ignore")
X = np.random.default_rng(0).integers(0, 2, (40, 6)).astype(float)
FIRST_IS_BENIGN = Options(benign=("0",))


class Custom(nn.Module):
    """Layers declared in another order than they run, and any forward."""

    def __init__(self, forward, outputs=1):
        super().__init__()
        torch.manual_seed(0)
        self.last, self.middle, self.first = nn.Linear(5, outputs), nn.Linear(5, 5), nn.Linear(6, 5)
        self.norm, self.slope, self.run = nn.BatchNorm1d(5), nn.PReLU(5), forward
        self.norm.running_mean.normal_()
        self.slope.weight.data.normal_()

    def forward(self, x):
        return self.run(self, x)


def body(m, x):
    return m.last(functional.dropout(m.norm(m.first(x)).relu_(), 0.5, m.training))


def answer(module, X=X):
    with torch.no_grad():
        return copy.deepcopy(module).float().eval()(torch.tensor(X, dtype=torch.float32)).double().numpy()


def test_a4_one_network_in_every_form_gives_the_same_verdicts():
    shift = float(np.median(answer(Custom(body)))) + 1e-3
    logit = answer(Custom(body))[:, 0] - shift
    heads = {
        lambda z: z.squeeze(): False,
        lambda z: z.sigmoid(): True,
        lambda z: torch.cat([z * 0.25, z * 1.25], 1): False,
        lambda z: torch.cat([-z / 2, z / 2], 1).softmax(1)[:, 1]: True,
        lambda z: torch.cat([-z / 2, z / 2], 1).log_softmax(-1): True,
    }
    for head, probability in heads.items():
        detector = as_detector(Custom(lambda m, x, head=head: head(body(m, x) - shift)))
        assert detector.probability == probability
        assert_faithful(detector, X, 1 / (1 + np.exp(-logit)) if probability else logit)
        assert detector.score(X[:1]).shape == (1,)


def test_a_logit_that_stays_between_0_and_1_is_still_a_logit():
    module = Custom(lambda m, x: m.last(m.first(x).tanh()))
    module.last.weight.data *= 0.1
    module.last.bias.data.fill_(0.5)
    assert not as_detector(module).probability


def residual(m, x):
    hidden = functional.leaky_relu(m.first((x.view(x.size(0), -1).float() - 0.5) / 2), 0.2)
    hidden = hidden + functional.leaky_relu(m.middle(hidden), 0.2)
    return m.last(hidden) + x[:, [2]] - x[:, 3:4]


def overwritten(m, x):
    hidden = m.first(x)
    view = hidden.view(-1, 5)
    hidden.mul_(3)
    return m.last(functional.relu6(m.slope(view))).tanh()


@pytest.mark.parametrize("forward", [residual, overwritten, lambda m, x: m.last(m.first(x))])
def test_forwards_of_the_users_own(forward):
    module = Custom(forward)
    assert_faithful(as_detector(module), X, answer(module)[:, 0])


def test_hooks_and_weight_normalisation_are_part_of_the_model():
    module = Custom(body)
    module.first.register_forward_hook(lambda _, given, result: 1 - 2 * result)
    expected = answer(module)[:, 0]
    nn.utils.weight_norm(module.last)
    assert_faithful(as_detector(module), X, expected)


@pytest.mark.parametrize("benign", [("0",), ("1", "3")])
def test_many_logits_flag_a_row_when_a_malicious_class_wins(benign):
    module = Custom(body, 5)
    logits, good = answer(module), np.isin(range(5), [int(label) for label in benign])
    expected = logits[:, ~good].max(axis=1) - logits[:, good].max(axis=1)
    assert_faithful(as_detector(module, Options(benign=benign)), X, expected, 0.02)
    with pytest.raises(InputError, match="--benign"):
        as_detector(module)


def test_a_softmax_over_many_classes_beside_hidden_features():
    module = Custom(lambda m, x: (m.first(x), body(m, x).log_softmax(1).exp()), 3)
    shares = torch.tensor(answer(Custom(body, 3))).softmax(1).numpy()
    assert_faithful(as_detector(module, Options(benign=("0",), threshold=0.5)), X, 1 - shares[:, 0])
    best = shares[:, 1:].max(axis=1)
    assert_faithful(as_detector(module, FIRST_IS_BENIGN), X, best / (best + shares[:, 0]))


def test_an_embedding_narrower_than_the_logits_is_not_taken_for_them():
    def forward(m, x):
        hidden = m.first(x)[:, :2]
        return hidden, m.last(hidden.repeat(1, 3)[:, :5])

    with pytest.raises(InputError, match="several outputs"):
        as_detector(Custom(forward, 4), FIRST_IS_BENIGN)


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda m, x: body(m, x) if x.sum(1).max() < 1e9 else -body(m, x), "different paths"),
        (lambda m, x: body(m, torch.tensor(np.minimum(x.detach().numpy(), 9))), "cannot trace"),
        (lambda m, x: m.last(torch.sin(m.first(x))), "sin"),
        (lambda m, x: body(m, x.half().float()), "operator (to|_to_copy)"),
        (lambda m, x: body(m, x.flip(0)).flip(0), "flip"),
        (lambda m, x: body(m, functional.dropout(x, 1e-12)), "random"),
    ],
)
def test_what_cannot_be_followed_is_declined_quietly_and_still_scores(forward, reason, capfd):
    module = Custom(forward)
    detector = as_detector(module)
    np.testing.assert_allclose(detector.score(X), answer(module)[:, 0], atol=1e-6)
    with pytest.raises(NotLowerable, match=reason):
        detector.lower()
    assert capfd.readouterr() == ("", "")


def test_the_users_module_and_rows_are_left_as_they_were():
    module, rows = Custom(lambda m, x: body(m, x.mul_(2))).double().train(), X.copy()
    module.middle.eval()
    before = copy.deepcopy(module.state_dict())
    assert_faithful(as_detector(module), rows, answer(module)[:, 0], 1e-9)
    assert module.training and module.norm.training and not module.middle.training and (rows == X).all()
    assert all(torch.equal(before[name], now) for name, now in module.state_dict().items())
    np.testing.assert_array_equal(as_detector(module).public.scores(rows), as_detector(module).score(rows))
    assert module.norm.training
    assert all(torch.equal(before[name], now) for name, now in module.state_dict().items())
    assert all(parameter.grad is None for parameter in module.parameters())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_scored_as_it_is_and_not_lowered(dtype):
    module = Custom(body).to(dtype).eval()
    detector = as_detector(module)
    with torch.no_grad():
        expected = module(torch.tensor(X).to(dtype)).double().numpy()[:, 0]
    np.testing.assert_array_equal(detector.score(X), expected)
    with pytest.raises(NotLowerable, match=r"rounding.*model.float\(\)"):
        detector.lower()


def test_the_slack_covers_a_cancellation_in_batch_norm():
    module = Custom(body)
    module.first.bias.data += 1e5
    module.norm.running_mean += 1e5
    detector = as_detector(module)
    assert np.abs(detector.lower().score(X) - detector.score(X)).max() > 1e-4
    assert_faithful(detector, X, tolerance=np.inf)


def save(module, path, free=True):
    batch = ({0: torch.export.Dim("rows")},) if free else None
    program = torch.export.export(module, (torch.zeros(3, 6),), dynamic_shapes=batch)
    torch.export.save(program, path)
    return program


@pytest.mark.parametrize(
    ("forward", "free"), [(body, True), (body, False), (residual, True), (overwritten, True)]
)
def test_exported_programs_even_from_training_mode(forward, free, tmp_path, monkeypatch):
    module, path = Custom(forward).train(), tmp_path / "model.pt2"
    expected, program = answer(module)[:, 0], save(module, path, free)
    monkeypatch.delattr(torch.export, "load")
    for given in (path, program):
        assert_faithful(as_detector(given), X, expected)


@pytest.mark.parametrize(("forward", "saved"), [(residual, False), (body, True), (overwritten, False)])
def test_audits_agree_with_brute_force(forward, saved, tmp_path):
    module, path = Custom(forward), tmp_path / "model.pt2"
    if saved:
        save(module, path)
    threshold = float(np.quantile(answer(module), 0.2)) + 1e-3
    assert_exact(path if saved else module, lambda rows: answer(module, rows)[:, 0], X, threshold)


def test_a9_a_network_with_a_root_at_zero_is_searched_on_its_scores():
    module = Custom(lambda m, x: body(m, x.sqrt()) + 0 * (1 - x[:, :2].sum(1, keepdim=True)) ** 0.25)
    rows, threshold = X[X[:, :2].sum(axis=1) < 2], float(np.nanquantile(answer(module), 0.3)) + 1e-3
    assert_exact(module, lambda rows: answer(module, rows)[:, 0], rows, threshold, lowered=False, exact=False)
    result = redan.audit(module, rows, np.ones(len(rows)), budget=3, threshold=threshold)
    assert "pow" in result.record["model"]["no_form"] and "(NaN) for some edited rows" in repr(result)
    assert "NaN" not in repr(redan.audit(Custom(body), rows, np.ones(len(rows)), threshold=threshold))


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "model.pt2"
    save(Custom(body).eval(), path)
    return path


def rewritten(archive, path, ending, change):
    with zipfile.ZipFile(archive) as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            target.writestr(name, change(source.read(name)) if name.endswith(ending) else source.read(name))
    return path


def test_code_in_an_archive_is_not_run(archive, tmp_path):
    marker = tmp_path / "ran"
    code = f"open({str(marker)!r}, 'w').close()"

    def with_code(content):
        document = json.loads(content)
        document["guards_code"] = [code]
        document["graph_module"]["graph"]["tensor_values"]["x"]["sizes"][0]["as_expr"]["expr_str"] = code
        return json.dumps(document)

    pickled = f"cbuiltins\nexec\n(V{code}\ntR.".encode()
    for ending, change in (("model.json", with_code), ("sample_inputs/model.pt", lambda _: pickled)):
        detector = as_detector(rewritten(archive, tmp_path / "model.pt2", ending, change))
        assert_faithful(detector, X, answer(Custom(body))[:, 0])
    assert not marker.exists()


@pytest.mark.parametrize(
    ("ending", "change", "message"),
    [
        (
            "weights_config.json",
            lambda text: text.replace(b'pickle": false', b'pickle": true'),
            "--trust-pickle",
        ),
        (
            "model.json",
            lambda text: text.replace(b"torch.ops.aten.relu_.default", b"torch.load"),
            "--trust-pickle",
        ),
        ("model.json", lambda text: text.replace(b"relu_.default", b"relu_.__class__"), "no operator"),
        ("model.json", lambda text: text[:500], "Save it again"),
        ("weight_0", lambda cells: cells[:4], "Save it again"),
    ],
)
def test_archives_that_are_unsafe_or_damaged(archive, tmp_path, ending, change, message):
    with pytest.raises(InputError, match=f"other.pt2.*{message}"):
        as_detector(rewritten(archive, tmp_path / "other.pt2", ending, change))


def test_an_operator_that_is_not_vetted_needs_trust(tmp_path):
    module, path = Custom(lambda m, x: body(m, x).sin()).eval(), tmp_path / "model.pt2"
    save(module, path)
    with pytest.raises(InputError, match=r"sin.*--trust-pickle"):
        as_detector(path)
    scores = as_detector(path, Options(trust_pickle=True)).score(X)
    np.testing.assert_allclose(scores, answer(module)[:, 0], atol=1e-6)


@pytest.mark.parametrize("dynamo", [False, True])
def test_by_way_of_onnx(dynamo, tmp_path):
    module, path = Custom(residual).eval(), tmp_path / "model.onnx"
    torch.onnx.export(module, (torch.zeros(1, 6),), path, dynamo=dynamo, verbose=False)
    assert_faithful(as_detector(path), X, answer(module)[:, 0])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("arithmetic", ["ieee", "tf32", "float16"])
def test_a_module_on_a_gpu_stays_there_and_is_proved_only_in_full_precision(arithmetic, monkeypatch):
    monkeypatch.setattr(
        torch.backends.cuda.matmul, "fp32_precision", "tf32" if arithmetic == "tf32" else "ieee"
    )
    dtype = torch.float16 if arithmetic == "float16" else torch.float32
    module = Custom(body).to("cuda", dtype).eval()
    with torch.no_grad():
        expected = module(torch.tensor(X).to("cuda", dtype)).double().cpu().numpy()[:, 0]
    before = copy.deepcopy(module.train().state_dict())
    detector = as_detector(module)
    np.testing.assert_allclose(detector.public.scores(X), expected, atol=1e-6)
    np.testing.assert_allclose(detector.score(X), expected, atol=1e-6)
    if arithmetic == "ieee":
        low, high = detector.lower().score_range(X)
        assert ((low <= expected) & (expected <= high)).all()
    else:
        with pytest.raises(NotLowerable, match="rounding"):
            detector.lower()
    assert module.training
    assert all(torch.equal(before[name], now) for name, now in module.state_dict().items())
