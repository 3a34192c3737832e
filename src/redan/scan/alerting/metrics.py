"""The Prometheus metrics of a followed watch."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, get_args

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from redan.core.errors import InputError
from redan.scan.alerting.settings import Severity

if TYPE_CHECKING:
    from redan.scan.watch import Watcher


class _WatchCollector:
    def __init__(self, watcher: "Watcher") -> None:
        self._watcher = watcher

    def collect(self) -> Iterator[Metric]:
        watcher = self._watcher
        for name, meaning, value in (
            ("connections", "Records read.", watcher.counts.records),
            ("unreadable_lines", "Lines passed over.", watcher.passed_over),
            ("late_records", "Records that came too late to be put in order.", watcher.late),
            ("evicted_records", "Records that left the 60 s window early.", watcher.evicted),
        ):
            yield CounterMetricFamily(f"redan_watch_{name}", meaning, value)
        scans = CounterMetricFamily("redan_watch_scans", "Scans found.", labels=["severity"])
        for severity in get_args(Severity):
            scans.add_metric([severity], watcher.tracker.found[severity])
        yield scans
        yield GaugeMetricFamily("redan_watch_open_scans", "Scans that go on.", len(watcher.tracker))
        yield GaugeMetricFamily("redan_watch_log_time_seconds", "The latest time judged.", watcher.clock)


@contextmanager
def metrics_server(watcher: "Watcher", host: str, port: int) -> Iterator[None]:
    """Serve the metrics from a thread, for the length of the block."""
    registry = CollectorRegistry()
    registry.register(_WatchCollector(watcher))
    try:
        server, _ = start_http_server(port, host, registry)
    except OSError as error:
        raise InputError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Change metrics_port or metrics_host."
        ) from error
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()
