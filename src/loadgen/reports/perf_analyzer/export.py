"""perf_analyzer's --profile-export-file: every request with its tensors. It is written as it is made, never held."""

import math
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import msgspec

from loadgen.errors import LoadgenError
from loadgen.inputs.tensors import FLOATS, to_array
from loadgen.inputs.workload import Tensor
from loadgen.load.spool import Row, Rows
from loadgen.plan import Service
from loadgen.result import Level, Run
from loadgen.targets import traits_of

_encode = msgspec.json.encode  # msgspec writes NaN and infinity as null, which keeps the file valid.


class ProfileExport:
    """The export grows in a file with no name, so that even a killed run leaves no part of it behind."""

    def __init__(self, path: Path) -> None:
        if path.exists() or path.is_symlink():
            raise LoadgenError(f"--profile-export-file {path} already exists.\nRemove it, or choose another name.")
        self._path, self._levels, self._service = path, 0, Service()
        with self._errors():
            self._file = tempfile.TemporaryFile(dir=path.parent)  # noqa: SIM115
            self._file.write(b'{"experiments":[')

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._levels = 0
            raise LoadgenError(f"cannot write {self._path}: {error.strerror}.") from None

    def add(self, run: Run, rows: Rows) -> None:
        """Appends the run's last level, whose requests are `rows`."""
        level, epoch_ns = run.levels[-1], time.time_ns() - time.monotonic_ns()
        batched, self._service = bool(run.model.max_batch_size), run.plan.service
        boundaries = _boundaries(run, level, rows.started_ns + epoch_ns)
        counted = run.plan.measurement.rule == "count" and run.plan.load.mode != "periodic"
        first_ns = last_ns = 0

        @lru_cache(maxsize=16)
        def inputs(request: int) -> msgspec.Raw:
            tensors = rows.requests[request].inputs
            return msgspec.Raw(_encode(_values(_first_item(tensor) if batched else tensor for tensor in tensors)))

        with self._errors():
            self._file.write(b'%b{"experiment":%b,"requests":[' % (b"," if self._levels else b"", _load(run, level)))
            for number, row in enumerate(rows.rows):
                self._file.write(
                    (b"," if number else b"") + _request(row, inputs(row.request), epoch_ns, self._service)
                )
                first_ns = min(first_ns or row.sent_ns, row.sent_ns)
                last_ns = max(last_ns, row.responses[-1][0] if row.responses else row.sent_ns)
            if counted and last_ns:  # A counted level has one window, which holds every request.
                boundaries = [first_ns + epoch_ns, last_ns + epoch_ns]
            self._file.write(b'],"window_boundaries":%b}' % _encode(boundaries))
            self._file.flush()
        self._levels += 1

    def close(self) -> None:
        try:
            if self._levels:
                with self._errors():
                    kind, path = self._service.kind, self._service.path if traits_of(self._service).path else ""
                    self._file.write(b"]," + _encode({"version": "0.0.0", "service_kind": kind, "endpoint": path})[1:])
                    self._publish()
        finally:
            with suppress(OSError):
                self._file.close()

    def _publish(self) -> None:
        self._file.seek(0)
        target = self._path.open("xb")
        try:
            with target:
                shutil.copyfileobj(self._file, target)
        except OSError:
            self._path.unlink()
            raise


def _load(run: Run, level: Level) -> bytes:
    if level.concurrency is not None:
        return _encode({"mode": "concurrency", "value": 1 if run.plan.load.mode == "periodic" else level.concurrency})
    return _encode({"mode": "request_rate", "value": 0.0 if run.plan.load.mode == "schedule" else level.rate})


def _boundaries(run: Run, level: Level, started_ns: int) -> list[int]:
    if run.plan.load.mode == "periodic":
        return [0, 2**64 - 1]
    times_s = [window.start_s for window in level.windows]
    times_s += [window.start_s + window.duration_s for window in level.windows[-1:]]
    return [started_ns + math.ceil(time_s * 1e9) for time_s in times_s]


def _request(row: Row, inputs: object, epoch_ns: int, service: Service) -> bytes:
    outputs = []
    for _, reply in row.responses:
        try:
            outputs.append(_values(reply()))
        except ValueError:
            outputs.append({})
    if not traits_of(service).tensors and outputs and "payload" in outputs[0]:  # The sender made the body, and kept it.
        inputs = {"payload": outputs[0].pop("payload")}
    return _encode(
        {
            "timestamp": row.sent_ns + epoch_ns,
            **({} if row.sequence_id is None else {"sequence_id": row.sequence_id}),
            "request_inputs": inputs,
            "response_timestamps": [at_ns + epoch_ns for at_ns, _ in row.responses],
            "response_outputs": outputs,
        }
    )


def _first_item(tensor: Tensor) -> Tensor:
    return replace(tensor, shape=tensor.shape[1:], chunks=tensor.chunks[:1]) if len(tensor.chunks) > 1 else tensor


def _values(tensors: Iterable[Tensor]) -> dict[str, object]:
    values: dict[str, object] = {}
    for tensor in tensors:
        array = to_array(tensor).ravel()
        flat = (array.astype(float) if tensor.datatype in FLOATS else array).tolist()
        if tensor.datatype == "BYTES":
            flat = [element.decode(errors="replace") for element in flat]
        values[tensor.name] = flat[0] if len(flat) == 1 else flat
    return values
