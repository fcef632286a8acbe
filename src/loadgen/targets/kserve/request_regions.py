"""--shared-memory-use register: two regions are allocated, registered, unregistered and freed for each request."""

import asyncio
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from time import monotonic_ns
from typing import NamedTuple

from loadgen.errors import CONNECTION, TIMEOUT, Failure, LoadgenError
from loadgen.inputs.workload import Place
from loadgen.memory.layout import Slices, slice_bytes
from loadgen.memory.regions import Region, create
from loadgen.targets.base import Job, Reply, Sink
from loadgen.targets.kserve.control import Control, ControlError
from loadgen.wire.link import REDIAL_PAUSE_S

_NO_MEMORY = "no_memory"
_LETTERS = str.maketrans("0123456789", "abcdefghij")  # A region's name ends in letters.
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.001, 0.1
_CLOSING_S = 2.0


@dataclass(frozen=True)
class OwnRegions(Slices):
    """Each slot's slice is a region of its own. Its name starts with `region`'s and stays, so messages are prebuilt."""

    def name(self, slot: int) -> str:
        return self.region.name + str(slot).translate(_LETTERS)

    def places(self, slot: int) -> dict[str, Place]:
        return {tensor: replace(place, region=self.name(slot)) for tensor, place in super().places(0).items()}


class Pair(NamedTuple):
    inputs: Region
    outputs: Region


async def unregister(control: Control, kind: str, name: str, patience_s: float) -> Failure | None:
    """Triton refuses while a request uses the region: just after its answer, or until an abandoned one ends."""
    pause_s, deadline_ns = _FIRST_PAUSE_S, monotonic_ns() + patience_s * 1e9
    while True:
        try:
            await control.unregister(kind, name)
            return None
        except ControlError as error:
            if error.failure.cause in (CONNECTION, TIMEOUT) or monotonic_ns() > deadline_ns:
                return error.failure
        await asyncio.sleep(pause_s)
        pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)


class Registrar:
    """Wraps each request in its regions' life. A request that is cancelled still gives its regions back."""

    _sink: Sink

    def __init__(self, job: Job, inputs: OwnRegions, outputs: OwnRegions, tallies: Counter[str]) -> None:
        self.regions: dict[int, Pair] = {}  # By slot, while its request is with the server.
        self._job, self._sides, self._tallies = job, (inputs, outputs), tallies
        self._control = Control(job.plan.connection, job.endpoint)
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._answers: dict[int, asyncio.Future[Reply | Failure | None]] = {}  # Of the requests still wanted.

    async def open(self, sink: Sink) -> Failure | None:
        self._sink = sink
        try:
            await self._control.server()  # Connects before the clock starts.
        except ControlError as error:
            return error.failure
        return None

    def start(self, slot: int, send: Callable[[], None]) -> None:
        answer = self._answers[slot] = asyncio.get_running_loop().create_future()
        self._tasks[slot] = asyncio.create_task(self._serve(slot, send, answer, self._tasks.get(slot)))

    def finish(self, slot: int, outcome: Reply | Failure | None) -> None:
        del self.regions[slot]
        self._answers[slot].set_result(outcome)

    def cancel(self, slot: int) -> bool:
        """Says whether the request is with the server."""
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
            await previous  # It holds the names.
        made: list[Region] = []
        outcome: Reply | Failure | None = None
        began_ns = monotonic_ns()
        try:
            try:
                for side in self._sides:
                    if not answer.done():
                        kind, device = side.region.kind, side.region.device
                        made.append(
                            create(kind, side.name(self._job.global_slot(slot)), slice_bytes(side.sizes), device)
                        )
                        await self._control.register(made[-1].handle)
                        made[-1].seal()
            except LoadgenError as error:
                outcome = error.failure if isinstance(error, ControlError) else Failure(_NO_MEMORY, str(error))
            spent_ns = monotonic_ns() - began_ns
            if outcome is None and not answer.done():
                self.regions[slot] = Pair(*made)
                send()
                outcome = await answer
            began_ns = monotonic_ns()
            for region in made:
                patience_s = self._job.plan.connection.timeout_s
                failure = await unregister(self._control, region.handle.kind, region.handle.name, patience_s)
                if failure is not None and not isinstance(outcome, Failure):
                    outcome = failure
        finally:
            for region in made:
                region.close()
        self._tallies["register_ns"] += spent_ns + monotonic_ns() - began_ns
        if isinstance(outcome, Failure) and outcome.cause in (CONNECTION, _NO_MEMORY):
            await asyncio.sleep(REDIAL_PAUSE_S)
        if self._answers.get(slot) is answer:
            del self._answers[slot]
            self._sink.done(slot, monotonic_ns(), outcome)

    async def close(self) -> None:
        """What the server still holds after this is left to `SharedMemory.release`."""
        for slot in list(self._answers):
            self.cancel(slot)
        if tasks := self._tasks.values():
            await asyncio.wait(tasks, timeout=_CLOSING_S)
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        await self._control.close()
