"""Worker processes that stay up for the whole run, and the calls that go to them over a socket pair."""

import asyncio
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from loadgen.errors import LoadgenError
from loadgen.load.cores import usable_cores
from loadgen.load.pool import WorkerLostError, all_answers
from loadgen.load.shelf import Shelf

LENGTH_BYTES = 8


def framed(body: bytes) -> bytes:
    return len(body).to_bytes(LENGTH_BYTES) + body


class _Process:
    def __init__(self, preload: str, shelf: Shelf) -> None:
        self._shelf = shelf
        self._socket, theirs = socket.socketpair()
        # The child inherits the mask. A Ctrl-C goes to the whole group, but only the parent should act on it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGHUP})
        try:
            self.popen = subprocess.Popen(
                [sys.executable, "-P", "-m", "loadgen.load.process", preload],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            theirs.close()
        self._answers: deque[asyncio.Future[Any]] = deque()  # In the order of the calls.

    async def connect(self) -> None:
        reader, self._writer = await asyncio.open_connection(sock=self._socket)
        self._reading = asyncio.create_task(self._read(reader))

    async def _read(self, reader: asyncio.StreamReader) -> None:
        with suppress(asyncio.IncompleteReadError, OSError):
            while True:
                size = int.from_bytes(await reader.readexactly(LENGTH_BYTES))
                error, value = pickle.loads(await reader.readexactly(size))
                answer = self._answers.popleft()
                if not answer.cancelled():
                    answer.set_result(value) if error is None else answer.set_exception(LoadgenError(error))
        for answer in self._answers:
            if not answer.done():
                answer.set_exception(self._lost())

    def _lost(self) -> WorkerLostError:
        with suppress(subprocess.TimeoutExpired):
            self.popen.wait(1)
        code = self.popen.returncode or 0
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"ended with status {code}"
        advice = "\nThe machine may have run out of memory." if code == -signal.SIGKILL else ""
        return WorkerLostError(f"worker process {self.popen.pid} {how}.{advice}")

    async def call(self, method: str, *arguments: object) -> Any:
        if self._reading.done():
            raise self._lost()
        self._answers.append(answer := asyncio.get_running_loop().create_future())
        self._writer.write(framed(self._shelf.dumps((method, arguments))))
        return await answer

    def end(self) -> None:
        self.popen.kill()
        self.popen.wait()
        self._reading.cancel()
        self._writer.close()


class ProcessPool:
    def __init__(self, preload: str) -> None:
        """`preload` is a module that the workers import while the parent is still busy."""
        self._preload = preload
        self._processes: list[_Process] = []
        self._shelf = Shelf()

    @property
    def size(self) -> int:
        return len(self._processes)

    async def room(self) -> range:
        return range(1, usable_cores() + 1)

    async def grow(self, size: int) -> None:
        while self.size < size:
            process = _Process(self._preload, self._shelf)
            await process.connect()
            self._processes.append(process)

    async def call_each(self, method: str, arguments: Sequence[Sequence[object]]) -> list[Any]:
        pairs = zip(self._processes, arguments, strict=True)
        return await all_answers(process.call(method, *each) for process, each in pairs)

    async def close(self) -> None:
        for process in self._processes:
            process.end()
        self._shelf.close()
