"""The same workers as Ray actors. Ray starts, places and watches them; only summaries come back."""

import asyncio
import logging
import os
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from loadgen.errors import LoadgenError
from loadgen.load.host import Answer, Host
from loadgen.load.pool import WorkerLostError, all_answers
from loadgen.version import __version__

_JOIN_S = 20.0
_START_S = 120.0  # For an actor's process, and for encoding its requests.


class _Actor:
    _host: Host | None = None

    async def version(self) -> str:
        from loadgen.version import __version__ as installed

        return installed

    async def call(self, method: str, arguments: Sequence[object]) -> Answer:
        self._host = self._host or Host()
        # Another machine's clock means nothing here, so a schedule starts when its call arrives.
        return await self._host.call(method, [time.monotonic_ns()] if method == "start" else arguments)


class RayPool:
    def __init__(self, address: str, timeout_s: float) -> None:
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        try:
            import ray
        except ImportError:
            raise LoadgenError("--ray-address needs Ray.\nRun `pip install ray`, on every node.") from None
        self._ray: Any = ray
        self._address, self._timeout_s = address, timeout_s
        self._actors: list[Any] = []
        self._lost: dict[int, str] = {}
        self._joined = False

    @property
    def size(self) -> int:
        return len(self._actors)

    async def room(self) -> range:
        """From one worker for each node that has a core, up to all free cores."""
        if not self._ray.is_initialized():
            await self._join()
        nodes = [node for node in self._ray.nodes() if node["Alive"] and node["Resources"].get("CPU", 0) >= 1]
        self._cores = int(self._ray.available_resources().get("CPU", 0))
        return range(min(len(nodes), self._cores), self._cores + 1)

    async def _join(self) -> None:
        joined: Future[None] = Future()

        def join() -> None:
            try:
                self._ray.init(self._address, logging_level=logging.CRITICAL, log_to_driver=False)
                joined.set_result(None)
            except Exception as error:
                joined.set_exception(error)

        threading.Thread(target=join, daemon=True).start()  # Ray would try for minutes, and cannot be interrupted.
        try:
            await asyncio.wait_for(asyncio.shield(asyncio.wrap_future(joined)), min(_JOIN_S, self._timeout_s))
        except Exception as error:
            raise LoadgenError(
                f"cannot join a Ray cluster at {self._address}: {str(error) or 'no answer'}\n"
                "Run loadgen on one of its nodes, with the address that `ray start --head` printed."
            ) from None
        self._joined = True

    async def grow(self, size: int) -> None:
        if size > self._cores:
            raise LoadgenError(f"{size} workers need a core each, and the Ray cluster has {self._cores} free.")
        actor = self._ray.remote(num_cpus=1, scheduling_strategy="SPREAD")(_Actor)
        self._actors += [actor.remote() for _ in range(self.size, size)]
        calls = (self._await(number, each.version.remote(), _START_S) for number, each in enumerate(self._actors))
        try:
            versions = set(await all_answers(calls))
        except WorkerLostError as error:
            raise LoadgenError(f"{error}\nIs loadgen installed on every node?") from None
        if versions != {__version__}:
            raise LoadgenError(f"this is loadgen {__version__}, but the nodes have {', '.join(sorted(versions))}.")

    async def call_each(self, method: str, arguments: Sequence[Sequence[object]]) -> list[Any]:
        return await all_answers(self._call(number, method, each) for number, each in enumerate(arguments))

    async def _call(self, number: int, method: str, arguments: Sequence[object]) -> Any:
        limit_s = self._timeout_s + (_START_S if method in ("open", "prepare") else 1)
        error, value = await self._await(number, self._actors[number].call.remote(method, arguments), limit_s)
        if error is not None:
            raise LoadgenError(error)
        return value

    async def _await(self, number: int, answer: Any, limit_s: float) -> Any:
        if number not in self._lost:
            try:
                return await asyncio.wait_for(asyncio.wrap_future(answer.future()), limit_s)
            except TimeoutError:
                self._lost[number] = f"it has not answered for {limit_s:g} s"
            except self._ray.exceptions.RayError as error:
                self._lost[number] = str(error).strip().splitlines()[-1]
        raise WorkerLostError(f"Ray worker {number + 1} of {self.size}, or its node, was lost: {self._lost[number]}")

    async def close(self) -> None:
        for actor in self._actors:
            self._ray.kill(actor)
        if self._joined:
            self._ray.shutdown()
