"""Pickling that leaves large bytes in one anonymous file, which all workers map, so that they share one copy."""

import io
import mmap
import os
import pickle
from pathlib import Path
from typing import Any

_LARGE_BYTES = 64 << 10


class SharedPickler:
    def __init__(self) -> None:
        self._file = os.fdopen(os.memfd_create("loadgen-inputs"), "wb") if hasattr(os, "memfd_create") else None
        self._offsets: dict[bytes, int] = {}

    def dumps(self, message: object) -> bytes:
        target = io.BytesIO()
        pickler = _Pickler(target, pickle.HIGHEST_PROTOCOL)
        pickler.owner = self
        pickler.dump(message)
        return target.getvalue()

    def place(self, data: bytes) -> tuple[str, int, int] | None:
        if self._file is None:
            return None
        if data not in self._offsets:
            self._offsets[data] = self._file.tell()
            self._file.write(data)
            self._file.flush()
        return f"/proc/{os.getpid()}/fd/{self._file.fileno()}", self._offsets[data], len(data)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()


class _Pickler(pickle.Pickler):
    owner: SharedPickler

    def persistent_id(self, value: object) -> object:
        return self.owner.place(value) if type(value) is bytes and len(value) >= _LARGE_BYTES else None


class _Unpickler(pickle.Unpickler):
    _view: memoryview | None = None

    def persistent_load(self, place: Any) -> memoryview:
        path, offset, size = place
        if self._view is None:
            with Path(path).open("rb") as file:
                self._view = memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
        return self._view[offset : offset + size]


def loads(message: bytes) -> Any:
    """Large bytes come back as read-only memoryviews."""
    return _Unpickler(io.BytesIO(message)).load()
