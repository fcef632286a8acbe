"""A slice is the shared memory of one request in flight: a region of its own, registered once and used many times."""

import asyncio
import logging
import mmap
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from loadgen.client.forms import Part, Shape
from loadgen.client.settings import Settings
from loadgen.errors import CONNECTION, LoadgenError
from loadgen.inputs.tensors import DTYPES
from loadgen.memory import names, regions
from loadgen.targets.kserve.control import Control, ControlError
from loadgen.targets.kserve.request_regions import unregister
from loadgen.targets.kserve.shared_memory import SharedMemory

_UNREGISTER_S = 2.0
_log = logging.getLogger("loadgen")


class Slice:
    """Its memory lasts as long as any array that looks into it, so a view that is kept too long cannot crash."""

    def __init__(self, region: regions.Region) -> None:
        self.name, self.size = region.handle.name, region.handle.size
        self.spoiled = False  # The server may yet write to it, or no longer knows it. It is never used again.
        self._map(region)

    def _map(self, region: regions.Region) -> None:
        with Path(region.handle.path).open("r+b") as file:
            self._memory = mmap.mmap(file.fileno(), self.size)
        region.close()

    def view(self, offset: int, datatype: str, shape: Shape) -> Any:
        return np.ndarray(shape, DTYPES[datatype], self._memory, offset)

    def write(self, parts: Sequence[Part], arrays: Sequence[Any]) -> None:
        """The data has arrived when it returns. Parts that travel in the message are skipped."""
        for part, array in zip(parts, arrays, strict=True):
            if part.offset is not None:
                self.view(part.offset, part.datatype, part.shape)[...] = array

    def copy(self, view: Any) -> Any:
        """Likewise."""
        return view.copy()

    def settle(self) -> None:
        """Waits for whatever the caller has set going on its views."""


class Device:
    """A GPU. The caller's current device and stream are left as they are."""

    def __init__(self, number: int) -> None:
        regions.free_bytes("cuda", number)  # Says why, where there is no such GPU.
        import cupy

        self.cupy, self.number = cupy, number

    def current(self) -> Any:
        return self.cupy.cuda.Device(self.number)

    def adopt(self, value: Any) -> Any:
        """With no copy. DLPack makes our current stream wait for the producer's."""
        array = value if isinstance(value, self.cupy.ndarray) else self.cupy.from_dlpack(value)
        if array.device.id != self.number:
            raise ValueError(f"it is on GPU {array.device.id}, but cuda_device is {self.number}")
        return array

    def upload(self, array: Any) -> Any:
        with self.current():
            uploaded = self.cupy.asarray(array)
            self.cupy.cuda.get_current_stream().synchronize()
        return uploaded


class _CudaSlice(Slice):
    """The server is another process, which no stream orders. So each hand-over waits on the host."""

    def __init__(self, region: Any, device: Device) -> None:
        self._device, self._cupy = device, device.cupy
        super().__init__(region)

    def _map(self, region: Any) -> None:
        self.pointer = region.pointer
        weakref.finalize(self, _free, region, self._device).atexit = False

    def view(self, offset: int, datatype: str, shape: Shape) -> Any:
        cuda = self._cupy.cuda
        memory = cuda.UnownedMemory(self.pointer, self.size, self, self._device.number)
        return self._cupy.ndarray(shape, DTYPES[datatype], cuda.MemoryPointer(memory, offset))

    def write(self, parts: Sequence[Part], arrays: Sequence[Any]) -> None:
        with self._device.current():
            for part, array in zip(parts, arrays, strict=True):
                if part.offset is not None:
                    view = self.view(part.offset, part.datatype, part.shape)
                    view.set(array) if isinstance(array, np.ndarray) else self._cupy.copyto(view, array)
            self._cupy.cuda.get_current_stream().synchronize()

    def copy(self, view: Any) -> Any:
        with self._device.current():
            copied = view.copy()
            self._cupy.cuda.get_current_stream().synchronize()
        return copied

    def settle(self) -> None:
        self._device.current().synchronize()  # The work may be on any stream, another library's included.


def _free(region: regions.Region, device: Device) -> None:
    with device.current():
        region.close()


class Registry:
    """A client's slices, as its server knows them. It is used on the client's thread only."""

    def __init__(self, settings: Settings, kind: regions.Kind, control: Control) -> None:
        self._settings, self._kind, self._control = settings, kind, control
        self._shared = SharedMemory(kind, settings.device, [control], _log.warning)
        self.device = Device(settings.device) if kind == "cuda" else None
        self._registered: set[Slice] = set()
        self._spoiled: deque[Slice] = deque()

    async def open(self) -> None:
        regions.free_bytes(self._kind, self._settings.device)
        await self._shared.remove_orphans()

    async def replace(self, old: Slice | None, size: int) -> Slice:
        """A new slice. One that is outgrown doubles at least, so that growing shapes register only a few times."""
        if old is not None and old.spoiled:
            # It stays registered for as long as memory allows, in case the server is still at work on it.
            size = max(size, old.size)
            self._spoiled.append(old)
            if len(self._spoiled) > self._settings.max_in_flight:
                await self._unregister(self._spoiled.popleft())
        elif old is not None:
            size = max(size, 2 * old.size)
            await self._unregister(old)
        region = regions.create(self._kind, names.new_name("client"), size, self._settings.device)
        try:
            await self._control.register(region.handle)
        except BaseException as error:
            region.close()
            if isinstance(error, ControlError):
                raise LoadgenError(f"{error}\n{self._shared.advice(error)}".strip()) from None
            raise
        region.seal()
        made = Slice(region) if self.device is None else _CudaSlice(region, self.device)
        self._registered.add(made)
        return made

    async def _unregister(self, old: Slice) -> None:
        self._registered.discard(old)
        with suppress(TimeoutError):
            async with asyncio.timeout(_UNREGISTER_S):
                failure = await unregister(self._control, self._kind, old.name, _UNREGISTER_S)
                if failure is None or failure.cause == CONNECTION:
                    return
        _log.warning("region '%s' may stay registered until this process ends and another cleans up", old.name)

    async def close(self) -> None:
        self._spoiled.clear()
        await asyncio.gather(*map(self._unregister, list(self._registered)))
