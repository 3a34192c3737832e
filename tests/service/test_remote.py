import json
import shutil
import subprocess
import time

import numpy as np
import polars as pl
import pytest
from support.mock_service import mock
from support.serving import BLOCKING, NAMES, family, served

import redan
from redan.models import remote
from redan.service.auth import ApiKeys

ROWS = [*(family(k)[0] for k in range(4)), *({"good": 1, f"p{k}": 1} for k in range(48, 60))]
X = pl.DataFrame({name: [row.get(name, 0) for row in ROWS] for name in NAMES})
Y = np.arange(len(ROWS)) < 4
OPTIONS = {"rules": {"default": "increase"}, "budget": 3, "queries": 20, "rate": 1e6}


def plain(rows):
    return 200, {}, {"flagged": [bool(row["bad"] and not row["good"]) for row in rows]}


@pytest.mark.parametrize("attack", [None, "query-black"])
def test_every_query_is_counted_and_every_evasion_was_received(attack):
    with mock(plain) as (url, answered):
        result = redan.audit(url, X, Y, attack=attack, **OPTIONS)
    summary = result.record["summary"]
    assert summary["queries"]["spent"] + summary["queries"]["referee"] == len(answered)
    assert (summary["evaded"], summary["proven"], result.record["access"]) == (4, 0, "labels")
    for row, edits in result.rows.select("row", "edits").rows():
        edits = json.loads(edits) if isinstance(edits, str) else edits
        assert X.row(row, named=True) | {k: v for k, v in edits.items() if v is not None} in answered


def test_the_verdict_is_the_one_that_the_attacker_received():
    seen = set()

    def once(rows):
        said = plain(rows)[2]["flagged"]
        flagged = [verdict or str(row) in seen for row, verdict in zip(rows, said, strict=True)]
        seen.update(map(str, rows))
        return 200, {}, {"flagged": flagged}

    with mock(once) as (url, _):
        assert redan.audit(url, X, Y, **OPTIONS).record["summary"]["evaded"] == 4


def test_a_service_that_flags_everything_is_not_probed():
    with mock(lambda rows: (200, {}, {"flagged": [True] * len(rows)})) as (url, answered):
        summary = redan.audit(url, X, Y, **OPTIONS).record["summary"]
    assert (
        summary["open"] == 4 and len(answered) == summary["queries"]["spent"] + summary["queries"]["referee"]
    )


def test_the_cap_holds_by_sampling_or_is_refused_before_any_query():
    with mock(plain) as (url, answered):
        for options in (
            {"max_queries": 21},
            {"max_queries": 50, "limit": 3},
            {"fingerprint": True, "max_queries": 999},
        ):
            with pytest.raises(redan.InputError, match="Raise `max_queries`"):
                redan.audit(url, X, Y, **OPTIONS | options)
        for options in ({"access": "scores"}, {"fpr": 0.1}, {"attack": "adv-bot", "queries": None}):
            with pytest.raises(redan.InputError, match="verdicts only"):
                redan.audit(url, X, Y, **OPTIONS | options)
        assert not answered
        record = redan.audit(url, X, Y, max_queries=50, **OPTIONS).record
    assert len(answered) <= 50 and (record["summary"]["malicious"], record["summary"]["benign"]) == (2, 6)


def test_it_keeps_to_its_rate_and_yields_to_the_services_limits(monkeypatch):
    class Clock:
        now = 0.0

        def monotonic(self):
            return self.now

        def sleep(self, seconds):
            self.now += seconds

    monkeypatch.setattr(remote, "time", clock := Clock())
    sent = []

    def strict(rows):
        sent.append((clock.now, len(rows)))
        return (
            (429, {"retry-after": "7"}, {})
            if len(sent) == 1
            else (413, {}, {})
            if len(rows) > 2
            else plain(rows)
        )

    with mock(strict) as (url, _):
        assert redan.audit(url, X, Y, **OPTIONS | {"rate": 50}).record["summary"]["evaded"] == 4
    times, rows = np.array(sent).T
    assert times[1] == 7 and (np.diff(times) >= rows[:-1] / 50 - 1e-9).all()


def test_nothing_goes_to_an_address_that_the_user_did_not_name(monkeypatch):
    with (
        mock(plain) as (other, strayed),
        mock(lambda _: (307, {"location": f"{other}/v1/predict"}, {})) as (url, _),
    ):
        for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
            monkeypatch.setenv(name, other)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        with pytest.raises(redan.InputError, match="follows no redirect"):
            redan.audit(url, X, Y, **OPTIONS)
    assert not strayed


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (lambda rows: (200, {}, {"flagged": [True]}), "did not answer 16 rows"),
        (lambda rows: (200, {}, {"flagged": [0.9] * len(rows)}), "did not answer 16 rows"),
        (lambda rows: (422, {}, {"detail": "No such feature."}), "422: No such feature"),
        (lambda rows: time.sleep(1.5) or plain(rows), "`timeout`"),
    ],
    ids=["short", "scores", "refusal", "slow"],
)
def test_a_wrong_answer_stops_the_audit(answer, cause):
    with mock(answer) as (url, _), pytest.raises(redan.InputError, match=cause):
        redan.audit(url, X, Y, timeout=1, **OPTIONS)


def test_it_measures_the_guard_of_a_real_service(model, monkeypatch, tmp_path):
    monkeypatch.setenv("REDAN_API_KEYS", key := "k" * 20)
    shuffled, evaded = X.select(*NAMES[::-1], unread=pl.lit(1)), []
    for guard in ({"guard": None}, {"guard": BLOCKING}):
        with served(model, keys=ApiKeys.read(), **guard) as client:
            with pytest.raises(redan.InputError, match="REDAN_API_KEY"):
                redan.audit(client.url, X, Y, **OPTIONS)
            result = redan.audit(
                f"{client.url}/v1/predict", shuffled, Y, api_key=key, out=tmp_path, **OPTIONS
            )
            evaded.append(result.record["summary"]["evaded"])
    assert evaded == [4, 0] and key not in (tmp_path / "result.json").read_text()


@pytest.mark.skipif(not shutil.which("openssl"), reason="install openssl")
def test_https_needs_a_trusted_certificate(model, monkeypatch, tmp_path):
    request = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    made = subprocess.run([*request.split(), "-keyout", "-"], capture_output=True, check=True)
    (pem := tmp_path / "both.pem").write_bytes(made.stdout)
    with served(model, certificate=pem, guard=None) as client:
        with pytest.raises(redan.InputError, match="certificate"):
            redan.audit(client.url, X, Y, **OPTIONS)
        monkeypatch.setenv("SSL_CERT_FILE", str(pem))
        assert redan.audit(client.url, X, Y, **OPTIONS).record["summary"]["evaded"] == 4
