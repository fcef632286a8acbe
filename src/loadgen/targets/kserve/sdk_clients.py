"""tritonclient's clients with a plan's connection settings, and its exceptions as failures."""

import ssl
from functools import partial
from typing import Any

from loadgen.errors import BAD_REPLY, CONNECTION, REFUSED, TIMEOUT, Failure
from loadgen.plan import Connection, Endpoint
from loadgen.targets.kserve.http_messages import refusal
from loadgen.targets.tls import address
from loadgen.wire.link import describe

OWN_ARGUMENTS = ("priority", "timeout")  # Request parameters that the SDK takes only as arguments of these names.


def async_client(connection: Connection, endpoint: Endpoint) -> Any:
    if connection.protocol == "grpc":
        import tritonclient.grpc.aio

        return tritonclient.grpc.aio.InferenceServerClient(**grpc_options(connection, endpoint))
    import tritonclient.http.aio

    client = tritonclient.http.aio.InferenceServerClient(
        str(endpoint),
        conn_limit=0,
        conn_timeout=None,
        ssl=endpoint.secure,
        ssl_context=address(connection, endpoint).tls or True,
    )
    for verb in ("get", "post"):  # aiohttp would take the user's headers along to whatever host a redirect names.
        setattr(client._stub, verb, partial(getattr(client._stub, verb), allow_redirects=False))
    return client


def grpc_options(connection: Connection, endpoint: Endpoint) -> dict[str, Any]:
    tls = connection.tls
    channel: dict[str, int | str] = {
        "grpc.max_send_message_length": -1,
        "grpc.max_receive_message_length": -1,
        "grpc.enable_http_proxy": 0,  # Our own connections are direct, and every call should take the same way.
        "grpc.max_reconnect_backoff_ms": 1000,
    }
    if tls.server_name:
        channel["grpc.ssl_target_name_override"] = tls.server_name
    if "host" in connection.headers:
        channel["grpc.default_authority"] = connection.headers["host"]
    return {
        "url": endpoint.authority,
        "ssl": endpoint.secure,
        "root_certificates": tls.ca_file or ssl.get_default_verify_paths().cafile,  # Not grpcio's own roots.
        "private_key": tls.key_file or tls.certificate_file,
        "certificate_chain": tls.certificate_file,
        "channel_args": list(channel.items()),
    }


def call_headers(connection: Connection) -> dict[str, str]:
    """A new dictionary each time, because tritonclient writes to it."""
    grpc = connection.protocol == "grpc"
    return {name: value for name, value in connection.headers.items() if not (grpc and name == "host")}


def failure_of(error: BaseException, endpoint: Endpoint) -> Failure:
    from tritonclient.utils import InferenceServerException

    if isinstance(error, TimeoutError):
        return Failure(TIMEOUT, f"{endpoint} did not answer in time")
    if not isinstance(error, InferenceServerException):
        if isinstance(error, OSError) or type(error).__module__.startswith("aiohttp"):
            return Failure(CONNECTION, f"the connection to {endpoint} was lost ({describe(error)})")
        return Failure(BAD_REPLY, f"the reply from {endpoint} cannot be read ({error})")
    status, message = error.status(), str(error.message())
    if status is None:
        return Failure(REFUSED, message)
    if status.isdigit():
        url = f"{'https' if endpoint.secure else 'http'}://{endpoint}"
        body = error.debug_details()  # Set when the body is not KServe's.
        return Failure(f"http_{status}", message if body is None else refusal(int(status), body, url))
    cause = "grpc_" + status.removeprefix("StatusCode.").lower()
    broken = ("socket closed", "failed to connect", "connection reset", "recvmsg", "sendmsg", "end of tcp stream")
    if cause == "grpc_unavailable" and any(sign in message.lower() for sign in broken):
        return Failure(CONNECTION, f"the connection to {endpoint} was lost ({message})")
    return Failure(cause, message)
