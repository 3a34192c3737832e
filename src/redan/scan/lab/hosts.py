"""The client of the lab's two hosts: it starts their process, and sends it requests as lines of JSON."""

import base64
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from redan.core.errors import InputError
from redan.scan.lab import inside
from redan.scan.probes import Port


def require_program(program: str, package: str) -> str:
    """The path of `program`. If it is absent, the error names the Debian `package` that has it."""
    if (path := shutil.which(program, path=search_path())) is None:
        raise InputError(f"The lab needs {program}. On Debian, install it with: apt install {package}")
    return path


def search_path() -> str:
    """Debian keeps `ip` and `argus` outside an ordinary user's PATH."""
    return os.pathsep.join([*os.get_exec_path(), "/usr/sbin", "/sbin"])


class HostsClient:
    """Calls the `inside.VirtualHosts` of another process, through its three standard streams."""

    def __init__(self, requests: IO[str], answers: IO[str], errors: IO[str]) -> None:
        self._requests = requests
        self._answers = answers
        self._errors = errors

    def ask(self, method: str, *arguments: object) -> Any:
        """Call a method of `inside.VirtualHosts`, and give its result."""
        # A process that could not start shows as an empty answer.
        with suppress(BrokenPipeError):
            os.write(self._requests.fileno(), json.dumps([method, *arguments]).encode() + b"\n")
        line = self._answers.readline()
        answer = json.loads(line) if line else {"error": self._errors.read().strip()[-300:]}
        if "error" in answer:
            raise InputError(
                f"The lab stopped: {answer['error']}. "
                "It needs root, or a kernel that lets users make namespaces."
            )
        return answer["value"]

    def set_ports(self, states: NDArray[np.intp]) -> None:
        """Set the target's ports. `states` has the `Port` of each number from 0."""
        opened, filtered = (np.flatnonzero(states[1:] == state) + 1 for state in (Port.OPEN, Port.FILTERED))
        self.ask("set_ports", opened.tolist(), filtered.tolist())

    def capture(self) -> bytes:
        """The packets since the last call, as a pcap file."""
        return base64.b64decode(self.ask("capture"))


@contextmanager
def two_hosts() -> Iterator[HostsClient]:
    """A scanner and a target that can reach only each other. Nothing of them outlives this process."""
    if sys.platform != "linux":
        raise InputError(
            "The lab needs Linux's network namespaces. Run it on Linux, or use `redan scan audit`."
        )
    require_program("unshare", "util-linux")
    require_program("ip", "iproute2")
    as_root = [] if os.geteuid() == 0 else ["--user", "--map-root-user"]
    # In a namespace of processes, nmap too ends when the hosts do.
    command = ["unshare", *as_root, "--net", "--pid", "--fork", "--kill-child"]
    pipe = subprocess.PIPE
    with subprocess.Popen(
        [*command, sys.executable, "-I", inside.__file__],
        stdin=pipe,
        stdout=pipe,
        stderr=pipe,
        text=True,
        env=os.environ | {"PATH": search_path()},
    ) as process:
        assert process.stdin and process.stdout and process.stderr
        try:
            yield HostsClient(process.stdin, process.stdout, process.stderr)
        finally:
            process.kill()
