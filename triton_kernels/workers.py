"""Compiles for NVIDIA GPUs in other processes. Threads would take turns, since half of Triton's compiler is Python.

`multiprocessing` would run the user's script again, or fork a process that holds a GPU and has threads.
"""

import os
import socket
import subprocess
import sys
import tempfile
import threading
import weakref
from multiprocessing import Pipe
from pathlib import Path
from typing import IO

from tflite_gpu_ops.errors import BackendError


class _Server:
    def __init__(self) -> None:
        # As a package of its own, `kernels` is imported without its parent, and so without torch.
        path = os.pathsep.join([str(Path(__file__).parent), *map(os.path.abspath, sys.path)])
        environment = os.environ | {"PYTHONPATH": path, "TRITON_INTERPRET": "0", "OPENBLAS_NUM_THREADS": "1"}
        self.requests, theirs = socket.socketpair()
        for end in self.requests, theirs:
            end.setblocking(True)  # whatever the user's default timeout is
        self.log = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            command = sys.executable, "-P", "-m", "kernels.server"
            self.process = subprocess.Popen(
                command, stdin=theirs.fileno(), stdout=self.log, stderr=self.log, env=environment
            )
        weakref.finalize(self, _stop, self.process, self.requests, self.log)

    def last_words(self) -> str:
        descriptor = self.log.fileno()
        lines = os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace").strip()
        return lines.rpartition("\n")[2]


_server: _Server | None = None
_lock = threading.Lock()


def cubin(*job: object) -> tuple[bytes, str, int, int]:
    """`kernels.building.cubin`, for any number of threads at once."""
    if sys.platform != "linux":  # it cannot fork
        from .kernels import building

        return building.cubin(*job)
    server = _running_server()
    ours, theirs = Pipe()
    try:
        with ours:
            with theirs:
                socket.send_fds(server.requests, [b"."], [theirs.fileno()])
            ours.send(job)
            answer = ours.recv()
    except (EOFError, ConnectionError):
        answer = f"Triton's compiler stopped: {server.last_words() or 'it gave no reason'}"
    if isinstance(answer, str):
        raise BackendError(answer)
    return answer


def _running_server() -> _Server:
    """In a forked process, `poll` takes the parent's server for ended."""
    global _server
    with _lock:
        if _server is None or _server.process.poll() is not None:
            _server = _Server()
        return _server


def _stop(process: subprocess.Popen, requests: socket.socket, log: IO[bytes]) -> None:
    requests.close()
    process.kill()
    process.wait()
    log.close()
