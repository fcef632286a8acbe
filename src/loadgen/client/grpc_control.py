"""A client's control calls over gRPC, without grpcio, which hangs or crashes in the child of a process that used it."""

import asyncio
from typing import Any

from google.protobuf.json_format import MessageToDict, ParseDict
from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2

from loadgen.client.async_transport import GrpcCall
from loadgen.client.slots import Outcome
from loadgen.errors import BAD_REPLY, TIMEOUT, Failure
from loadgen.plan import Connection, Endpoint
from loadgen.targets.connection import address, grpc_head
from loadgen.targets.kserve.control import Control, ControlError
from loadgen.targets.kserve.grpc import SERVICE
from loadgen.wire.grpc import PREFIX, Channel, framed
from loadgen.wire.link import LinkPool

# For each tritonclient method that a client needs: its RPC, and the request's field for each argument.
_RPCS = {
    "get_server_metadata": ("ServerMetadata",),
    "get_model_metadata": ("ModelMetadata", "name", "version"),
    "get_model_config": ("ModelConfig", "name", "version"),
    "get_model_repository_index": ("RepositoryIndex",),
    "get_system_shared_memory_status": ("SystemSharedMemoryStatus",),
    "get_cuda_shared_memory_status": ("CudaSharedMemoryStatus",),
    "register_system_shared_memory": ("SystemSharedMemoryRegister", "name", "key", "byte_size"),
    "register_cuda_shared_memory": ("CudaSharedMemoryRegister", "name", "raw_handle", "device_id", "byte_size"),
    "unregister_system_shared_memory": ("SystemSharedMemoryUnregister", "name"),
    "unregister_cuda_shared_memory": ("CudaSharedMemoryUnregister", "name"),
}


class GrpcControl(Control):
    """Control calls are few, so each has a connection of its own."""

    def __init__(self, connection: Connection, endpoint: Endpoint) -> None:
        self.connection, self.endpoint = connection, endpoint
        self._address = address(connection, endpoint)

    async def close(self) -> None:
        """No connection outlasts its call."""

    async def _call(self, action: str, method: str, *arguments: object, **options: object) -> Any:
        rpc, *fields = _RPCS[method]
        values = [each.decode() if isinstance(each, bytes) else each for each in arguments]  # Bytes come as base64.
        request = ParseDict(dict(zip(fields, values, strict=True)), getattr(service_pb2, f"{rpc}Request")())
        outcome = await self._exchange(rpc, request.SerializeToString())
        if isinstance(outcome, Failure):
            raise ControlError(action, outcome)
        try:
            response = getattr(service_pb2, f"{rpc}Response").FromString(outcome[0])
        except DecodeError:
            raise ControlError(action, Failure(BAD_REPLY, f"the reply is not a {rpc}Response")) from None
        return MessageToDict(response, preserving_proto_field_name=True)

    async def _exchange(self, rpc: str, message: bytes) -> Outcome:
        outcomes: asyncio.Queue[Outcome] = asyncio.Queue()
        wire = LinkPool(self._address, self.connection.timeout_s)
        head = grpc_head(self.connection, self.endpoint, f"{SERVICE}/{rpc}")
        call = GrpcCall(Channel(wire, head), outcomes.put_nowait)
        try:
            async with asyncio.timeout(self.connection.timeout_s):
                call.request(framed([message]), PREFIX.size + len(message))
                return await outcomes.get()
        except TimeoutError:
            return Failure(TIMEOUT, f"{self.endpoint} did not answer in time")
        finally:
            call.cancel()
            wire.close()
