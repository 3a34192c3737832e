"""The supervisor of several worker processes, which replaces those that die."""

import multiprocessing
import signal
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.connection import Connection

from redan.core.errors import InputError
from redan.service.health import TICK_SECONDS
from redan.service.log import JsonLog, Log
from redan.service.process import WorkerConfig, run_worker, signals_setting
from redan.service.served_model import ModelSummary

# A worker that keeps failing is started no more often than this.
_RESTART_SECONDS = 5
_SPAWN = multiprocessing.get_context("spawn")


def supervise(
    config: WorkerConfig, log: Log, ready: Callable[[ModelSummary], None], stop: threading.Event
) -> None:
    """As `run_worker`, in several processes. `ready` is called once all have loaded the model."""
    children = [_Child(replace(config, index=index)) for index in range(config.settings.workers)]
    # What each place's first worker loaded.
    loaded: dict[int, ModelSummary] = {}
    try:
        with signals_setting(stop):
            while not stop.is_set():
                for index, child in enumerate(children):
                    started = len(loaded) == len(children)
                    message = child.poll()
                    if isinstance(message, InputError):
                        if not started and not stop.is_set():
                            raise message
                        log("worker_failed", "error", worker=index, cause=str(message))
                    elif message is not None:
                        log("worker_ready", worker=index, pid=child.process.pid)
                        loaded.setdefault(index, message)
                        if not started and len(loaded) == len(children):
                            ready(message)
                    elif started and child.needs_restart():
                        log("worker_died", "error", worker=index, status=child.process.exitcode)
                        # Its successor must serve the same model, whatever has become of the file.
                        children[index] = _Child(replace(config, index=index, digest=loaded[index].digest))
                time.sleep(TICK_SECONDS)
    finally:
        for child in children:
            child.process.terminate()
        for child in children:
            child.process.join(config.settings.connections.shutdown_seconds + 2)
            child.process.kill()


class _Child:
    """A worker's process, and the pipe on which it sends one message: that it serves, or why it cannot."""

    def __init__(self, config: WorkerConfig) -> None:
        self._started = time.monotonic()
        self._pipe, sending_end = _SPAWN.Pipe(duplex=False)
        self.process = _SPAWN.Process(target=_child_main, args=(config, sending_end))
        self.process.start()
        sending_end.close()

    def poll(self) -> ModelSummary | InputError | None:
        """Its message, if that has come since the last call."""
        if self._pipe.closed or not self._pipe.poll():
            return None
        with self._pipe:
            try:
                return self._pipe.recv()
            except EOFError:
                return InputError("A worker died while it loaded the model. Try --workers 1 to see why.")

    def needs_restart(self) -> bool:
        return not self.process.is_alive() and time.monotonic() > self._started + _RESTART_SECONDS


def _child_main(config: WorkerConfig, pipe: Connection) -> None:
    # Ctrl-C reaches the whole process group, and should not print a traceback for each worker.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    stop = threading.Event()

    def stop_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            stop.set()

    threading.Thread(target=stop_with_parent, daemon=True).start()
    log = JsonLog(config.index)
    try:
        run_worker(config, log, pipe.send, stop)
    except InputError as error:
        pipe.send(error)
    finally:
        log.close()
