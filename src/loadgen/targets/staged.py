"""Shared memory whose inputs change: each slot owns a slice, and a request is copied there just before it is sent."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from loadgen.errors import Failure
from loadgen.inputs.workload import Request
from loadgen.memory.layout import Slices
from loadgen.memory.regions import attach
from loadgen.targets.sending import Job, Sender, SequenceStep, Sink
from loadgen.targets.varying import Varying


class StagedSender:
    """A message then depends only on the slot and the shapes, so the sender inside has one for each such pair."""

    def __init__(self, job: Job, slices: Slices, make: Callable[[Job], Sender]) -> None:
        self._varying, self._region = Varying(job), attach(slices.region)
        forms: dict[object, int] = {}
        examples: list[Request] = []
        self._forms: list[int] = []
        for request in self._varying.requests:
            key = tuple((tensor.name, tensor.shape, tensor.size) for tensor in request.inputs)
            if key not in forms:
                forms[key] = len(examples)
                examples.append(request)
            self._forms.append(forms[key])
        self._form_count = len(examples)
        self._places = [slices.places(slot) for slot in range(job.worker, slices.count, job.workers)]
        self._holds = [-1] * len(self._places)  # The request that lies in each slot's slice.
        placed = [
            Request(
                tuple(
                    replace(tensor, chunks=(), place=replace(places[tensor.name], size=tensor.size))
                    for tensor in example.inputs
                )
            )
            for places in self._places
            for example in examples
        ]
        self._inner = make(replace(job, requests=tuple(placed), input_slices=None, first_variation=None))
        self.reading = False

    async def open(self, slots: int, busy: int, sink: Sink) -> Failure | None:
        return await self._inner.open(slots, busy, sink)

    def send(self, slot: int, request: int, step: SequenceStep | None) -> None:
        inputs, places = self._varying.requests[request].inputs, self._places[slot]
        if self._holds[slot] != request:
            self._holds[slot] = request
            for tensor in inputs:
                self._region.write(places[tensor.name].offset, tensor.data)
        tail = self._varying.tail(request)
        self._region.write(places[inputs[-1].name].offset + inputs[-1].size - len(tail), tail)
        self._inner.reading = self.reading
        self._inner.send(slot, slot * self._form_count + self._forms[request], step)

    def flush(self) -> None:
        self._inner.flush()

    def cancel(self, slot: int) -> None:
        self._inner.cancel(slot)

    def tallies(self) -> Counter[str]:
        return self._inner.tallies()

    async def close(self) -> None:
        await self._inner.close()
