"""A worker's process: serves a pool's calls from the socket on its standard input, and dies with its parent."""

import asyncio
import importlib
import os
import pickle
import resource
import socket
import sys
import threading
import time
import traceback
from contextlib import suppress
from typing import Any

import uvloop

from loadgen.errors import LoadgenError
from loadgen.load import shelf
from loadgen.load.process_pool import LENGTH_BYTES, framed
from loadgen.load.worker import Worker

_ORPHAN_DRAIN_S = 0.5  # Triton can crash when a client leaves with requests in flight.


def _listen(
    parent: socket.socket, loop: asyncio.AbstractEventLoop, calls: "asyncio.Queue[Any]", worker: Worker
) -> None:
    """On a thread of its own, so that the parent's death is noticed however busy the loop is."""
    with suppress(OSError, EOFError, pickle.UnpicklingError), parent.makefile("rb") as file:
        while size := int.from_bytes(file.read(LENGTH_BYTES)):
            loop.call_soon_threadsafe(calls.put_nowait, shelf.loads(file.read(size)))
    asyncio.run_coroutine_threadsafe(worker.stop(), loop)
    time.sleep(_ORPHAN_DRAIN_S)
    os._exit(1)


def _describe(error: BaseException) -> str:
    if isinstance(error, LoadgenError):
        return str(error)
    place = traceback.extract_tb(error.__traceback__)[-1:]
    return f"a worker failed: {error!r}" + "".join(f" in {frame.name}, line {frame.lineno}" for frame in place)


async def _serve(parent: socket.socket) -> None:
    loop, worker = asyncio.get_running_loop(), Worker()
    calls: asyncio.Queue[Any] = asyncio.Queue()
    faults: list[str] = []  # An exception in a callback loses a request, so no figure after it can be trusted.
    loop.set_exception_handler(lambda _, context: faults.append(_describe(context.get("exception") or RuntimeError())))
    threading.Thread(target=_listen, args=(parent, loop, calls, worker), daemon=True).start()
    while True:
        method, arguments = await calls.get()
        value = None
        try:
            value = await getattr(worker, method)(*arguments)
        except Exception as error:
            faults.append(_describe(error))
        with suppress(OSError):
            parent.sendall(framed(pickle.dumps((faults[0] if faults else None, value))))
        faults.clear()


def main() -> None:
    importlib.import_module(sys.argv[1])
    with suppress(ValueError, OSError):  # HTTP takes a descriptor for each request in flight.
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    uvloop.run(_serve(socket.socket(fileno=sys.stdin.fileno())))


if __name__ == "__main__":
    main()
