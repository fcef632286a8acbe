"""The flags that say what kind of service answers, and which others then have no meaning."""

import os
from dataclasses import replace

from loadgen.cli import connecting
from loadgen.cli.flags import GROUPS, REFUSED_KINDS
from loadgen.cli.given import Given, spell
from loadgen.errors import LoadgenError
from loadgen.plan import Connection, Protocol, Service, Transport
from loadgen.targets.addresses import parse_headers

_C_API = ("triton_server_directory", "model_repository")
_OPENAI = ("endpoint", "prompt_tokens", "output_tokens", "session_concurrency")


def _names(*groups: str) -> list[str]:
    return [str(flag.name) for group in groups for flag in GROUPS[group]]


def service(given: Given) -> Service:
    kind = given.get("service_kind", "triton").lower()
    if kind in REFUSED_KINDS:
        raise LoadgenError(f"--service-kind {kind} is not supported. {REFUSED_KINDS[kind]}")
    if kind not in ("triton", "triton_c_api", "openai"):
        raise LoadgenError(f"--service-kind {kind!r} is unknown.\nGive triton, triton_c_api or openai.")
    for needed, names in (("triton_c_api", _C_API), ("openai", _OPENAI)):
        if kind != needed and (misplaced := [name for name in names if name in given]):
            raise LoadgenError(f"{spell(misplaced[0])} needs --service-kind {needed}.")
    if kind == "triton_c_api":
        if missing := [spell(name) for name in _C_API if name not in given]:
            raise LoadgenError(f"--service-kind triton_c_api needs {' and '.join(missing)}.")
        network = ["url", "protocol", "header", "workers", "ray_address", "collect_metrics"]
        given.idle("with the C API", *network, *_names("Transport", "TLS", "Tracing, set on the server"))
        given.refuse_with("service_kind", "versus")
        return Service(kind, given["triton_server_directory"], given["model_repository"])
    if kind == "triton":
        return Service()
    if given.get("protocol") == "grpc":
        raise LoadgenError("an OpenAI endpoint speaks HTTP.\nLeave out -i grpc.")
    tensors = [name for name in _names("Transport") if name not in ("streaming", "no_gather")]
    tensors += ["model_version", "shape", "batch_size", "string_length", "string_data", "bls_composing_models"]
    given.idle(
        "with an OpenAI endpoint", *tensors, "request_parameter", "vary_inputs", *_names("Tracing, set on the server")
    )
    named = given.pick(prompt_tokens="prompt_tokens", output_tokens="output_tokens")
    return Service(
        kind, path=given.get("endpoint", Service.path).strip("/"), sessions="session_concurrency" in given, **named
    )


def transport(given: Given, service: Service, protocol: Protocol) -> Transport:
    if service.kind != "triton":
        return Transport(streaming="streaming" in given, gather="no_gather" not in given)
    if given.get("shared_memory", "none") == "none":
        given.idle("without --shared-memory", "shared_memory_use")
    return replace(connecting.transport(given, protocol), **given.pick(memory_use="shared_memory_use"))


def with_key(given: Given, connection: Connection) -> Connection:
    if "api_key_env" not in given:
        return connection
    key = os.environ.get(given["api_key_env"], "").strip()
    if not key:  # The name is not shown, since it may be the key itself.
        raise LoadgenError("--api-key-env names an environment variable that is not set.\nGive its name, not the key.")
    header = parse_headers([f"authorization: Bearer {key}"], connection.protocol)
    return replace(connection, headers=connection.headers | header)
