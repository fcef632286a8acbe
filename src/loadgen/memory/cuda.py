"""GPU memory through CuPy, and what to do about each CUDA error.

Only the runtime's memory calls are used, which need a driver and no CUDA toolkit.
"""

import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from loadgen.errors import LoadgenError, option

# Values of cudaError_t.
_OUT_OF_MEMORY, _NOT_INITIALIZED, _STUB_DRIVER, _OLD_DRIVER, _NEEDS_NEWER_DRIVER = 2, 3, 34, 35, 36
_GPU_TAKEN, _NO_GPU, _DRIVER_MISMATCH, _COMPAT_UNSUPPORTED = 46, 100, 803, 804
_NOT_SUPPORTED = 801


def _use_system_memory() -> str:
    return "use " + option("--shared-memory system", "shared_memory='system'")


def _no_ipc() -> str:
    return f"This platform has no CUDA IPC, as on Jetson and under WSL2. There, {_use_system_memory()}."


def _advice(runtime: Any, status: int, otherwise: str) -> str:
    if status == _OUT_OF_MEMORY:
        lower = option("-b or the concurrency", "the batch size or max_in_flight=")
        return f"The GPU is out of memory. See what holds it with nvidia-smi, or lower {lower}."
    if status == _STUB_DRIVER or (status == _OLD_DRIVER and not runtime.driverGetVersion()):
        return f"No NVIDIA driver is loaded. Install one (in Docker, give --gpus), or {_use_system_memory()}."
    if status in (_OLD_DRIVER, _NEEDS_NEWER_DRIVER):
        version = runtime.driverGetVersion()
        return (
            f"The NVIDIA driver supports CUDA {version // 1000}.{version % 1000 // 10}, which is too old for this "
            "CuPy. Update the driver, or install the CuPy that is built for that CUDA."
        )
    if status in (_DRIVER_MISMATCH, _COMPAT_UNSUPPORTED):
        return (
            "The NVIDIA driver's library does not match its kernel module. "
            "Reboot if the driver was updated, or take cuda-compat out of LD_LIBRARY_PATH."
        )
    if status == _NO_GPU:
        return f"Check nvidia-smi and CUDA_VISIBLE_DEVICES, or {_use_system_memory()}."
    if status == _GPU_TAKEN:
        return "Another process has the GPU to itself. Let processes share it: nvidia-smi --compute-mode=DEFAULT"
    if status == _NOT_SUPPORTED:
        return _no_ipc()
    if status == _NOT_INITIALIZED:
        return "CUDA does not work in a process that was forked after its parent used CUDA. Start it with 'spawn'."
    return otherwise or f"Check nvidia-smi, or {_use_system_memory()}."


@contextmanager
def _explaining(runtime: Any, problem: str, otherwise: str = "") -> Iterator[None]:
    """Turns a CUDA error into a LoadgenError. `otherwise` is the advice for a status that has none of its own."""
    try:
        yield
    except runtime.CUDARuntimeError as error:
        raise LoadgenError(f"{problem} ({error}).\n{_advice(runtime, error.status, otherwise)}") from None


def select_gpu(device: int) -> Any:
    """Makes this GPU the calling thread's, and returns CuPy's runtime module."""
    try:
        from cupy.cuda import runtime
    except ImportError:
        raise LoadgenError(
            "CUDA shared memory needs CuPy, which is not installed or cannot be loaded.\n"
            f"Run `pip install cupy-cuda12x` (cupy-cuda13x for CUDA 13), or {_use_system_memory()}."
        ) from None
    with _explaining(runtime, "CUDA shared memory finds no usable GPU"):
        count = runtime.getDeviceCount()
        if device >= count:
            flag = option("--cuda-device", "cuda_device=")
            raise LoadgenError(f"there is no GPU {device}.\nGive {flag} from 0 to {count - 1}.")
        runtime.setDevice(device)
    return runtime


def free_bytes(device: int) -> int:
    """The first call in a process creates its CUDA context."""
    runtime = select_gpu(device)
    with _explaining(runtime, f"cannot use GPU {device}"):
        return int(runtime.memGetInfo()[0])


def uuid_prefixes(device: int) -> list[str]:
    """The start of each visible GPU's UUID in hex, in this process's numbering.

    CuPy reads the 16 bytes as a C string, so it stops at a zero byte, and may run past their end where there is none.
    """
    runtime = select_gpu(device)
    with _explaining(runtime, "cannot read the GPUs' UUIDs"):
        return [runtime.getDeviceProperties(each)["uuid"][:16].hex() for each in range(runtime.getDeviceCount())]


class GpuMemory:
    """An allocation that other processes can map, or with `ipc` the mapping of another process's.

    It is freed or unmapped when the last reference goes, so an array over it never points at freed memory.
    It is a plain cudaMalloc: a block from CuPy's pool may start inside an allocation, which an IPC handle cannot name.
    """

    def __init__(self, device: int, size: int, ipc: bytes = b"") -> None:
        self._runtime = runtime = select_gpu(device)
        self._device, self._size = device, size
        if ipc:
            advice = "Workers must run on the machine that holds the regions, and see the same GPUs."
            with _explaining(runtime, f"cannot map a region on GPU {device}", advice):
                self._pointer = runtime.ipcOpenMemHandle(ipc)
        else:
            with _explaining(runtime, f"cannot allocate {size:,} bytes on GPU {device}"):
                self._pointer = runtime.malloc(size)
        release = runtime.ipcCloseMemHandle if ipc else runtime.free
        weakref.finalize(self, _release, release, self._pointer, device, os.getpid()).atexit = False
        if not ipc:
            with _explaining(runtime, f"cannot share memory on GPU {device} with another process", _no_ipc()):
                ipc = bytes(runtime.ipcGetMemHandle(self._pointer))
        self.ipc = ipc

    def write(self, offset: int, data: bytes) -> None:
        runtime, source = self._runtime, np.frombuffer(data, np.uint8).ctypes.data
        with _explaining(runtime, "cannot copy to the GPU"):
            runtime.memcpy(self._pointer + offset, source, len(data), runtime.memcpyHostToDevice)
            runtime.deviceSynchronize()  # From pageable memory, cudaMemcpy may return before the data has arrived.

    def read(self, offset: int, size: int) -> bytes:
        runtime, target = self._runtime, np.empty(size, np.uint8)
        with _explaining(runtime, "cannot copy from the GPU"):
            runtime.memcpy(target.ctypes.data, self._pointer + offset, size, runtime.memcpyDeviceToHost)
        return target.tobytes()

    def view(self, offset: int, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Any:
        import cupy

        memory = cupy.cuda.UnownedMemory(self._pointer, self._size, self, self._device)
        return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, offset))


def _release(release: Any, pointer: int, device: int, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # A forked child cannot use its parent's CUDA context.
        import cupy

        with cupy.cuda.Device(device):
            release(pointer)


class GpuArrays:
    """Copies an application's arrays on one GPU, and leaves its current device and stream as they are.

    The server is another process, which no stream orders. So each copy has finished when its method returns.
    """

    def __init__(self, device: int) -> None:
        free_bytes(device)
        import cupy

        self._cupy, self._device = cupy, device

    @contextmanager
    def _copying(self) -> Iterator[None]:
        cuda, problem = self._cupy.cuda, f"cannot copy a tensor on GPU {self._device}"
        try:
            with _explaining(cuda.runtime, problem), cuda.Device(self._device):
                yield
                cuda.get_current_stream().synchronize()
        except cuda.memory.OutOfMemoryError as error:
            raise LoadgenError(f"{problem} ({error})\n{_advice(cuda.runtime, _OUT_OF_MEMORY, '')}") from None

    def adopt(self, value: Any) -> Any:
        """Another library's GPU array as CuPy's, with no copy. DLPack makes our stream wait for the producer's."""
        array = value if isinstance(value, self._cupy.ndarray) else self._cupy.from_dlpack(value)
        if array.device.id != self._device:
            raise ValueError(f"it is on GPU {array.device.id}, but cuda_device is {self._device}")
        return array

    def clone(self, array: Any) -> Any:
        """A new GPU array with the values of this one, which may be on the host."""
        with self._copying():
            copy = self._cupy.empty(array.shape, array.dtype)
            self._fill(copy, array)
        return copy

    def assign(self, target: Any, source: Any) -> None:
        with self._copying():
            self._fill(target, source)

    def _fill(self, target: Any, source: Any) -> None:
        """`ndarray.copy` compiles a kernel even for a contiguous array, so it is not used."""
        if isinstance(source, np.ndarray):
            target.set(source)
        elif source.flags.c_contiguous:
            target.data.copy_from_device_async(source.data, source.nbytes)
        else:
            try:
                self._cupy.copyto(target, source)
            except Exception as error:  # A missing compiler shows as an ImportError, a RuntimeError or CuPy's own.
                major = self._cupy.cuda.runtime.runtimeGetVersion() // 1000
                raise LoadgenError(
                    f"a GPU input is not contiguous, and CuPy cannot run the kernel that would copy it ({error}).\n"
                    f"Install the CUDA toolkit (pip install 'cupy-cuda{major}x[ctk]'), or pass a contiguous array."
                ) from None

    def synchronize(self) -> None:
        """Waits for the work on every stream, another library's included."""
        with _explaining(self._cupy.cuda.runtime, f"the work on GPU {self._device} failed"):
            self._cupy.cuda.Device(self._device).synchronize()
