"""What our own senders share: a wire, and its timers."""

from loadgen.targets.sending import Job, Sink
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

    def timers_ns(self) -> tuple[int, int]:
        timers = self.wire.send_ns, self.wire.recv_ns
        self.wire.send_ns = self.wire.recv_ns = 0
        return timers

    async def close(self) -> None:
        self.wire.close()
