"""The client's public face."""

import os
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

from loadgen.client.calls import Call, Loan
from loadgen.client.session import Session
from loadgen.client.settings import Settings, connection
from loadgen.client.waiting import complete
from loadgen.errors import LoadgenError
from loadgen.plan import Tls

File = str | os.PathLike[str]


class Client:
    """Sends requests to one model. Any number of threads and tasks may share it.

    It connects on entering a `with` or `async with` block, or else at its first request. Whatever goes wrong is a
    LoadgenError, and a timeout is also a TimeoutError.
    """

    def __init__(
        self,
        model: str,
        *,
        url: str = "localhost",
        protocol: Literal["http", "grpc"] | None = None,
        model_version: str | int | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: float = 60.0,
        max_in_flight: int = 64,
        shared_memory: Literal["system", "cuda"] | None = None,
        output_shared_memory_size: int | None = None,
        cuda_device: int = 0,
        ca_file: File | None = None,
        certificate_file: File | None = None,
        key_file: File | None = None,
        tls_server_name: str | None = None,
    ) -> None:
        """
        Args:
            url: host:port, or a URL that starts with http://, https://, grpc:// or grpcs://.
            protocol: By default what the URL says, or else HTTP.
            timeout: Seconds for each request, the wait for its turn included.
            max_in_flight: Further requests wait for their turn.
            output_shared_memory_size: Bytes for each output of variable shape, for each item of a batch.
                Without it, such outputs travel in the reply.
        """
        ca, certificate, key = (os.fspath(file) if file else None for file in (ca_file, certificate_file, key_file))
        reach = connection(
            url, protocol, headers or {}, Tls(ca, certificate, key, server_name=tls_server_name), timeout
        )
        version = "" if model_version is None else str(model_version)
        settings = Settings(model, version, reach, shared_memory, cuda_device, output_shared_memory_size, max_in_flight)
        self._session = Session(settings)
        weakref.finalize(self, _close, self._session)

    def infer(
        self,
        inputs: Mapping[str, Any],
        *,
        parameters: Mapping[str, bool | int | float | str] | None = None,
        timeout: float | None = None,
    ) -> dict[str, Any]:
        """Takes arrays by name, with any batch dimension, and returns arrays that are the caller's to keep."""
        return complete(Call(self._session, True, timeout).infer(inputs, parameters))

    async def infer_async(
        self,
        inputs: Mapping[str, Any],
        *,
        parameters: Mapping[str, bool | int | float | str] | None = None,
        timeout: float | None = None,
    ) -> dict[str, Any]:
        """`infer`, for asyncio."""
        return await Call(self._session, False, timeout).infer(inputs, parameters)

    def borrow(self, shapes: Mapping[str, Sequence[int]] | None = None) -> Loan:
        """Lends a slice of shared memory for a `with` or `async with` block, to write and read with no copy.

        `shapes` are by input, with any batch dimension. One that the model fixes may be left out.
        """
        if self._session.settings.memory is None:
            raise LoadgenError("borrow() lends shared memory. Make the client with shared_memory='system' or 'cuda'.")
        return Loan(self, self._session, shapes or {})

    def close(self) -> None:
        """Waits up to 5 s for the requests in flight, then releases the connections and regions."""
        _close(self._session)

    def __enter__(self) -> Self:
        try:
            complete(Call(self._session, True, None).open())
        except BaseException:
            self.close()
            raise
        return self

    async def __aenter__(self) -> Self:
        try:
            await Call(self._session, False, None).open()
        except BaseException:
            await self._session.close(blocking=False)
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aexit__(self, *_: object) -> None:
        await self._session.close(blocking=False)


def _close(session: Session) -> None:
    complete(session.close(blocking=True))
