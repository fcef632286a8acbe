"""System and CUDA regions behind one interface. The parent creates them; workers attach to those they must touch."""

import errno
import mmap
import os
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Protocol

import numpy as np

from loadgen.errors import LoadgenError

Kind = Literal["system", "cuda"]

SYSTEM_FOLDER = Path("/dev/shm")


@dataclass(frozen=True)
class Handle:
    """How another process finds a region."""

    kind: Kind
    name: str
    size: int
    device: int = 0
    path: str = ""  # Of a system region: its creator's descriptor, which outlasts the file's name.
    ipc: bytes = field(default=b"", repr=False)


class Region(Protocol):
    handle: Handle

    def write(self, offset: int, data: bytes) -> None: ...

    def read(self, offset: int, size: int) -> bytes: ...

    def seal(self) -> None:
        """Once the servers have it: from then on nothing is left behind, even by a killed process."""

    def close(self) -> None: ...


def free_bytes(kind: Kind, device: int) -> int:
    """Raises LoadgenError where this kind cannot be had at all."""
    if kind == "cuda":
        return int(_cuda(device).memGetInfo()[0])
    if not SYSTEM_FOLDER.is_dir():
        raise LoadgenError(f"system shared memory needs {SYSTEM_FOLDER}, which only Linux has.")
    return shutil.disk_usage(SYSTEM_FOLDER).free


def create(kind: Kind, name: str, size: int, device: int) -> Region:
    handle = Handle(kind, name, max(size, 1), device)
    return _CudaRegion(handle) if kind == "cuda" else _SystemRegion(handle, create=True)


# A process cannot open a CUDA handle of its own, and needs no second mapping of a system region.
_created: dict[str, Region] = {}


def attach(handle: Handle) -> Region:
    if handle.name in _created:
        return _created[handle.name]
    return _CudaRegion(handle) if handle.kind == "cuda" else _SystemRegion(handle, create=False)


class _SystemRegion:
    def __init__(self, handle: Handle, create: bool) -> None:
        self.handle = handle
        self._path = SYSTEM_FOLDER / handle.name
        try:
            descriptor = os.open(handle.path or self._path, os.O_RDWR | (os.O_CREAT | os.O_EXCL) * create, 0o600)
        except OSError as error:
            raise LoadgenError(f"cannot open {self._path}: {error.strerror}") from None
        try:
            if create:
                os.posix_fallocate(descriptor, 0, handle.size)  # A sparse file would end in SIGBUS when space runs out.
            self._memory = mmap.mmap(descriptor, handle.size)
        except OSError as error:
            os.close(descriptor)
            self.seal()
            if error.errno != errno.ENOSPC:
                raise LoadgenError(f"cannot map {self._path}: {error.strerror}") from None
            raise LoadgenError(
                f"{SYSTEM_FOLDER} is too small: a region needs {handle.size:,} bytes, and "
                f"{free_bytes('system', 0):,} are free.\nIn Docker, give --ipc=host or a larger --shm-size."
            ) from None
        self._descriptor = descriptor
        if create:
            self.handle = replace(handle, path=f"/proc/{os.getpid()}/fd/{descriptor}")
            _created[handle.name] = self

    def write(self, offset: int, data: bytes) -> None:
        self._memory[offset : offset + len(data)] = data

    def read(self, offset: int, size: int) -> bytes:
        return self._memory[offset : offset + size]

    def seal(self) -> None:
        self._path.unlink(missing_ok=True)

    def close(self) -> None:
        self.seal()
        self._memory.close()
        os.close(self._descriptor)
        _created.pop(self.handle.name, None)


class _CudaRegion:
    """A plain cudaMalloc: a block from CuPy's pool may start inside an allocation, which an IPC handle cannot name."""

    def __init__(self, handle: Handle) -> None:
        self._runtime = runtime = _cuda(handle.device)
        try:
            if handle.ipc:
                self.pointer = runtime.ipcOpenMemHandle(handle.ipc)
            else:
                self.pointer = runtime.malloc(handle.size)
                ipc = bytes(runtime.ipcGetMemHandle(self.pointer))
                handle = replace(handle, ipc=ipc)
                _created[handle.name] = self
        except runtime.CUDARuntimeError as error:
            raise LoadgenError(
                f"cannot get {handle.size:,} bytes of shared memory on GPU {handle.device} ({error}).\n"
                "Check its free memory with nvidia-smi, or lower -b or the concurrency."
            ) from None
        self.handle = handle

    def write(self, offset: int, data: bytes) -> None:
        source = np.frombuffer(data, np.uint8).ctypes.data
        self._runtime.memcpy(self.pointer + offset, source, len(data), self._runtime.memcpyHostToDevice)
        self._runtime.deviceSynchronize()  # From pageable memory, cudaMemcpy may return before the data has arrived.

    def read(self, offset: int, size: int) -> bytes:
        target = np.empty(size, np.uint8)
        self._runtime.memcpy(target.ctypes.data, self.pointer + offset, size, self._runtime.memcpyDeviceToHost)
        return target.tobytes()

    def seal(self) -> None:
        """The driver frees it with the process."""

    def close(self) -> None:
        if _created.pop(self.handle.name, None) is None:
            self._runtime.ipcCloseMemHandle(self.pointer)
        else:
            self._runtime.free(self.pointer)


def _cuda(device: int) -> Any:
    """CuPy's runtime module, with the device selected."""
    instead = "or use --shared-memory system."
    try:
        from cupy.cuda import runtime
    except ImportError:
        raise LoadgenError(
            "--shared-memory cuda needs CuPy, which is not installed or cannot be loaded.\n"
            f"Run `pip install cupy-cuda12x` (cupy-cuda13x for CUDA 13), {instead}"
        ) from None
    try:
        count = runtime.getDeviceCount()
        if device >= count:
            raise LoadgenError(f"there is no GPU {device}.\nGive --cuda-device from 0 to {count - 1}.")
        runtime.setDevice(device)
    except runtime.CUDARuntimeError as error:
        raise LoadgenError(
            f"--shared-memory cuda finds no usable GPU ({error}).\nCheck nvidia-smi, {instead}"
        ) from None
    return runtime
