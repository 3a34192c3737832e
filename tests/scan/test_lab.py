"""Real packets, inside namespaces that the lab makes. Skipped on a machine that cannot run it."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from redan.core.errors import InputError
from redan.core.progress import no_progress
from redan.report.html import page
from redan.scan import training
from redan.scan.lab import checks
from redan.scan.lab.live import LiveNetwork, find_sensor, require_program, two_hosts
from redan.scan.lab.view import document
from redan.scan.probes import Port


@pytest.fixture(scope="module")
def network():
    try:
        require_program("nmap", "nmap")
        sensor = find_sensor()
        with two_hosts() as hosts:
            hosts.ask("links")
    except InputError as error:
        pytest.skip(str(error))
    with two_hosts() as hosts:
        network = LiveNetwork(hosts, sensor)
        network.reset(np.random.default_rng(0))
        yield network


@pytest.fixture(scope="module")
def detector():
    return training.fit(training.simulate(hours=2))


def rendered(**parts):
    record = {"sensor": "Argus", "detector": "trees", "command": ["redan", "scan", "lab"], **parts}
    return page(document(json.loads(json.dumps(record))))


def test_the_hosts_have_one_cable_and_no_route_out(network):
    (scanner, scanner_routes), (target, target_routes) = network.hosts.ask("links")
    assert "scanner" in scanner and "target" in target
    assert scanner_routes == target_routes == ["192.0.2.0/24"]
    assert not {"scanner", "target"} & {name for _, name in socket.if_nameindex()}


def descendants(pid):
    children = [
        int(n) for path in Path(f"/proc/{pid}/task").glob("*/children") for n in path.read_text().split()
    ]
    return [each for child in children for each in (child, *descendants(child))]


def running(pid):
    try:
        return bool(os.readlink(f"/proc/{pid}/ns/net"))
    except OSError:
        return False


def test_nothing_outlives_a_killed_run_even_in_the_middle_of_a_scan(network):
    script = (
        "from redan.scan.lab.live import two_hosts\n"
        "with two_hosts() as hosts:\n"
        "    hosts.ask('links'); print(flush=True); hosts.ask('nmap', 0, 'S', 1, [1, 2, 3], 60)"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as run:
        run.stdout.readline()
        for _ in range(200):
            if len(family := descendants(run.pid)) == 3:
                break
            time.sleep(0.05)
        assert len(family) == 3 and all(map(running, family))
        run.send_signal(signal.SIGKILL)
    for _ in range(100):
        if not any(map(running, family)):
            break
        time.sleep(0.05)
    assert not any(map(running, family))


def test_the_simulator_writes_what_the_sensor_does(network):
    cases = checks.against_simulator(network)
    assert len(cases) == 75
    if network.sensor.name == "Argus":
        assert [case for case in cases if case["real"] != case["simulated"]] == []
    cases[0]["real"]["resp_pkts"] = 4321
    assert "4321" in rendered(records=cases)


def test_an_nmap_scan_gets_one_alert_and_the_bystander_none(network, detector):
    (scan,) = checks.against_nmap(network, detector, [("SYN", 5)], no_progress)
    assert scan["open_found"] == [port for port in network.ports(Port.OPEN) if port <= 200]
    assert (scan["ports"], scan["alerts"], scan["other_alerts"]) == (200, 1, 0)
    assert scan["ports_before_alert"] < 20
    assert "caught 1 of 1" in rendered(nmap=[scan])


def test_an_agent_learns_on_the_lab_and_finds_what_it_would_in_the_simulator(network, detector):
    run = checks.learn_live(network, detector, 1, 2, 0, no_progress)
    assert run["probes"] == run["same_finding"] == 2
    assert "live agent" in rendered(agent=run)


def test_zeek_is_taken_when_it_is_on_the_path(tmp_path, monkeypatch):
    """A stand-in for Zeek, which shows the call and the reading of its log."""
    fields = "#fields\\tts\\tid.orig_h\\tid.orig_p\\tid.resp_h\\tid.resp_p\\tproto\\tconn_state\\tresp_pkts"
    line = "1.5\\t192.0.2.10\\t40000\\t192.0.2.1\\t81\\ttcp\\tREJ\\t1"
    zeek = tmp_path / "zeek"
    zeek.write_text(
        f"#!/bin/sh\n[ \"$1 $2\" = '-C -r' ] && [ -s \"$3\" ] && printf '{fields}\\n{line}\\n' >conn.log\n"
    )
    zeek.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    sensor = find_sensor()
    assert (sensor.name, sensor.records(sensor.log(b"packets"))["port"].tolist()) == ("Zeek", [81])
    with pytest.raises(InputError, match="Zeek failed"):
        sensor.log(b"")
