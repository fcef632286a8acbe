"""Where a request goes, and the headers that it starts with, for the senders and `loadgen.Client` alike."""

from urllib.parse import quote

from loadgen.plan import Connection, Endpoint
from loadgen.wire.grpc import request_headers


def infer_path(endpoint: Endpoint, model: str, version: str) -> str:
    version = f"/versions/{quote(version, safe='')}" if version else ""
    return f"{endpoint.prefix}/v2/models/{quote(model, safe='')}{version}/infer"


def http_url(endpoint: Endpoint, path: str) -> str:
    return f"{'https' if endpoint.secure else 'http'}://{endpoint.authority}{path}"


def http_head(connection: Connection, endpoint: Endpoint, path: str, binary: bool) -> bytes:
    """All but the lengths and the blank line."""
    headers = {"host": endpoint.authority, "content-type": f"application/{'octet-stream' if binary else 'json'}"}
    lines = "".join(f"{name}: {value}\r\n" for name, value in (headers | connection.headers).items())
    return f"POST {path} HTTP/1.1\r\n{lines}".encode()


def grpc_head(
    connection: Connection, endpoint: Endpoint, method: str = "ModelInfer", compression: str = "none"
) -> list[tuple[bytes, bytes]]:
    metadata = dict(connection.headers)
    authority = metadata.pop("host", connection.tls.server_name or endpoint.authority)
    if compression != "none":
        metadata["grpc-encoding"] = compression
    path = f"/inference.GRPCInferenceService/{method}"
    return request_headers(authority, path, endpoint.secure, list(metadata.items()))
