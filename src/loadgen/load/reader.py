"""Gathers the replies that a loop keeps, and passes them to the inspector and the spool."""

from typing import BinaryIO

from loadgen.errors import BAD_REPLY, Failure
from loadgen.load.feeds import Send
from loadgen.load.inspector import Inspector
from loadgen.load.spool import Row, write_row
from loadgen.targets.base import Reply, Sender


class Reader:
    def __init__(
        self, sender: Sender, inspector: Inspector, *, validates: bool, checks_first: bool, spool: BinaryIO | None
    ) -> None:
        self.pending: dict[int, list[tuple[int, Reply]]] = {}  # The responses of requests that have not ended.
        self.broken: Failure | None = None  # The first reply did not pass, so measuring would be pointless.
        self._sender, self._inspector, self._spool = sender, inspector, spool
        self._validates, self._checks_first = validates, checks_first
        self._switch()

    def _switch(self) -> None:
        self._sender.reading = self._validates or self._checks_first or self._spool is not None

    def add(self, slot: int, at_ns: int, reply: Reply) -> None:
        self.pending.setdefault(slot, []).append((at_ns, self._inspector.keep(slot, reply)))

    def finish(
        self, slot: int, send: Send, sent_ns: int, at_ns: int, outcome: Reply | Failure | None
    ) -> Failure | None:
        if callable(outcome):
            self.add(slot, at_ns, outcome)
        responses = self.pending.pop(slot, [])
        if isinstance(outcome, Failure):
            return outcome
        request, step = send
        if self._validates or (responses and self._checks_first):
            failure = self._inspector.look(request, responses[0][1] if responses else list)
            if self._checks_first:
                self._checks_first = False
                self._switch()
                self.broken = failure if failure and failure.cause == BAD_REPLY else None
            if failure is not None:
                return failure
        if self._spool is not None:
            write_row(self._spool, Row(request, step.id if step else None, sent_ns, responses))
        return None
