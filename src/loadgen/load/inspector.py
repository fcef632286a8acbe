"""Looks inside replies, where something needs that: the signature check, validation data, or an export."""

import math
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice

from loadgen.errors import BAD_REPLY, MISMATCH, Failure
from loadgen.inputs.signature import Signature
from loadgen.inputs.tensors import item_bytes, split_elements
from loadgen.inputs.validation import check_reply, validate
from loadgen.inputs.workload import Tensor
from loadgen.memory.regions import Region, attach
from loadgen.targets.base import Job, Reply


class Inspector:
    def __init__(self, job: Job, signature: Signature) -> None:
        self._job, self._signature = job, signature

    @cached_property
    def _region(self) -> Region | None:
        """Not before it is needed, since a CUDA context takes a second and GPU memory."""
        return attach(self._job.output_slices.region) if self._job.output_slices else None

    def keep(self, slot: int, reply: Reply) -> Reply:
        """A reply that stays valid after the slot's slice of shared memory is written again."""
        if self._region is None:
            return reply
        places = self._job.output_places(slot).items()
        return partial(_fill, reply, {name: self._region.read(at.offset, at.size) for name, at in places if at})

    def look(self, request: int, reply: Reply) -> Failure | None:
        sent, data = self._job.requests[request], self._job.plan.data
        try:
            outputs = reply()
        except ValueError as error:
            return Failure(BAD_REPLY, f"the reply cannot be read: {error}")
        if data.check_reply and (problem := check_reply(self._signature, sent, outputs)):
            return Failure(BAD_REPLY, f"the reply does not match the model's signature: {problem}")
        if sent.expected and (problem := validate(sent, outputs, data.rtol, data.atol)):
            return Failure(MISMATCH, problem)
        return None


def _fill(reply: Reply, memory: dict[str, bytes]) -> list[Tensor]:
    return [_from_slice(output, memory[output.name]) if output.name in memory else output for output in reply()]


def _from_slice(output: Tensor, data: bytes) -> Tensor:
    count = max(0, math.prod(output.shape))
    size = count * (item_bytes(output.datatype) or 0)
    if output.datatype == "BYTES":
        with suppress(ValueError):
            size = sum(4 + len(element) for element in islice(split_elements(data), count))
    return replace(output, chunks=(data[:size],))
