import threading

import polars as pl

from redan.data.streams import prefetch


def test_closing_does_not_wait_for_the_worker(monkeypatch):
    monkeypatch.setattr(pl, "thread_pool_size", lambda: 2)
    release, finished = threading.Event(), threading.Event()

    def items():
        yield 1
        release.wait(10)
        finished.set()
        yield 2

    ahead = prefetch(items())
    assert next(ahead) == 1
    ahead.close()
    assert not finished.is_set()
    release.set()
