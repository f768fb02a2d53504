"""The process that `workers.py` starts. It imports Triton once, and forks for each kernel.

Its standard input is a socket. Each message brings a connection, on which a job arrives and its result goes back.
"""

import os
import signal
import socket
import tempfile
from multiprocessing.connection import Connection

from triton.runtime import cache

from .building import cubin


def serve(requests: socket.socket) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the user's process, which may go on afterwards
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # this reaps the children
    # The caller has a cache, so Triton's is thrown away. Its key would hash hundreds of megabytes.
    cache.triton_key = str
    while handles := socket.recv_fds(requests, 1, 1)[1]:
        with Connection(handles[0]) as connection:
            if os.fork() == 0:
                try:
                    requests.close()
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # Triton needs the status of ptxas
                    _answer(connection)
                finally:
                    os._exit(0)


def _answer(connection: Connection) -> None:
    try:
        with tempfile.TemporaryDirectory() as os.environ["TRITON_CACHE_DIR"]:
            result = cubin(*connection.recv())
        connection.send(result)
    except Exception as error:  # Triton's own errors do not survive pickling
        connection.send(f"{error or type(error).__name__}\n{error.__cause__ or ''}".strip())


if __name__ == "__main__":
    serve(socket.socket(fileno=0))
