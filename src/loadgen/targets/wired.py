"""What our own senders share: a wire, and its timers."""

from collections import Counter

from loadgen.targets.base import Job, Sink
from loadgen.targets.tls import address
from loadgen.wire.link import Wire


class WiredSender:
    sink: Sink

    def __init__(self, job: Job) -> None:
        self.job = job
        self.reading = False
        self.wire = Wire(address(job.plan.connection, job.endpoint), job.plan.connection.timeout_s)

    def flush(self) -> None:
        self.wire.flush()

    def tallies(self) -> Counter[str]:
        wire = self.wire
        tallies = Counter(send_ns=wire.send_ns, recv_ns=wire.recv_ns)
        tallies.update(sent_bytes=wire.sent_bytes, received_bytes=wire.received_bytes)
        wire.send_ns = wire.recv_ns = wire.sent_bytes = wire.received_bytes = 0
        return tallies

    async def close(self) -> None:
        self.wire.close()
