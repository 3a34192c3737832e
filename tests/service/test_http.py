import ctypes
import json
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families
from support.serving import BLOCKING, NAMES, Client, family, save_model, served, until

import redan
from redan.core.errors import InputError
from redan.service import server
from redan.service.auth import ApiKeys
from redan.service.settings import ServiceSettings
from redan.stateful import GuardSettings

KEY, OTHER, OPERATOR = "k" * 20, "o" * 20, "m" * 20


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with served(
        save_model(tmp_path_factory.mktemp("http") / "m.redan"), max_rows=50, max_bytes=5000
    ) as client:
        yield client


@pytest.fixture
def keys(monkeypatch, tmp_path):
    (tmp_path / "keys").write_bytes(f"\ufeff# the gateway\r\n{KEY} \r\n\r\n".encode())
    monkeypatch.setenv("REDAN_API_KEYS", OTHER)
    monkeypatch.setenv("REDAN_OPERATOR_KEY", OPERATOR)
    return ApiKeys.read(tmp_path / "keys")


def metrics(client, key):
    text = client.get("/metrics", headers={"authorization": f"Bearer {key}"}).text
    families = text_string_to_metric_families(text)
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def test_it_answers_with_verdicts_alone(client):
    assert client.ask(family(0)[0], {"good": True}, {}).json() == {"flagged": [True, False, False]}
    assert client.flagged() == []
    assert client.get("/healthz").json() == {"status": "ok", "model": "intact"}
    assert client.get("/v1/features").json() == {"features": list(NAMES)}


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"", 400, "not JSON"),
        (b'{"rows": [{"bad": NaN}]}', 400, "not JSON"),
        (b'{"rows": [{"\xff": 1}]}', 400, "not JSON"),
        (b"[" * 4000, 422, "wrong shape"),
        (b'{"row": []}', 422, "`row`"),
        (b'{"rows": {"bad": 1}}', 422, "$.rows"),
        (b'{"rows": [{"bad": [1]}]}', 422, "$.rows[0]"),
        (b'{"rows": [{"bad": 1e999}]}', 422, "out of range"),
        (b'{"rows": [{}, {"baad": 1}]}', 422, "Row 1 has the unknown feature 'baad'. Did you mean 'bad'?"),
        (b'{"rows": [{"bad": "yes"}]}', 422, "text 'yes' for 'bad'"),
        (b'{"rows": [{"bad": 1, "bad ": 0}]}', 422, "twice"),
        (b'{"rows": [{"bad": 1, "bad": 0}]}', 422, "'bad' twice"),
        (b'{"rows": [{"bad": true, "b\\u0061d": false}]}', 422, "'bad' twice"),
        (b'{"rows": [{"bad": 1}], "rows": []}', 422, "'rows' twice"),
        (b'{"rows": [{"bad": 1' + b"0" * 4500 + b"}]}", 422, "out of range"),
        (b'{"rows": [{"bad": ' + b"[" * 4000, 422, "wrong shape"),
        (b'{"rows": [{"bad": 1, "bad": 0}], "id": ["a"], "partial": false}', 422, "'bad' twice"),
        (b'{"rows": [{"baad": 1}], "rows": [7], "partial": true}', 422, "'rows' twice"),
        (b'{"rows": [{"bad": ' + b"[" * 2000 + b"]" * 2000 + b'}], "partial": true}', 422, "wrong shape"),
        (b'{"rows": [7' + b",7" * 50 + b'], "partial": true}', 413, "51 rows"),
        (b'{"rows": [{"bad": {"a": 1}}]}', 422, "unknown feature 'bad.a'"),
        (b'{"rows": [{"bad": {"a": 1}, "bad.a": 0}]}', 422, "Give it once"),
        (b'{"rows": [], "id": {}}', 422, "$.id"),
        (b'{"rows": [{"bad": 3.5}]}', 422, "lacks 'good'"),
        (b'{"rows": [' + b"{}," * 50 + b"{}]}", 413, "51 rows"),
        (b" " * 5001, 413, "5,000 bytes"),
        ([b" " * 3000] * 2, 413, "5,000 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_body_is_refused_with_its_cause(client, body, status, cause):
    response = client.post("/v1/predict", content=iter(body) if isinstance(body, list) else body)
    assert (response.status_code, cause in response.json()["detail"]) == (status, True), response.text


def test_a_row_without_a_score_gets_no_verdict_and_fails_no_other_request(client):
    blank = dict.fromkeys(NAMES, 0)
    rows = [blank | {"bad": None}, family(0)[0], {}] * 10
    with ThreadPoolExecutor(10) as pool:
        answers = [response.json() for response in pool.map(client.ask, rows)]
    assert all("cannot score row 0" in answer["detail"] for answer in answers[::3])
    assert [answer["flagged"] for k, answer in enumerate(answers) if k % 3] == [[True], [False]] * 10


def test_a_web_page_cannot_use_a_service_that_has_no_keys(client):
    for headers in ({"origin": "https://page.example"}, {"origin": "null"}, {"host": "page.example"}):
        assert client.post("/v1/predict", json={"rows": [{}]}, headers=headers).status_code == 403
    assert client.post("/v1/predict", json={"rows": [{}]}, headers={"host": "[::1]:80"}).status_code == 200


def test_it_describes_itself_without_a_network(client):
    operation = client.get("/openapi.json").json()["paths"]["/v1/predict"]["post"]
    assert operation["requestBody"]["content"]["application/json"]["schema"]["required"] == ["rows"]
    page = client.get("/docs").text
    assert "POST /v1/predict" in page and "https://" not in page
    assert client.get("/v1/predict").status_code == 405


def test_the_guard_alerts_the_log_and_shows_a_client_nothing(model, keys):
    (row, evasion), other = family(0), family(1)[0]
    with served(model, guard=None) as bare:
        assert bare.flagged(row, evasion) == [True, False]
    seen = []
    for second in (evasion, other):
        with served(model, keys=keys, guard=BLOCKING) as client:
            client.flagged(row, key=KEY)
            response = client.ask({}, second, key=KEY)
            client.worker.report()
            headers = {k: v for k, v in response.headers.items() if k not in ("date", "x-request-id")}
            seen.append((response.content, headers, metrics(client, KEY), client.get("/healthz").content))
            alerts = [(line["request"], line["row"]) for line in client.lines if line["event"] == "alert"]
            assert alerts == [(response.headers["x-request-id"], 1)] * (second is evasion)
            assert metrics(client, OPERATOR)["redan_guard_suspected_total",] == len(alerts)
            assert KEY not in str(client.lines)
    assert seen[0] == seen[1] and seen[0][2]["redan_rows_total",] == 3


@pytest.mark.parametrize("block", ["none", "known", "client", "all"])
def test_known_bad_rows_are_noticed_from_the_start(model, tmp_path, block):
    rows = {"malware": family(0)[1], "benign": family(1)[1]}
    lines = [
        ",".join([*(str(row.get(name, 0)) for name in NAMES[::-1]), label]) for label, row in rows.items()
    ]
    (tmp_path / "bad.csv").write_text("\n".join([",".join([*NAMES[::-1], "label"]), *lines]))
    with served(model, known_bad=(tmp_path / "bad.csv",), guard=GuardSettings(block=block)) as client:
        assert client.flagged(*rows.values()) == [block != "none", False]
    alerts = [
        (line["row"], line["reason"], line["blocked"]) for line in client.lines if line["event"] == "alert"
    ]
    assert alerts == [(0, "known-bad", block != "none")]


@pytest.mark.parametrize(
    ("guard", "own", "other"),
    [(GuardSettings(), False, False), (BLOCKING, True, False), (GuardSettings(block="all"), True, True)],
    ids=["default", "client", "all"],
)
def test_whose_verdicts_a_flagged_row_changes(model, keys, guard, own, other):
    row, clean_copy = family(0)
    with served(model, keys=keys, guard=guard) as client:
        assert client.flagged(row, clean_copy, key=KEY) == [True, own]
        assert client.flagged(clean_copy, key=OTHER) == [other]


def test_python_can_serve_from_a_thread(model):
    started, stop = queue.Queue(), threading.Event()
    options = {"port": 0, "block": "client", "ready": lambda url, _: started.put(url), "stop": stop}
    thread = threading.Thread(target=redan.serve, args=(str(model),), kwargs=options, daemon=True)
    thread.start()
    with Client(started.get(timeout=120)) as client:
        verdicts = client.flagged(*family(0))
    stop.set()
    thread.join(30)
    assert verdicts == [True, True]
    assert not thread.is_alive()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"block": "all", "guard": False}, "guard on"),
        ({"block": "yes"}, "block"),
        ({"workers": 0}, "workers"),
    ],
)
def test_python_is_refused_what_the_command_is(model, options, cause):
    with pytest.raises(InputError, match=cause):
        redan.serve(model, port=0, **options)


def test_keys_are_checked_and_each_has_its_own_rate(model, keys):
    with served(model, keys=keys, rate=0.5) as client:
        assert [client.ask({}, key=key).status_code for key in (None, KEY[1:], OPERATOR[1:])] == [401] * 3
        assert [client.get(path).status_code for path in ("/metrics", "/v1/features", "/healthz")] == [
            401,
            401,
            200,
        ]
        assert len(client.flagged(*[{}] * 5, key=KEY)) == 5
        refused = client.ask(*[{}] * 5, key=KEY)
        assert refused.status_code == 429 and 1 <= int(refused.headers["retry-after"]) <= 10
        assert (
            client.post("/v1/predict", json={"rows": [{}]}, headers={"x-api-key": OTHER}).status_code == 200
        )
        assert client.ask(*[{}] * 6, key=OTHER).status_code == 413


def test_unsafe_settings_are_refused_before_anything_listens(model, monkeypatch, tmp_path):
    monkeypatch.setattr(server, "listen", lambda *_: pytest.fail("it listened"))
    for host in ("0.0.0.0", "::", "", "192.0.2.1", "localhost.example"):
        with pytest.raises(InputError, match="needs API keys"):
            redan.serve(model, host=host)
    with pytest.raises(InputError, match="--redis"):
        ServiceSettings(model=model, workers=2)
    for text, cause in (("# none\n", "holds no key"), ("short\n", "line 1, is not a key")):
        (tmp_path / "keys").write_text(text)
        with pytest.raises(InputError, match=cause):
            ApiKeys.read(tmp_path / "keys")
    monkeypatch.setenv("REDAN_API_KEYS", KEY)
    assert ServiceSettings(model=model, host="192.0.2.1", keys=ApiKeys.read()).rate == 1000
    monkeypatch.setenv("REDAN_OPERATOR_KEY", KEY)
    with pytest.raises(InputError, match="a client's key"):
        ApiKeys.read()


def test_a_flipped_bit_is_repaired_and_worse_damage_stops_verdicts_until_the_file_restores_them(model):
    with served(model, check_every=0.05, guard=None) as client:
        weights = client.worker.model.detector.lower().form.layer.weights
        ctypes.c_uint8.from_address(weights.ctypes.data + 7).value ^= 128
        until(lambda: {"event": "model_repaired", "bits": 1} in client.lines)
        assert client.flagged(family(0)[0]) == [True]

        saved = model.read_bytes()
        model.write_bytes(saved[:-1] + bytes([saved[-1] ^ 1]))
        ctypes.memset(weights.ctypes.data, 0x5B, weights.nbytes)
        until(lambda: client.get("/healthz").status_code == 503)
        assert client.ask(family(0)[0]).status_code == 503
        model.write_bytes(saved)
        until(lambda: client.get("/healthz").status_code == 200)
        assert client.flagged(family(0)[0], {}) == [True, False]


@pytest.mark.parametrize("given", ['a "quoted" name', 2**63, ["a", 7]], ids=["text", "number", "list"])
@pytest.mark.parametrize("cell", [1, True])
def test_an_id_is_passed_through(client, given, cell):
    answer = client.post("/v1/predict", json={"id": given, "rows": [{"bad": cell}, {}]}).json()
    assert answer == {"id": given, "flagged": [True, False]}


def test_a_partial_request_is_answered_for_its_good_rows(client):
    unscorable = json.dumps(dict.fromkeys(NAMES, 0) | {"bad": None})
    rows = ['{"baad": 1}', '{"bad": 1}', "7", '{"bad": 1, "bad": 0}', unscorable, "{}", '{"bad": [1]}']
    answer = client.post("/v1/predict", content=f'{{"partial": true, "rows": [{",".join(rows)}]}}').json()
    assert answer["flagged"] == [None, True, None, None, None, False, None]
    causes = {0: "Row 0 has the unknown", 2: "$.rows[2]", 3: "twice", 4: "score row 4", 6: "$.rows[6]"}
    assert [error["row"] for error in answer["errors"]] == list(causes)
    assert all(causes[error["row"]] in error["detail"] for error in answer["errors"])
    for rows, flagged in (([{}], [False]), ([7], [None])):
        assert client.post("/v1/predict", json={"partial": True, "rows": rows}).json()["flagged"] == flagged


def test_only_the_operator_gets_scores_and_the_guard_does_not_see_its_rows(model, keys):
    flagged, evasion = family(0)
    with served(model, keys=keys, guard=GuardSettings(block="all")) as client:
        answer = client.ask(flagged, evasion, key=OPERATOR).json()
        assert answer == {"flagged": [True, False], "scores": [0.5, -1.5]}
        assert client.ask(evasion, key=KEY).json() == {"flagged": [False]}
        body = {"rows": [7, *family(1)], "partial": True}
        assert "scores" not in client.post("/v1/predict", json=body, headers={"x-api-key": KEY}).json()
        assert until(lambda: [line["row"] for line in client.lines if line["event"] == "alert"]) == [2]
