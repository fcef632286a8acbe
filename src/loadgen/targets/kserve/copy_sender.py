"""Shared memory whose inputs change: each slot owns a slice, and a request is copied there just before it is sent.

Under --shared-memory-use copy or register that is done for every request, and the outputs are copied out, as an
application must. Both copies lie inside the latency.
"""

import math
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from time import monotonic_ns

from loadgen.errors import Failure
from loadgen.inputs.tensors import item_bytes, split_elements
from loadgen.inputs.workload import Request, Tensor
from loadgen.memory.layout import Slices
from loadgen.memory.regions import attach
from loadgen.targets.base import Job, Reply, Sender, SequenceStep, Sink, TokenUsage, Varying
from loadgen.targets.kserve.request_regions import OwnRegions, Pair, Registrar


@dataclass(frozen=True, kw_only=True)
class CopyingJob(Job):
    """Its replies hold their data, so it has no `output_slices` for anything above the sender to read."""

    copied_outputs: Slices


class StagedSender:
    """A message then depends only on the slot and the shapes, so the sender inside has one for each such pair."""

    _sink: Sink

    def __init__(self, job: Job, slices: Slices, make: Callable[[Job], Sender]) -> None:
        self._varying = Varying(job)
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
        slots = range(job.worker, slices.count, job.workers)
        self._places = [slices.places(slot) for slot in slots]
        self._holds = [-1] * len(slots)  # The request that lies in each slot's slice.
        self._keeps = [False] * len(slots)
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
        self._copying = isinstance(job, CopyingJob)
        outputs = job.copied_outputs if isinstance(job, CopyingJob) else job.output_slices
        self._inner = make(
            replace(job, requests=tuple(placed), input_slices=None, output_slices=outputs, first_variation=None)
        )
        self._output_places = [outputs.places(slot) for slot in slots] if outputs and self._copying else []
        self._tallies: Counter[str] = Counter()
        self._registrar: Registrar | None = None
        if isinstance(slices, OwnRegions) and isinstance(outputs, OwnRegions):
            self._registrar = Registrar(job, slices, outputs, self._tallies)
            self._regions = self._registrar.regions
        else:
            region = attach(slices.region)
            pair = Pair(region, attach(outputs.region) if outputs and self._copying else region)
            self._regions = dict.fromkeys(range(len(slots)), pair)
        self.reading = False

    async def open(self, slots: int, busy: int, sink: Sink) -> Failure | None:
        self._sink = sink
        if self._registrar is not None and (failure := await self._registrar.open(sink)):
            return failure
        return await self._inner.open(slots, busy, self if self._copying else sink)

    def send(self, slot: int, request: int, step: SequenceStep | None) -> None:
        self._keeps[slot] = self.reading
        if self._registrar is None:
            self._send(slot, request, step)
        else:
            self._registrar.start(slot, partial(self._send_now, slot, request, step))

    def _send(self, slot: int, request: int, step: SequenceStep | None) -> None:
        inputs, places, region = self._varying.requests[request].inputs, self._places[slot], self._regions[slot].inputs
        tail, began_ns = self._varying.tail(request), monotonic_ns()
        if self._copying or self._holds[slot] != request:
            self._holds[slot] = request
            for tensor in inputs:
                offset = places[tensor.name].offset
                for chunk in tensor.chunks:
                    region.write(offset, chunk)
                    offset += len(chunk)
        if tail:
            region.write(places[inputs[-1].name].offset + inputs[-1].size - len(tail), tail)
        if self._copying:
            self._tallies["copy_in_ns"] += monotonic_ns() - began_ns
        self._inner.reading = self._copying or self._keeps[slot]  # A reply says how much there is to copy out.
        self._inner.send(slot, slot * self._form_count + self._forms[request], step)

    def _send_now(self, slot: int, request: int, step: SequenceStep | None) -> None:
        self._send(slot, request, step)
        self._inner.flush()

    def flush(self) -> None:
        self._inner.flush()

    def cancel(self, slot: int) -> None:
        if self._registrar is None or self._registrar.cancel(slot):
            self._inner.cancel(slot)

    def tallies(self) -> Counter[str]:
        tallies = self._inner.tallies()
        tallies.update(self._tallies)
        self._tallies.clear()
        return tallies

    async def close(self) -> None:
        await self._inner.close()
        if self._registrar is not None:
            await self._registrar.close()

    # The sink of the sender inside, while copying.

    def response(self, slot: int, at_ns: int, reply: Reply | None) -> None:
        reply = reply and self._copy_out(slot, reply)
        self._sink.response(slot, monotonic_ns(), reply)

    def tokens(self, slot: int, usage: TokenUsage) -> None:
        self._sink.tokens(slot, usage)

    def done(self, slot: int, at_ns: int, outcome: Reply | Failure | None) -> None:
        if callable(outcome):
            outcome = self._copy_out(slot, outcome)
        if self._registrar is None:
            self._sink.done(slot, monotonic_ns(), outcome)
        else:
            self._registrar.finish(slot, outcome)

    def _copy_out(self, slot: int, reply: Reply) -> Reply | None:
        places, region = self._output_places[slot], self._regions[slot].outputs
        try:
            outputs = reply()
        except ValueError:
            return reply  # Whatever reads it says what is wrong.
        began_ns, copies = monotonic_ns(), {}
        for output in outputs:
            if place := places.get(output.name):
                item = item_bytes(output.datatype)
                size = min(place.size, max(0, math.prod(output.shape)) * item) if item else place.size
                copies[output.name] = region.read(place.offset, size)
        self._tallies["copy_out_ns"] += monotonic_ns() - began_ns
        if not self._keeps[slot]:
            return None
        return partial(_filled, outputs, {name: bytes(data) for name, data in copies.items()})


def _filled(outputs: list[Tensor], copies: dict[str, bytes]) -> list[Tensor]:
    return [_with_data(output, copies[output.name]) if output.name in copies else output for output in outputs]


def _with_data(output: Tensor, data: bytes) -> Tensor:
    if output.datatype == "BYTES":
        with suppress(ValueError):
            elements = islice(split_elements(data), max(0, math.prod(output.shape)))
            data = data[: sum(4 + len(element) for element in elements)]
    return replace(output, chunks=(data,))
