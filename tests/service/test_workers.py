import json
import os
import pickle
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from support.serving import BLOCKING, NAMES, Client, family, served, until

from redan.core.errors import InputError
from redan.service.auth import ApiKeys
from redan.service.redis_link import agreed_secret, connect
from redan.stateful import GuardSettings


def redis_is(state, *clients):
    until(lambda: all(client.get("/healthz").json()["redis"] == state for client in clients))


def test_workers_act_as_one_guard_through_an_outage(model, redis):
    rows, evasions = zip(*map(family, range(5)), strict=True)
    with (
        served(model, redis=redis.url, guard=BLOCKING) as one,
        served(model, redis=redis.url, guard=BLOCKING) as two,
    ):
        one.flagged(rows[0], rows[1])
        assert two.flagged(evasions[0], evasions[4]) == [True, False]
        redis.stop()
        assert one.flagged(rows[2], rows[3], evasions[3]) == [True] * 3
        redis_is("down", one, two)
        assert one.get("/healthz").json()["status"] == "degraded"
        assert "redan_redis_up 0" in until(lambda: (t := one.get("/metrics").text).endswith(" 0.0\n") and t)
        redis.start()
        redis_is("up", one, two)
        assert two.flagged(evasions[2]) == [True]
        assert [line["event"] for line in two.lines if "redis" in line["event"]] == [
            "redis_lost",
            "redis_back",
        ]
    # Redis came back empty, and was refilled.
    assert agreed_secret(redis.url) == b"a secret for tests"
    with served(model, redis=redis.url, guard=BLOCKING) as late:
        assert late.flagged(evasions[1], evasions[4]) == [True, False]


def test_a_walk_of_numbers_is_followed_from_worker_to_worker(model, redis):
    walk = [dict.fromkeys(NAMES, 0) | {"bad": 40, "good": 15 * 1.5**k, "p0": 900} for k in range(10)]
    with (
        served(model, redis=redis.url, guard=BLOCKING) as one,
        served(model, redis=redis.url, guard=BLOCKING) as two,
    ):
        assert [(one, two)[k % 2].flagged(step) for k, step in enumerate(walk)] == [[True]] * 10
        assert one.flagged(walk[0] | {"bad": 0, "p0": 0, "p1": 1e9}) == two.flagged(walk[-1]) == [False]


@pytest.mark.parametrize(
    "query",
    [
        "protocol=3",
        "decode_responses=True",
        "protocol=3&decode_responses=yes&legacy_responses=false&encoding=utf-16",
        "db=1&client_name=redan&health_check_interval=5&socket_timeout=9&retry_on_timeout=true",
    ],
)
def test_options_in_the_address_are_taken_or_overlooked(model, redis, query):
    settings = {"redis": f"{redis.url}?{query}", "guard": BLOCKING}
    row, evasion = family(0)
    with served(model, **settings) as one, served(model, **settings) as two:
        one.flagged(row)
        assert two.flagged(evasion) == [True]
    assert agreed_secret(settings["redis"]) == b"a secret for tests"


@pytest.mark.parametrize("block", ["none", "client"])
def test_no_client_changes_anothers_verdicts_through_redis(model, redis, block, monkeypatch):
    monkeypatch.setenv("REDAN_API_KEYS", f"{'a' * 20},{'b' * 20}")
    settings = {"redis": redis.url, "guard": GuardSettings(block=block), "keys": ApiKeys.read()}
    row, clean_copy = family(0)
    with served(model, **settings) as one, served(model, **settings) as two:
        one.flagged(row, clean_copy, key="a" * 20)
        assert two.flagged(clean_copy, key="b" * 20) == [False]
        assert two.flagged(clean_copy, key="a" * 20) == [block == "client"]
    # The second worker learnt of the walk in either mode.
    assert "alert" in [line["event"] for line in two.lines]


def test_the_rate_is_shared(model, redis):
    with served(model, redis=redis.url, rate=1) as one, served(model, redis=redis.url, rate=1) as two:
        one.flagged(*[{}] * 10)
        two.worker.link.sync()
        assert two.ask(*[{}] * 10).status_code == 429


def test_the_history_is_bounded_and_keeps_what_the_guard_keeps(model, redis):
    settings, (row, evasion) = {"redis": redis.url, "guard": GuardSettings(block="all", memory=10)}, family(0)
    with served(model, **settings) as client, connect(redis.url) as store:
        client.flagged(row)
        for k in range(128):
            client.flagged({f"p{50 + bit}": k >> bit & 1 for bit in range(7)})
        assert store.xlen(store.keys("*:events")[0]) < 40
    with served(model, **settings) as late:
        assert late.flagged(evasion) == [True]


def test_full_memories_that_meet_again_keep_the_newest_rows_of_both(model, redis):
    settings = {"redis": redis.url, "guard": GuardSettings(block="all", memory=20)}
    with served(model, **settings) as one, served(model, **settings) as two:
        one.flagged(*({"bad": 1} | {f"p{50 + bit}": k >> bit & 1 for bit in range(5)} for k in range(20)))
        two.flagged({})
        redis.stop()
        one.flagged(family(0)[0], family(1)[0])
        two.flagged(family(2)[0])
        redis_is("down", one, two)
        redis.start()
        redis_is("up", one, two)
        assert one.flagged(family(0)[1]) + two.flagged(family(2)[1], family(1)[1]) == [True] * 3


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_foreign_entries_change_nothing(model, redis, tmp_path):
    foreign = pickle.dumps(Touch(tmp_path / "touched"))
    with served(model, redis=redis.url, rate=100, guard=BLOCKING) as client, connect(redis.url) as store:
        client.flagged(family(0)[0])
        for fields in ({"event": foreign}, {"other": "x"}):
            store.xadd(store.keys("*:events")[0], fields)
        for rows in (foreign, '{"local": -1e30}', '{"stranger": 1}'):
            store.xadd("redan:spent", {"rows": rows})
        assert client.flagged(family(0)[1], {}) == [True, False]
        until(lambda: any(line["event"] == "events_refused" for line in client.lines))
    assert not (tmp_path / "touched").exists()


def test_a_bad_redis_address_is_named_without_its_password(tmp_path):
    for url in (
        "http://:hunter2@127.0.0.1",
        f"unix://:hunter2@{tmp_path}/none",
        f"unix://:hunter2@{tmp_path}/none?colour=red",
    ):
        with pytest.raises(InputError, match="--redis") as caught:
            agreed_secret(url)
        assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("workers", [1, 2])
def test_the_command_replaces_dead_workers_and_stops_cleanly(model, redis, workers):
    options = [
        "--port",
        "0",
        "--block",
        "client",
        *(["--workers", "2", "--redis", redis.url] if workers > 1 else []),
    ]
    command, lines = [sys.executable, "-c", "from redan.cli import main; main()", "serve", model], []
    with subprocess.Popen([*command, *options], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        reader = threading.Thread(target=lambda: [lines.append(json.loads(line)) for line in process.stdout])
        reader.start()

        def said(event):
            return [line for line in lines if line["event"] == event]

        try:
            until(lambda: said("started") or process.poll() is not None, 180)
            assert process.poll() is None, process.stderr.read()
            with Client(said("started")[0]["url"]) as client:
                client.flagged(family(0)[0])
            if workers > 1:
                killed = said("worker_ready")[0]["pid"]
                os.kill(killed, signal.SIGKILL)
                until(lambda: len(said("worker_ready")) == 3, 180)
            with Client(client.url) as client:
                assert client.flagged(family(0)[1]) == [True]
                assert "redan_rows_total 2.0" in client.get("/metrics").text
        finally:
            process.terminate()
        assert process.wait(60) == 0
        reader.join()
        assert len(said("alert")) == 1 and lines[-1]["event"] == "stopped"
        assert b"Serving Tiny" in (errors := process.stderr.read()) and b"Traceback" not in errors
