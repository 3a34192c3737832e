"""The example files at work: the unit's command under SIGKILL and SIGTERM, its metrics, and rsyslog."""

import json
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest
from support.connection_logs import zeek_tsv
from support.scan_detectors import slow_scan, small

from redan.scan.probes import SCANNER
from redan.scan.records import address, in_order
from redan.scan.traffic import START

EXAMPLES = Path(__file__).parents[2] / "docs/examples"
PATIENCE = 300


def program(name):
    return (
        shutil.which(name) or shutil.which(name, path="/usr/sbin") or pytest.skip(f"{name} is not installed")
    )


def installed(name, root, **changes):
    """An example, copied to `root` with its paths moved there."""
    text = re.sub(r"(?<![\w/])/(opt|etc|var)/", rf"{root}/\1/", (EXAMPLES / name).read_text())
    for old, new in changes.items():
        assert old in text
        text = text.replace(old, str(new))
    path = root / "etc/redan" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


@pytest.fixture
def unit(tmp_path):
    command = tmp_path / "opt/redan/bin/redan"
    command.parent.mkdir(parents=True)
    command.write_text(f"#!{sys.executable}\nfrom redan.cli import main\nmain()\n")
    command.chmod(0o755)
    return installed("redan-watch.service", tmp_path)


def test_systemd_accepts_the_unit(unit):
    done = subprocess.run([program("systemd-analyze"), "verify", unit], capture_output=True, timeout=PATIENCE)
    assert done.returncode == 0
    assert b"redan" not in done.stderr


def test_alerts_reach_a_syslog_collector_once_across_a_kill_and_rotations(tmp_path, unit):
    def start(command):
        process = subprocess.Popen(command)
        stack.callback(process.wait, PATIENCE)
        stack.callback(process.kill)
        return process

    def receive(count):
        return [json.loads((line := messages.readline())[line.index(b"{") :]) for _ in range(count)]

    log, out = tmp_path / "opt/zeek/logs/current/conn.log", tmp_path / "var/log/redan/alerts.jsonl"
    for folder in (log.parent, out.parent):
        folder.mkdir(parents=True)
    small().save(tmp_path / "etc/redan/scan.redan")
    command = shlex.split(re.search(r"ExecStart=(.*)", unit.read_text().replace("\\\n", ""))[1])
    with ExitStack() as stack:
        collector = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        collector.settimeout(PATIENCE)
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        installed("watch.toml", tmp_path, **{"9464": port})
        changes = {
            '"514"': f'"{collector.getsockname()[1]}"',
            "global(": f'global(workDirectory="{tmp_path}" ',
        }
        start([program("rsyslogd"), "-n", "-iNONE", "-f", installed("rsyslog.conf", tmp_path, **changes)])

        background = [slow_scan(source=SCANNER + number) for number in range(100)]
        log.write_bytes(zeek_tsv(in_order(*background, slow_scan(source=address("10.0.1.1")))))
        watch = start(command)
        connection = stack.enter_context(collector.accept()[0])
        connection.settimeout(PATIENCE)
        messages = stack.enter_context(connection.makefile("rb"))
        (first,) = receive(1)
        metrics = httpx.get(f"http://127.0.0.1:{port}/metrics", timeout=PATIENCE, trust_env=False).text
        assert 'redan_watch_scans_total{severity="high"} 1.0' in metrics
        assert "redan_watch_connections_total 3030.0" in metrics
        watch.kill()
        watch.wait(PATIENCE)

        with log.open("ab") as file:
            file.write(zeek_tsv(slow_scan(start=START + 30_000, source=address("10.0.1.2")), header=False))
        log.rename(f"{log}.1")
        log.touch()
        # The journal is written just after the alert, and the kill may have come between the two.
        if (tmp_path / "var/lib/redan/journal.jsonl").stat().st_size:
            out.rename(f"{out}.1")
        watch = start(command)
        update, digest, second = receive(3)
        watch.send_signal(signal.SIGTERM)
        assert watch.wait(PATIENCE) == 0

    assert (first["source"]["ip"], second["source"]["ip"]) == ("10.0.1.1", "10.0.1.2")
    assert (update["event"]["id"], update["event"]["type"]) == (first["event"]["id"], ["end"])
    assert len(digest["related"]["ip"]) == 100
    assert sum(len(path.read_text().splitlines()) for path in out.parent.iterdir()) == 4
