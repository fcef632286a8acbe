"""The control half of a target: everything that is asked of one server, apart from inference."""

import asyncio
import base64
from collections.abc import Mapping
from typing import Any

from loadgen.errors import Failure, LoadgenError
from loadgen.inputs.signature import Document
from loadgen.memory.regions import Handle
from loadgen.plan import Connection, Endpoint
from loadgen.targets.kserve.sdk_clients import async_client, call_headers, failure_of
from loadgen.targets.tls import address


class ControlError(LoadgenError):
    def __init__(self, action: str, failure: Failure) -> None:
        super().__init__(f"cannot {action}: {failure.message}")
        self.failure = failure


class Control:
    """Every call has the plan's headers and timeout, and raises ControlError."""

    def __init__(self, connection: Connection, endpoint: Endpoint) -> None:
        self.connection, self.endpoint = connection, endpoint
        address(connection, endpoint)  # Names a bad certificate file, which gRPC would not.
        self._client = async_client(connection, endpoint)

    async def close(self) -> None:
        await self._client.close()

    async def _call(self, action: str, method: str, *arguments: object) -> Any:
        options: dict[str, object] = {"headers": call_headers(self.connection)}
        if self.connection.protocol == "grpc" and method.startswith(("get_", "update_")):
            options["as_json"] = True
        try:
            async with asyncio.timeout(self.connection.timeout_s):
                return await getattr(self._client, method)(*arguments, **options)
        except Exception as error:
            raise ControlError(action, failure_of(error, self.endpoint)) from None

    async def _document(self, action: str, method: str, *arguments: object) -> Document:
        document = await self._call(action, method, *arguments)
        if not isinstance(document, dict):
            raise ControlError(action, failure_of(ValueError("it is not a JSON object"), self.endpoint))
        return document

    async def server(self) -> Document:
        return await self._document("read the server's metadata", "get_server_metadata")

    async def metadata(self, model: str, version: str) -> Document:
        return await self._document(f"read the metadata of model '{model}'", "get_model_metadata", model, version)

    async def config(self, model: str, version: str) -> Document:
        config = await self._document(f"read the config of model '{model}'", "get_model_config", model, version)
        return config.get("config", {}) if self.connection.protocol == "grpc" else config

    async def index(self) -> list[Document]:
        return _entries(await self._call("list the models", "get_model_repository_index"), "models")

    async def statistics(self, model: str, version: str) -> list[Document]:
        answer = await self._call("read the server's statistics", "get_inference_statistics", model, version)
        return _entries(answer, "model_stats")

    async def trace(self, settings: Mapping[str, tuple[str, ...]]) -> None:
        values = {name: list(value) if name == "trace_level" else value[0] for name, value in settings.items()}
        await self._call("change the trace settings", "update_trace_settings", "", values)

    async def regions(self, kind: str) -> list[str]:
        answer = await self._call(f"list {kind} shared memory", f"get_{kind}_shared_memory_status")
        return [str(region.get("name")) for region in _entries(answer, "regions")]

    async def register(self, handle: Handle) -> None:
        action, method = f"register {handle.kind} shared memory", f"register_{handle.kind}_shared_memory"
        if handle.kind == "system":
            await self._call(action, method, handle.name, f"/{handle.name}", handle.size)
        else:
            await self._call(action, method, handle.name, base64.b64encode(handle.ipc), handle.device, handle.size)

    async def unregister(self, kind: str, name: str) -> None:
        assert name, "an empty name would unregister every client's regions"
        await self._call(f"unregister region '{name}'", f"unregister_{kind}_shared_memory", name)


def _entries(answer: object, key: str) -> list[Document]:
    """HTTP gives a list where gRPC gives a list or a map under a key."""
    entries = answer.get(key, []) if isinstance(answer, dict) else answer
    entries = list(entries.values()) if isinstance(entries, dict) else entries
    return [entry for entry in entries if isinstance(entry, dict)] if isinstance(entries, list) else []
