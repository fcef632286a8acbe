"""A target's workers: where they run, how many there are, and what each is told."""

import math
import os
import tempfile
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from loadgen.errors import LoadgenError
from loadgen.inputs.vary import first_number
from loadgen.load.pool import LocalPool, Pool
from loadgen.load.process_pool import ProcessPool
from loadgen.load.worker import Brief
from loadgen.plan import Plan
from loadgen.targets import traits_of, worker_module


class Crew:
    """Every endpoint has as many workers as every other."""

    def __init__(self, plan: Plan, stack: AsyncExitStack) -> None:
        self._plan, self._stack = plan, stack
        self._endpoints = plan.connection.endpoints
        self.spools: list[BinaryIO] = []
        self.pool = _make_pool(plan)
        stack.push_async_callback(self.pool.close)

    async def start(self) -> None:
        load, step = self._plan.load, len(self._endpoints)
        room = await self.pool.room()
        self._room = room[-1] // step * step
        await self.pool.grow(max(1, math.ceil((load.workers or room.start) / step)) * step)

    def can_grow(self, slots: int) -> bool:
        return self._plan.load.workers is None and self.pool.size < min(self._room, slots)

    async def grow(self) -> None:
        await self.pool.grow(min(2 * self.pool.size, self._room))
        await self._open()

    async def brief(self, brief: Brief, spool_folder: Path | None) -> None:
        self._brief, self._spool_folder = brief, spool_folder
        await self._open()

    async def _open(self) -> None:
        job, size = self._brief.job, self.pool.size
        if job.first_variation is not None:
            job = replace(job, first_variation=first_number())
        briefs = []
        for worker in range(size):
            share = replace(job, endpoint=self._endpoints[worker % len(self._endpoints)], worker=worker, workers=size)
            briefs.append([replace(self._brief, job=share, spool=self._spool(worker))])
        try:
            await self.pool.call_each("open", briefs)
        finally:
            for (brief,) in briefs:
                if brief.spool is not None:
                    brief.spool.unlink()  # Both ends have it open, and a killed run leaves nothing.

    def _spool(self, worker: int) -> Path | None:
        if self._spool_folder is None:
            return None
        try:
            descriptor, name = tempfile.mkstemp(prefix=".loadgen-", dir=self._spool_folder)
        except OSError as error:
            raise LoadgenError(f"cannot write in {self._spool_folder}: {error.strerror}.") from None
        self.spools[worker : worker + 1] = [self._stack.enter_context(os.fdopen(descriptor, "r+b"))]
        return Path(name)


def _make_pool(plan: Plan) -> Pool:
    if traits_of(plan).in_process:
        return LocalPool()
    if plan.load.ray_address is not None:
        from loadgen.load.ray_pool import RayPool

        return RayPool(plan.load.ray_address, plan.connection.timeout_s)
    return ProcessPool(worker_module(plan))
