"""Workers as processes on this machine, which stay up for the whole run and take calls over a socket pair."""

import asyncio
import math
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from loadgen.load.pool import WorkerHandle, WorkerLostError
from loadgen.load.shared_pickle import SharedPickler
from loadgen.load.worker import Answer, Call, T

LENGTH_BYTES = 8
_EXIT_S = 2.0


def framed(body: bytes) -> bytes:
    return len(body).to_bytes(LENGTH_BYTES) + body


class _Process:
    def __init__(self, preload: str, pickler: SharedPickler, counter: int | None) -> None:
        self._pickler = pickler
        self._socket, theirs = socket.socketpair()
        # The child inherits the mask. A Ctrl-C or a hang-up goes to the whole group, but only the parent acts on it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGHUP})
        try:
            self._popen = subprocess.Popen(
                [sys.executable, "-P", "-m", "loadgen.load.worker_main", preload],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
                pass_fds=() if counter is None else (counter,),
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            theirs.close()
        self.name = f"worker process {self._popen.pid}"
        self._answers: deque[asyncio.Future[Any]] = deque()  # In the order of the calls.

    async def connect(self) -> None:
        reader, self._writer = await asyncio.open_connection(sock=self._socket)
        self._reading = asyncio.create_task(self._read(reader))

    async def _read(self, reader: asyncio.StreamReader) -> None:
        with suppress(asyncio.IncompleteReadError, OSError):
            while True:
                size = int.from_bytes(await reader.readexactly(LENGTH_BYTES))
                answer = pickle.loads(await reader.readexactly(size))
                if not (waiting := self._answers.popleft()).cancelled():
                    waiting.set_result(answer)
        for waiting in self._answers:
            if not waiting.done():
                waiting.set_exception(self._lost())

    def _lost(self) -> WorkerLostError:
        with suppress(subprocess.TimeoutExpired):
            self._popen.wait(1)
        code = self._popen.returncode or 0
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"ended with status {code}"
        advice = "\nThe machine may have run out of memory." if code == -signal.SIGKILL else ""
        return WorkerLostError(f"{self.name} {how}.{advice}")

    async def call(self, call: Call[T]) -> Answer[T]:
        if self._reading.done():
            raise self._lost()
        waiting: asyncio.Future[Answer[T]] = asyncio.get_running_loop().create_future()
        self._answers.append(waiting)
        self._writer.write(framed(self._pickler.dumps(call)))
        return await waiting

    async def end(self, closed: bool) -> None:
        self._reading.cancel()
        if closed:
            with suppress(OSError, RuntimeError, subprocess.TimeoutExpired):
                self._writer.write_eof()  # A worker exits at the end of its input.
                await asyncio.sleep(0)
                self._popen.wait(_EXIT_S)
        self._popen.kill()
        self._popen.wait()
        self._writer.close()


class ProcessLauncher:
    same_machine = True

    def __init__(self, preload: str) -> None:
        """`preload` is a module that the workers import while the parent is still busy."""
        self._preload, self._pickler = preload, SharedPickler()

    async def room(self) -> range:
        return range(1, usable_cores() + 1)

    async def launch(self, count: int, counter: int | None) -> list[WorkerHandle]:
        processes = [_Process(self._preload, self._pickler, counter) for _ in range(count)]
        for process in processes:
            await process.connect()
        return list(processes)

    async def close(self) -> None:
        self._pickler.close()


def usable_cores(cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """How many cores this process may use: the least of its affinity and its cgroups' CPU quotas."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, math.floor(min([cores, *_quotas(cgroups, membership)])))


def _quotas(cgroups: Path, membership: Path) -> Iterator[float]:
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        # Version 2 has one tree and one file. Version 1 has a tree for each controller, and -1 for no quota.
        root, files = (
            (cgroups / "cpu", ("cpu.cfs_quota_us", "cpu.cfs_period_us")) if controllers else (cgroups, ("cpu.max",))
        )
        if controllers and "cpu" not in controllers.split(","):
            continue
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            with suppress(OSError, ValueError):
                quota, period = map(int, " ".join((root / folder / name).read_text() for name in files).split())
                if quota > 0:
                    yield quota / period
