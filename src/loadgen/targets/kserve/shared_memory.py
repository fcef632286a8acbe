"""A run's regions: made, registered once with every server, and released. No live owner's region is ever touched."""

import asyncio
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from loadgen.errors import CONNECTION, TIMEOUT, LoadgenError
from loadgen.inputs.signature import Signature
from loadgen.inputs.tensors import item_bytes
from loadgen.inputs.workload import Tensor
from loadgen.memory import names, regions
from loadgen.memory.layout import Slices, lay_out, slice_bytes
from loadgen.plan import Plan
from loadgen.targets.base import Job, Varying
from loadgen.targets.kserve.control import Control, ControlError
from loadgen.targets.kserve.copy_sender import CopyingJob
from loadgen.targets.kserve.request_regions import OwnRegions

_LEAST_OUTPUT_BYTES = 102_400  # perf_analyzer's default.
_MOST_SLICE_BYTES = 4 << 30
_RELEASE_TRIES, _RELEASE_PAUSE_S, _RELEASE_TIMEOUT_S = 5, 0.2, 2.0
_IN_USE_TRIES = 25  # Triton keeps a region until the requests that timed out have ended.


def output_sizes(plan: Plan, signature: Signature, seen: Sequence[Tensor] | None = None) -> dict[str, int] | None:
    """The bytes for each output. None when that takes a look at a reply, which `seen` then gives."""
    batch, sizes = plan.data.batch_size, {}
    for spec in signature.outputs:
        item = item_bytes(spec.datatype)
        if item and min(spec.shape, default=0) >= 0:
            sizes[spec.name] = item * math.prod(spec.shape) * batch
        elif plan.transport.output_bytes is not None:
            sizes[spec.name] = plan.transport.output_bytes * batch
        elif seen is None:
            return None
        else:
            # Another request may get a longer answer than the one that was seen.
            size = max((output.size for output in seen if output.name == spec.name), default=0)
            steady = item and not plan.data.files and not plan.data.vary
            sizes[spec.name] = max(size if steady else 2 * size, _LEAST_OUTPUT_BYTES)
    return sizes


def too_small(messages: Iterable[str]) -> str | None:
    """Triton's refusal of an output slice, with the flag that mends it."""
    advice = "Give at least that with --output-shared-memory-size, which counts bytes for each item of a batch."
    return next((f"{message}\n{advice}" for message in messages if "shared memory size specified" in message), None)


class SharedMemory:
    def __init__(self, kind: regions.Kind, device: int, controls: Sequence[Control], warn: Callable[[str], None]):
        self._kind, self._device, self._controls, self._warn = kind, device, controls, warn
        self._regions: list[regions.Region] = []
        self._registered: list[tuple[Control, str]] = []
        self._stems: tuple[str, ...] = ()  # How the names start of the regions that workers make for each request.

    async def place(self, job: Job, outputs: Mapping[str, int], slots: int) -> Job:
        """The job with its tensors in registered regions."""
        await self.remove_orphans()
        use = job.plan.transport.memory_use
        if job.first_variation is None and use == "reuse":
            name = names.new_name("inputs")
            requests, contents, size = lay_out(job.requests, name)
            region = await self._create(name, size)
            for offset, chunks in contents.items():
                region.write(offset, b"".join(chunks))
            job = replace(job, requests=requests)
        else:
            sizes: dict[str, int] = {}
            for request in Varying(job).requests:
                sizes |= {tensor.name: max(tensor.size, sizes.get(tensor.name, 1)) for tensor in request.inputs}
            if use == "register":
                job = replace(job, input_slices=await self._own_regions("inputs", sizes, slots))
                return CopyingJob(**vars(job), copied_outputs=await self._own_regions("outputs", outputs, slots))
            self._check_room(sizes, slots)
            job = replace(job, input_slices=await self._slices("inputs", sizes, slots))
        room = min(regions.free_bytes(self._kind, self._device) // 2, _MOST_SLICE_BYTES)
        count = slots
        if not any(request.expected for request in job.requests):  # Validation reads each request's own output.
            count = max(1, min(slots, room // max(1, slice_bytes(outputs))))
        if count < slots:
            self._warn(
                f"{slots:,} requests in flight share {count:,} slices of the output region, since more would not fit. "
                "A real client needs one for each."
            )
        slices = await self._slices("outputs", outputs, count)
        return CopyingJob(**vars(job), copied_outputs=slices) if use == "copy" else replace(job, output_slices=slices)

    def _check_room(self, sizes: Mapping[str, int], slots: int) -> None:
        needed, free = slice_bytes(sizes) * slots, regions.free_bytes(self._kind, self._device)
        if needed > free and slice_bytes(sizes) <= free:
            raise LoadgenError(
                f"each of {slots:,} requests in flight needs its own inputs in {self._kind} shared memory: "
                f"{needed:,} bytes, where {free:,} are free.\nLower the concurrency, or --max-in-flight under a rate."
            )

    async def _own_regions(self, purpose: str, sizes: Mapping[str, int], count: int) -> OwnRegions:
        """One byte is registered now, so that a server that cannot share memory is explained before any load."""
        region = await self._create(names.new_name(purpose), 1)
        self._stems += (region.handle.name,)
        return OwnRegions(region.handle, sizes, count)

    async def _slices(self, purpose: str, sizes: Mapping[str, int], count: int) -> Slices:
        region = await self._create(names.new_name(purpose), slice_bytes(sizes) * count)
        return Slices(region.handle, sizes, count)

    async def _create(self, name: str, size: int) -> regions.Region:
        region = regions.create(self._kind, name, size, self._device)
        self._regions.append(region)
        for control in self._controls:
            self._registered.append((control, name))  # First, in case the call is interrupted after it took effect.
            try:
                await control.register(region.handle)
            except ControlError as error:
                self._registered.pop()
                raise LoadgenError(f"{error}\n{self.advice(error)}".strip()) from None
        region.seal()
        return region

    def advice(self, error: ControlError) -> str:
        if error.failure.cause in (CONNECTION, TIMEOUT):
            return ""
        if any(sign in error.failure.message.lower() for sign in ("allow-client-shm", "disabled")):
            return "Start Triton with --allow-client-shm=true."
        if error.failure.cause in ("http_404", "grpc_unimplemented"):
            return "This server has no shared memory. Leave out --shared-memory."
        if self._kind == "cuda":
            return (
                f"The server must run on this machine, be built with GPU support, and see the same GPU as device "
                f"{self._device} (--cuda-device).\nIn Docker, give both sides --gpus, --ipc=host and --pid=host."
            )
        return (
            "The server must run on this machine, as this user or root, and see the same /dev/shm.\n"
            "In Docker, give both sides --ipc=host."
        )

    async def remove_orphans(self) -> None:
        for control in self._controls:
            for kind in ("system", "cuda"):
                with suppress(ControlError):
                    for name in filter(names.is_orphan, await control.regions(kind)):
                        await control.unregister(kind, name)
        for path in regions.SYSTEM_FOLDER.glob("loadgen-*"):
            if names.is_orphan(path.name):
                with suppress(OSError):
                    path.unlink()

    async def release(self) -> None:
        unregistering = asyncio.gather(*map(self._unregister_all, self._controls))
        try:
            await asyncio.shield(unregistering)
        finally:
            await unregistering  # A signal must not cut it short.
            for region in self._regions:
                region.close()
            for stem in self._stems:
                for path in regions.SYSTEM_FOLDER.glob(f"{stem}*"):
                    path.unlink(missing_ok=True)

    async def _unregister_all(self, control: Control) -> None:
        held = {name for owner, name in self._registered if owner is control}
        if self._stems:  # A worker may be ended before it has given back those of an abandoned request.
            with suppress(ControlError, TimeoutError):
                async with asyncio.timeout(_RELEASE_TIMEOUT_S):
                    held |= {name for name in await control.regions(self._kind) if name.startswith(self._stems)}
        await asyncio.gather(*(self._unregister(control, name) for name in held))

    async def _unregister(self, control: Control, name: str) -> None:
        for attempt in range(1, _IN_USE_TRIES + 1):
            try:
                async with asyncio.timeout(_RELEASE_TIMEOUT_S):
                    await control.unregister(self._kind, name)
                return
            except TimeoutError:
                reason = "the server does not answer"
                break
            except ControlError as error:
                reason = error.failure.message
            if attempt >= _RELEASE_TRIES and "in use" not in reason:
                break
            await asyncio.sleep(_RELEASE_PAUSE_S)
        self._warn(
            f"region '{name}' may still be registered with {control.endpoint} ({reason}). The next run removes it."
        )
