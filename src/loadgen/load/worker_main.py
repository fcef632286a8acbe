"""A worker's process: serves a pool's calls from the socket on its standard input, and dies with its parent."""

import asyncio
import gc
import importlib
import os
import pickle
import socket
import sys
import threading
import time
from contextlib import suppress
from typing import Any

import uvloop

from loadgen.load import shared_pickle
from loadgen.load.processes import LENGTH_BYTES, framed
from loadgen.load.worker import Call, WorkerHost

_ORPHAN_DRAIN_S = 0.5  # Triton can crash when a client leaves with requests in flight.


async def _answer(host: WorkerHost, parent: socket.socket, call: Call[Any]) -> None:
    answer = await host.call(call)
    with suppress(OSError):
        parent.sendall(framed(pickle.dumps(answer)))


def _listen(host: WorkerHost, parent: socket.socket, loop: asyncio.AbstractEventLoop) -> None:
    """Runs on a thread of its own, so that the parent's death is noticed however busy the loop is."""
    try:
        with suppress(OSError, EOFError, pickle.UnpicklingError), parent.makefile("rb") as file:
            while size := int.from_bytes(file.read(LENGTH_BYTES)):
                gc.disable()  # Collections would take most of the time that a job of many requests needs to load.
                call = shared_pickle.loads(file.read(size))
                gc.enable()
                asyncio.run_coroutine_threadsafe(_answer(host, parent, call), loop)
        if not host.worker.is_open:
            os._exit(0)
        asyncio.run_coroutine_threadsafe(host.worker.stop(), loop)
        time.sleep(_ORPHAN_DRAIN_S)
    finally:
        os._exit(1)


async def _serve() -> None:
    parent = socket.socket(fileno=sys.stdin.fileno())
    threading.Thread(target=_listen, args=(WorkerHost(), parent, asyncio.get_running_loop()), daemon=True).start()
    await asyncio.Event().wait()


if __name__ == "__main__":
    importlib.import_module(sys.argv[1])
    uvloop.run(_serve())
