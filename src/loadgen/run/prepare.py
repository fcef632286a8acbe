"""Gets a model ready to be measured: describes it, builds its requests, tries one, and briefs the workers."""

import asyncio
import random
import time
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path

from loadgen.errors import TIMEOUT, LoadgenError
from loadgen.inputs.intervals import read_intervals
from loadgen.inputs.vary import first_number
from loadgen.inputs.workload import Tensor
from loadgen.load.worker import Brief
from loadgen.memory.regions import free_bytes
from loadgen.plan import Plan, TensorFormat
from loadgen.result import Model
from loadgen.run.crew import Crew
from loadgen.run.probe import Answer, RefusedError, probe
from loadgen.run.snapshots import Marks
from loadgen.targets.base import Job
from loadgen.targets.kserve.checks import check_fit
from loadgen.targets.kserve.counters import CounterReader
from loadgen.targets.kserve.discovery import describe_model
from loadgen.targets.kserve.shared_memory import SharedMemory, output_sizes
from loadgen.targets.services import describe_service

_END_ID = 2**31  # Some models keep a correlation id in 32 bits.
_OWN_IDS = 2**28


class PreparedModel:
    """`describe` sends no request, `start` sends one, and the stack undoes both."""

    def __init__(self, plan: Plan, stack: AsyncExitStack, warn: Callable[[str], None]) -> None:
        self.plan, self._stack, self._warn = plan, stack, warn
        self.checked = False  # Whether a reply has been held against the signature.
        self.backlog_s = 0.0  # The work that an overloaded level left in the server's queue.

    async def describe(self) -> None:
        plan, connection = self.plan, self.plan.connection
        if plan.transport.shared_memory != "none":
            free_bytes(plan.transport.shared_memory, plan.transport.cuda_device)
        self.gaps_ns = read_intervals(plan.load.intervals_file) if plan.load.intervals_file else ()
        self.crew = Crew(plan, self._stack)
        await self.crew.start()

        described = await describe_service(plan, self._stack)
        self.server, self.workload, self._controls = described.server, described.workload, described.controls
        self.signature = signature = described.model.signature
        for warning in self.workload.warnings:
            self._warn(warning)
        if self._controls:
            check_fit(plan, signature, self.workload, self._warn)

        extensions = self.server.get("extensions") or ()
        if (
            plan.transport.shared_memory != "none"
            and signature.max_batch_size is None
            and "system_shared_memory" not in extensions
        ):
            raise LoadgenError("this server has no shared memory.\nLeave out --shared-memory.")
        self._binary = (
            connection.protocol == "grpc" or "binary_tensor_data" in extensions or plan.service.kind != "triton"
        )
        helpers = [await describe_model(self._controls[0], *named) for named in plan.measurement.composing_models]
        self.counters = CounterReader(self._controls, described.model, helpers) if "statistics" in extensions else None
        self.model = Model(
            name=plan.model,
            version=plan.version,
            platform=signature.platform,
            max_batch_size=signature.max_batch_size,
            scheduler=signature.scheduler,
            sequences=signature.sequences,
            decoupled=signature.decoupled,
            response_cache=signature.response_cache,
            instances=signature.instances,
            max_queue_delay_us=signature.max_queue_delay_us,
            preferred_batch_sizes=signature.preferred_batch_sizes,
            statistics=self.counters is not None,
            inputs={tensor.name: str(tensor) for tensor in self.workload.requests[0].inputs},
            data_streams=None if self.workload.steps is None else len(self.workload.streams),
            data_steps=self.workload.steps,
        )
        self._sequence_ids = self._pick_ids()
        if self._binary:
            self._settle_formats("binary")

    @property
    def most_slots(self) -> int:
        load = self.plan.load
        if load.mode in ("concurrency", "periodic"):
            return int(max(load.start, load.max_in_flight if load.end is None else load.end))
        return self.plan.sequences.count if self.signature.sequences else load.max_in_flight

    def _pick_ids(self) -> range:
        settings = self.plan.sequences
        first = settings.first_id or random.SystemRandom().randrange(1 << 20, _END_ID - _OWN_IDS)
        ids = range(first, settings.end_id or (2**63 if settings.first_id else first + _OWN_IDS))
        if self.signature.sequences and len(ids) < self.most_slots:
            raise LoadgenError(
                f"--sequence-id-range holds {len(ids)} ids (its end is excluded), but {self.most_slots} sequences "
                "are live at once.\nWiden the range, or leave it out."
            )
        return ids

    def _settle_formats(self, default: TensorFormat) -> None:
        self.plan = _with_formats(self.plan, default)

    async def start(self, spool_folder: Path | None) -> None:
        """Raises RefusedError when no request gets through."""
        plan, signature = self.plan, self.signature
        if plan.trace:
            for control in self._controls:
                await control.trace(plan.trace)
        job = Job(
            plan,
            plan.connection.endpoints[0],
            self.workload.requests,
            tuple(spec.name for spec in signature.outputs if signature.max_batch_size is not None),
            signature.decoupled,
            first_variation=first_number() if plan.data.vary else None,
            shape_tensors=frozenset(spec.name for spec in signature.inputs if spec.is_shape_tensor),
        )
        if not self._binary:
            job = await self._find_formats(job)
        if plan.transport.shared_memory != "none":
            sizes = output_sizes(plan, signature) or output_sizes(plan, signature, await self._size_outputs(job)) or {}
            memory = SharedMemory(plan.transport.shared_memory, plan.transport.cuda_device, self._controls, self._warn)
            self._stack.push_async_callback(memory.release)
            job = await memory.place(job, sizes, self.most_slots)
        if not self.checked and not self._counted:
            await self._probe(job)
        self._job = job
        await self.crew.brief(Brief(job, signature, self.workload.streams, self._sequence_ids), spool_folder)

    async def outwait_backlog(self) -> None:
        """Queues serve in order, so they are empty once a new request is answered."""
        deadline_s, self.backlog_s = time.monotonic() + 2 * self.backlog_s, 0.0
        for endpoint in self.plan.connection.endpoints:
            while time.monotonic() < deadline_s:
                try:
                    await probe(replace(self._job, endpoint=endpoint), self.signature, self._sequence_ids[-1])
                    break
                except RefusedError as error:
                    if error.last.cause != TIMEOUT:
                        break

    def can_grow(self, slots: int) -> bool:
        """Whether a level may be measured again with more workers. One that is counted never is."""
        return not self._counted and self.crew.can_grow(slots)

    @property
    def _counted(self) -> bool:
        """The user counts the requests, so none may be added without need."""
        return self.plan.measurement.rule == "count"

    async def _probe(self, job: Job) -> Answer:
        variation = None if job.first_variation is None else first_number()
        marks = Marks(self.counters, lambda *_: None)  # Any trouble with the counters shows again at the first level.
        before = await marks.at_rest()
        answer = await probe(replace(job, first_variation=variation), self.signature, self._sequence_ids[-1])
        # Triton counts late, and a request of another client that ours waited for could pass for it.
        await asyncio.sleep(min(0.1, answer.latency_us / 1e7))
        server = await marks.figures(before, await marks.at_rest(before, 1), range(1, 1), 0)
        queue_us = server.queue_us if server and not server.doubt else None
        self.model = replace(self.model, first_request_us=answer.latency_us, first_request_queue_us=queue_us)
        self.checked = True
        return answer

    async def _size_outputs(self, job: Job) -> list[Tensor]:
        if self._counted:
            self._warn("one more request is sent first, to size the outputs. --output-shared-memory-size spares it.")
        binary = replace(job.plan.transport, input_format="binary", output_format="binary")
        return (await self._probe(replace(job, plan=replace(job.plan, transport=binary)))).outputs

    async def _find_formats(self, job: Job) -> Job:
        """Some servers take binary tensors without saying so, so they are tried first."""
        asked = self.plan
        if asked.transport.input_format and asked.transport.output_format:
            return job
        if self._counted:
            self._warn(
                "a request or two are sent first, to find the tensor format. The --*-tensor-format flags spare them."
            )
        try:
            await self._probe(replace(job, plan=_with_formats(asked, "binary")))
            self._settle_formats("binary")
        except RefusedError:
            self._settle_formats("json")
            await self._probe(replace(job, plan=self.plan))
            self._warn("the server takes no binary tensors over HTTP, so they are sent as JSON")
        return replace(job, plan=self.plan)


def _with_formats(plan: Plan, default: TensorFormat) -> Plan:
    """Fills in the tensor formats that the user left open. They matter only over HTTP."""
    transport = plan.transport
    if plan.connection.protocol != "http" or plan.service.kind != "triton":
        return plan
    inputs, outputs = transport.input_format or default, transport.output_format or default
    return replace(plan, transport=replace(transport, input_format=inputs, output_format=outputs))
