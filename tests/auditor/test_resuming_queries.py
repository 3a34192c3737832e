"""An audit with limited access goes on after a stop, and does not pay for an answer twice."""

import json
import os
import signal
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from scipy import sparse
from support.mock_service import mock
from support.query_targets import RULES, WIDTH, Counted, margin, rows, score

import redan
from redan.auditor import answers, journal

X, Y = rows(malicious=12, benign=40)
NAMES = [f"f{column}" for column in range(WIDTH)]
OPTIONS = {"rules": RULES, "budget": 4, "queries": 15, "access": "labels"}


def saved(folder):
    return [(folder / name).read_bytes() for name in ("result.json", "rows.jsonl")]


def verdicts(sent):
    return [bool(margin([row[name] for name in NAMES]) > 0) for row in sent]


class Target(Counted):
    """A model that is interrupted in place of its call number `stop`."""

    def __init__(self, function=score, stop=None):
        super().__init__(function)
        self.stop = stop

    def __call__(self, X):
        if len(self.batches) == self.stop:
            raise KeyboardInterrupt
        return super().__call__(X)


def stopped(function, stop, out, X=X, **options):
    target = Target(function, stop)
    with pytest.raises(KeyboardInterrupt):
        redan.audit(target, X, Y, out=out, **OPTIONS | options)
    return target


def finished(function, out, X=X, **options):
    target = Target(function)
    redan.audit(target, X, Y, out=out, **OPTIONS | options)
    assert not (out / journal.FOLDER).exists()
    return target


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_a_killed_audit_of_a_service_sends_no_answered_row_again(tmp_path):
    data, rules = tmp_path / "rows.csv", tmp_path / "rules.toml"
    pl.DataFrame(X, NAMES).with_columns(label=Y).write_csv(data)
    rules.write_text('default = "both"')
    requests, fatal = 0, ()

    def answer(sent):
        nonlocal requests
        requests += 1
        if requests in fatal:
            child.kill()
            child.wait(30)
            return 500, {}, {}
        return 200, {}, {"flagged": verdicts(sent)}

    with mock(answer) as (url, answered):
        options = {"rules": rules, "budget": 4, "queries": 6, "rate": 400}
        redan.audit(url, data, out=tmp_path / "whole", **options)
        whole, total = answered.copy(), requests
        answered.clear()
        # Amid the unedited rows, which take two requests, and amid the attack.
        requests, fatal = 0, (2, total - 1)
        command = [sys.executable, "-c", "from redan.cli import main; main()", "audit", url, data]
        command += [f"--{name}={value}" for name, value in options.items()] + ["--out", tmp_path / "out"]
        for _ in fatal:
            with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as child:
                said = child.communicate(timeout=120)[1]
            assert child.returncode == -signal.SIGKILL
        assert "Resuming after 40 answered queries" in said
        summary = redan.audit(url, data, out=tmp_path / "out", **options).summary
    assert answered == whole and len(whole) == summary["queries"]["spent"] + summary["queries"]["referee"]
    assert summary["evaded"] and saved(tmp_path / "out")[1] == saved(tmp_path / "whole")[1]


def test_a_service_that_fails_keeps_its_answers_and_a_changed_rate_too(tmp_path):
    frame = pl.DataFrame(X, NAMES)
    down = True

    def answer(sent):
        return (500, {}, {}) if down and len(answered) > 80 else (200, {}, {"flagged": verdicts(sent)})

    with mock(answer) as (url, answered):
        with pytest.raises(redan.InputError, match="status 500"):
            redan.audit(url, frame, Y, out=tmp_path, rate=1e6, **OPTIONS)
        down = False
        spending = redan.audit(url, frame, Y, out=tmp_path, rate=1e5, **OPTIONS).summary["queries"]
    assert len(answered) == spending["spent"] + spending["referee"]


@pytest.mark.parametrize(
    "options",
    [{}, {"access": "scores", "X": sparse.csr_array(X)}, {"attack": "query-black"}, {"fingerprint": True}],
    ids=["labels", "scores", "published", "fingerprint"],
)
def test_a_function_gives_the_same_result_wherever_it_stopped(options, tmp_path):
    whole = finished(score, tmp_path / "whole", **options)
    # The last calls are the referee's, or the fingerprint's.
    for stop in (1, 4, len(whole.batches) - 1):
        first = stopped(score, stop, tmp_path / "out", **options)
        second = finished(score, tmp_path / "out", **options)
        assert 0 < first.count + second.count - whole.count <= answers.CHECKED_ROWS
        assert saved(tmp_path / "out") == saved(tmp_path / "whole")


@pytest.mark.parametrize("damage", ["cut", "flipped", "zeros"])
def test_only_a_damaged_last_record_is_asked_again(damage, tmp_path):
    whole = finished(score, tmp_path / "whole")
    stopped(score, 5, tmp_path / "out")
    (path,) = journal.journals_in(tmp_path / "out")
    data = path.read_bytes()
    path.write_bytes({"cut": data[:-3], "flipped": data[:-1] + b"!", "zeros": data + bytes(64)}[damage])
    second = finished(score, tmp_path / "out")
    kept = 5 if damage == "zeros" else 4
    assert [batch.tolist() for batch in second.batches[1:]] == [
        each.tolist() for each in whole.batches[kept:]
    ]
    assert saved(tmp_path / "out") == saved(tmp_path / "whole")


@pytest.mark.parametrize("stop", [1, 6])
@pytest.mark.parametrize("form", [lambda scores: scores, np.round], ids=["scores", "labels"])
def test_a_changed_function_starts_afresh(form, stop, tmp_path):
    def retrained(X):
        return form(score(X[:, ::-1]))

    finished(retrained, tmp_path / "whole")
    stopped(lambda X: form(score(X)), stop, tmp_path / "out")
    finished(retrained, tmp_path / "out")
    assert saved(tmp_path / "out") == saved(tmp_path / "whole")


def test_changed_options_start_afresh(tmp_path):
    whole = finished(score, tmp_path / "whole", seed=1)
    stopped(score, 5, tmp_path / "out")
    assert finished(score, tmp_path / "out", seed=1).count == whole.count


def test_a_random_function_keeps_each_draw(tmp_path):
    rng = np.random.default_rng(0)

    def noisy(X):
        return np.clip(score(X) + rng.normal(0, 0.05, len(X)), 0, 1)

    first = stopped(noisy, 40, tmp_path)
    second = finished(noisy, tmp_path)
    summary = json.loads(saved(tmp_path)[0])["summary"]
    counted = summary["queries"]["spent"] + summary["queries"]["referee"] + (Y == 0).sum()
    assert "mean_chances" in summary and first.count + second.count == counted + 2 * answers.CHECKED_ROWS


def test_a_refusal_is_not_replayed(tmp_path):
    with pytest.raises(redan.InputError, match="same score"):
        finished(lambda X: np.full(len(X), 0.7), tmp_path)
    assert not journal.journals_in(tmp_path)


def test_a_model_file_resumes_to_the_same_result_with_or_without_a_guard(tmp_path):
    model = tmp_path / "model.redan"
    redan.train(X, Y, model="linear", out=model)

    def stop(stage, done, total):
        if stage == "Querying" and done > 30:
            raise KeyboardInterrupt

    for block, is_recorded in (("none", True), ("client", False)):
        redan.audit(model, X, Y, out=tmp_path / "whole", block=block, **OPTIONS)
        with pytest.raises(KeyboardInterrupt):
            redan.audit(model, X, Y, out=tmp_path / "out", block=block, progress=stop, **OPTIONS)
        assert bool(journal.journals_in(tmp_path / "out")) == is_recorded
        redan.audit(model, X, Y, out=tmp_path / "out", block=block, **OPTIONS)
        assert saved(tmp_path / "out") == saved(tmp_path / "whole")
