"""The sending half of a target: what a worker is given, and how it hears of each request's end."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from loadgen.errors import Failure
from loadgen.inputs.workload import Place, Request, Tensor
from loadgen.memory.layout import Slices
from loadgen.plan import Endpoint, Plan

# Decodes a reply's outputs when something needs them. Raises ValueError for a broken body.
Reply = Callable[[], list[Tensor]]


class SequenceStep(NamedTuple):
    id: int
    start: bool
    end: bool

    @property
    def parameters(self) -> dict[str, int | bool]:
        return {"sequence_id": self.id, "sequence_start": self.start, "sequence_end": self.end}


@dataclass(frozen=True)
class Job:
    """All that a sender needs, in a form that can go to another process."""

    plan: Plan
    endpoint: Endpoint
    requests: tuple[Request, ...] = field(repr=False)
    outputs: tuple[str, ...]
    decoupled: bool = False
    output_slices: Slices | None = None
    input_slices: Slices | None = None  # Where inputs are copied for each request, in place of lying ready.
    first_variation: int | None = None  # Set when each request's data is to be unique.
    shape_tensors: frozenset[str] = frozenset()
    worker: int = 0
    workers: int = 1

    def global_slot(self, slot: int) -> int:
        """A slot's number among those of all workers."""
        return self.worker + slot * self.workers

    def output_places(self, slot: int) -> dict[str, Place | None]:
        if self.output_slices is None:
            return dict.fromkeys(self.outputs)
        return dict(self.output_slices.places(self.global_slot(slot)))


class TokenUsage(NamedTuple):
    """The tokens of one successful request to a language model."""

    prompt: int | None  # None when the server gave no count, and chunks stand in for the output's.
    output: int  # Of all choices together. 0 for a reply with no tokens.
    asked: int | None  # The request's max_tokens times its n. None if it set none, or the reply cannot be counted.
    per_token_ns: int | None  # The time per token of one choice. None unless two of its tokens came apart in time.
    finished_ns: int  # When the last finish reason came, which is where the latency ends.


class Sink(Protocol):
    """Called on the loop's thread, never from inside `send`. A reply is None unless the sender is `reading`."""

    def response(self, slot: int, at_ns: int, reply: Reply | None) -> None:
        """Each response of a decoupled model, or each chunk that carries a token.

        Of a reply with several choices only one is reported here, so that the gaps are those of one choice.
        """

    def tokens(self, slot: int, usage: TokenUsage) -> None:
        """Just before a language model's successful `done`."""

    def done(self, slot: int, at_ns: int, outcome: Reply | Failure | None) -> None:
        """Exactly once for a request that was not cancelled."""


class Sender(Protocol):
    """Encodes its job's requests when it is made. A slot is one request in flight."""

    reading: bool  # Whether the replies to requests sent from now on are kept.

    async def open(self, slots: int, busy: int, sink: Sink) -> Failure | None:
        """Before each level, while idle. Connects for the first `busy` slots, or says why it cannot."""

    def send(self, slot: int, request: int, step: SequenceStep | None) -> None:
        """Never blocks. What is sent from inside a call to the sink leaves by itself; the rest needs `flush`."""

    def flush(self) -> None: ...

    def cancel(self, slot: int) -> None: ...

    def tallies(self) -> Counter[str]:
        """Sums since the last call, where they are known: send_ns, recv_ns, sent_bytes, received_bytes,
        copy_in_ns, copy_out_ns and register_ns."""

    async def close(self) -> None: ...


def place_parameters(place: Place) -> dict[str, str | int]:
    return {
        "shared_memory_region": place.region,
        "shared_memory_byte_size": place.size,
        "shared_memory_offset": place.offset,
    }
