"""A job's requests as an encoder wants them under --vary-inputs: a part that stays, and a tail for each send."""

from itertools import count

from loadgen.inputs.vary import Variation
from loadgen.inputs.workload import Request
from loadgen.targets.base import Job
from loadgen.wire.framing import Buffer


class Varying:
    def __init__(self, job: Job) -> None:
        self.active = job.first_variation is not None
        self.variations = [Variation(request, job.shape_tensors) for request in job.requests] if self.active else []
        self.requests: list[Request] = [each.request for each in self.variations] or list(job.requests)
        self.numbers = count((job.first_variation or 0) + job.worker, job.workers)

    def tail(self, request: int) -> bytes:
        return self.variations[request].tail(next(self.numbers)) if self.active else b""

    def tail_size(self, request: int) -> int:
        return self.variations[request].size if self.active else 0


def without_tail(parts: list[Buffer], size: int) -> list[Buffer]:
    parts = list(parts)
    while size:
        last = memoryview(parts.pop())
        if len(last) > size:
            return [*parts, last[:-size]]
        size -= len(last)
    return parts
