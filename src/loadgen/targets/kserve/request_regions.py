"""--shared-memory-use register: two regions are allocated, registered, unregistered and freed for each request."""

import asyncio
import secrets
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic_ns
from typing import NamedTuple

from loadgen.errors import CONNECTION, Failure, LoadgenError
from loadgen.inputs.workload import Place
from loadgen.memory.layout import Slices, slice_bytes
from loadgen.memory.regions import Region
from loadgen.targets.base import Job, Reply, Sink
from loadgen.targets.kserve.control import Control
from loadgen.targets.kserve.region_registry import RegionRegistry, RegistrationError
from loadgen.wire.link import REDIAL_PAUSE_S

_NO_MEMORY = "no_memory"
_LETTERS = str.maketrans("0123456789", "ghijklmnop")  # A region's name ends in letters.
_CLOSING_S = 2.0


@dataclass(frozen=True)
class RequestSlices(Slices):
    """Each request's slice is a new region, whose name starts with that of `region`."""

    server_device: int

    def new_name(self) -> str:
        return self.region.name + secrets.token_hex(8).translate(_LETTERS)

    def places(self, slot: int) -> dict[str, Place]:
        """Their offsets and sizes are those in each request's own region."""
        return super().places(0)


class RegionPair(NamedTuple):
    inputs: Region
    outputs: Region


class RequestRegions:
    """Registers a request's regions before it is sent, and releases them after its reply or its cancellation."""

    _sink: Sink

    def __init__(self, job: Job, inputs: RequestSlices, outputs: RequestSlices, tallies: Counter[str]) -> None:
        self.regions: dict[int, RegionPair] = {}  # By slot, while its request is with the server.
        self._job, self._sides, self._tallies = job, (inputs, outputs), tallies
        self._control = Control(job.plan.connection, job.endpoint)
        self._registry = RegionRegistry(inputs.region.kind, inputs.region.device, [self._control], inputs.server_device)
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._answers: dict[int, asyncio.Future[Reply | Failure | None]] = {}  # Of the requests still wanted.

    async def open(self, sink: Sink) -> Failure | None:
        """Takes one region through its life, so that no timed request makes the connection or the CUDA context."""
        self._sink = sink
        try:
            region = await self._registry.create(self._sides[0].new_name(), 1)
        except LoadgenError as error:
            return _failure_of(error)
        region.write(0, region.read(0, 1))
        return await self._registry.release([region])

    def start(self, slot: int, send: Callable[[], None]) -> None:
        """Calls `send` once the slot's regions are registered."""
        answer = self._answers[slot] = asyncio.get_running_loop().create_future()
        self._tasks[slot] = asyncio.create_task(self._serve(slot, send, answer, self._tasks.get(slot)))

    def finish(self, slot: int, outcome: Reply | Failure | None) -> None:
        """The sink hears the outcome once the slot's regions are released."""
        del self.regions[slot]
        self._answers[slot].set_result(outcome)

    def cancel(self, slot: int) -> bool:
        """Says whether the slot's request is with the server."""
        answer = self._answers.pop(slot, None)
        if answer is not None and not answer.done():
            answer.set_result(None)
        return self.regions.pop(slot, None) is not None

    async def _serve(
        self,
        slot: int,
        send: Callable[[], None],
        answer: "asyncio.Future[Reply | Failure | None]",
        previous: "asyncio.Task[None] | None",
    ) -> None:
        if previous is not None:
            await previous  # A slot holds one pair of regions at a time, even after a request that was cancelled.
        made: list[Region] = []
        outcome: Reply | Failure | None = None
        began_ns = monotonic_ns()
        try:
            for side in self._sides:
                if not answer.done():
                    made.append(await self._registry.create(side.new_name(), slice_bytes(side.sizes)))
        except LoadgenError as error:
            outcome = _failure_of(error)
        spent_ns = monotonic_ns() - began_ns
        if outcome is None and not answer.done():
            self.regions[slot] = RegionPair(*made)
            send()
            outcome = await answer
        began_ns = monotonic_ns()
        failure = await self._registry.release(made, self._job.plan.connection.timeout_s)
        if failure is not None and not isinstance(outcome, Failure):
            outcome = failure
        self._tallies["register_ns"] += spent_ns + monotonic_ns() - began_ns
        if isinstance(outcome, Failure) and outcome.cause in (CONNECTION, _NO_MEMORY):
            await asyncio.sleep(REDIAL_PAUSE_S)
        if self._answers.get(slot) is answer:
            del self._answers[slot]
            self._sink.done(slot, monotonic_ns(), outcome)

    async def close(self) -> None:
        """The parent process unregisters, and warns of, whatever the server still holds after this."""
        for slot in list(self._answers):
            self.cancel(slot)
        with suppress(TimeoutError):
            async with asyncio.timeout(_CLOSING_S):
                await asyncio.gather(*self._tasks.values(), return_exceptions=True)
                await self._registry.close(lambda *_: None)
        await self._control.close()


def _failure_of(error: LoadgenError) -> Failure:
    return error.failure if isinstance(error, RegistrationError) else Failure(_NO_MEMORY, str(error))
