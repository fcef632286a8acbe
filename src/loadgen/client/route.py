"""Where requests go, and what a reply means, whoever carries them."""

from dataclasses import dataclass

from loadgen.client.settings import Settings
from loadgen.client.slots import Outcome
from loadgen.errors import BAD_REPLY, Failure
from loadgen.targets import http_messages
from loadgen.wire.grpc import request_headers
from loadgen.wire.http1 import Head
from loadgen.wire.link import Address

_METHOD = "/inference.GRPCInferenceService/ModelInfer"


@dataclass(frozen=True)
class Route:
    settings: Settings
    address: Address

    @property
    def grpc(self) -> bool:
        return self.settings.connection.protocol == "grpc"

    def grpc_headers(self) -> list[tuple[bytes, bytes]]:
        connection, endpoint = self.settings.connection, self.settings.endpoint
        metadata = dict(connection.headers)
        authority = metadata.pop("host", connection.tls.server_name or endpoint.authority)
        return request_headers(authority, _METHOD, endpoint.secure, list(metadata.items()))

    def grpc_outcome(self, failure: Failure | None, message: bytes | None) -> Outcome:
        if failure is not None or message is None:
            return failure or Failure(BAD_REPLY, "the call ended with no reply")
        return message, None

    def http_outcome(self, head: Head, body: bytes) -> Outcome:
        if head.status == 200:
            return body, head.headers.get(b"inference-header-content-length")
        endpoint = self.settings.endpoint
        url = f"{'https' if endpoint.secure else 'http'}://{endpoint}"
        return Failure(f"http_{head.status}", http_messages.refusal(head.status, body.decode(errors="replace"), url))
