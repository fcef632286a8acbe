"""The same workers as Ray actors. Ray starts, places and watches them."""

import asyncio
import logging
import os
import threading
from concurrent.futures import Future
from typing import Any

from loadgen.errors import LoadgenError
from loadgen.load.pool import SET_UP_S, WorkerHandle, WorkerLostError
from loadgen.load.worker import Answer, Call, T, WorkerHost
from loadgen.version import __version__

_JOIN_S = 20.0


class _Actor:
    _host: WorkerHost | None = None

    async def version(self) -> str:
        from loadgen.version import __version__ as installed

        return installed

    async def call(self, call: Call[Any]) -> Answer[Any]:
        self._host = self._host or WorkerHost()
        return await self._host.call(call)


class _ActorHandle:
    def __init__(self, ray: Any, actor: Any, place: int) -> None:
        self._ray, self.actor, self.name = ray, actor, f"Ray worker {place + 1}, or its node,"

    async def call(self, call: Call[T]) -> Answer[T]:
        answer: Answer[T] = await self.result(self.actor.call.remote(call))
        return answer

    async def result(self, reference: Any) -> Any:
        try:
            return await asyncio.wrap_future(reference.future())
        except self._ray.exceptions.RayError as error:
            raise WorkerLostError(f"{self.name} was lost: {str(error).strip().splitlines()[-1]}") from None

    async def end(self, closed: bool) -> None:
        self._ray.kill(self.actor)


class RayLauncher:
    same_machine = False

    def __init__(self, address: str, timeout_s: float) -> None:
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        try:
            import ray
        except ImportError:
            raise LoadgenError("--ray-address needs Ray.\nRun `pip install ray`, on every node.") from None
        self._ray: Any = ray
        self._address, self._timeout_s = address, timeout_s
        self._handles: list[_ActorHandle] = []
        self._joined = False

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

    async def launch(self, count: int, counter: int | None) -> list[WorkerHandle]:
        if (size := len(self._handles) + count) > self._cores:
            raise LoadgenError(f"{size} workers need a core each, and the Ray cluster has {self._cores} free.")
        actor = self._ray.remote(num_cpus=1, scheduling_strategy="SPREAD")(_Actor)
        new = [_ActorHandle(self._ray, actor.remote(), place) for place in range(size - count, size)]
        self._handles += new
        try:
            async with asyncio.timeout(SET_UP_S):
                versions = set(await asyncio.gather(*(each.result(each.actor.version.remote()) for each in new)))
        except (WorkerLostError, TimeoutError) as error:
            problem = str(error) or f"a Ray worker did not start within {SET_UP_S:g} s"
            raise LoadgenError(f"{problem}\nIs loadgen installed on every node?") from None
        if versions != {__version__}:
            raise LoadgenError(f"this is loadgen {__version__}, but the nodes have {', '.join(sorted(versions))}.")
        return list(new)

    async def close(self) -> None:
        for handle in self._handles:
            self._ray.kill(handle.actor)
        if self._joined:
            self._ray.shutdown()
