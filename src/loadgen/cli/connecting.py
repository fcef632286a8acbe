"""The flags that say where the server is and how to reach it."""

import re
from dataclasses import replace

from loadgen.cli.given import Given
from loadgen.errors import LoadgenError
from loadgen.plan import Connection, Endpoint, Plan, Protocol, Tls, Transport
from loadgen.targets.addresses import parse_headers, parse_url, parse_urls

_GRPC_TLS = {
    "ca_file": "ssl_grpc_root_certifications_file",
    "certificate_file": "ssl_grpc_certificate_chain_file",
    "key_file": "ssl_grpc_private_key_file",
}
_HTTPS = {
    "ca_file": "ssl_https_ca_certificates_file",
    "certificate_file": "ssl_https_client_certificate_file",
    "key_file": "ssl_https_private_key_file",
    "certificate_type": "ssl_https_client_certificate_type",
    "key_type": "ssl_https_private_key_type",
    "verify_peer": "ssl_https_verify_peer",
    "verify_host": "ssl_https_verify_host",
}


def connection(given: Given, addresses: str) -> Connection:
    urls = parse_urls("-u", addresses)
    # perf_analyzer lets http:// stand before a gRPC address, so -i has the last word.
    protocol: Protocol = given.get("protocol") or urls[0].protocol or "http"
    if protocol == "http" and any(url.protocol == "grpc" for url in urls):
        raise LoadgenError("-u gives a gRPC address, but the protocol is HTTP.\nUse -i grpc, or only http:// URLs.")
    if protocol == "grpc":
        given.idle("over gRPC", *_HTTPS.values())
    else:
        given.idle("over HTTP", "ssl_grpc_use_ssl", *_GRPC_TLS.values())
    endpoints = tuple(dict.fromkeys(url.endpoint(protocol, "ssl_grpc_use_ssl" in given) for url in urls))
    if protocol == "grpc" and any(endpoint.prefix for endpoint in endpoints):
        raise LoadgenError("a gRPC address has no path.\nGive -u host:port.")
    if not any(endpoint.secure for endpoint in endpoints):
        how = "--ssl-grpc-use-ssl" if protocol == "grpc" else "an https:// URL"
        given.idle(f"without {how}", "tls_server_name", *_GRPC_TLS.values(), *_HTTPS.values())

    headers = parse_headers(given.get("header", ()), protocol)
    if len({url.authorization for url in urls}) > 1:
        raise LoadgenError("the addresses of -u have different credentials.\nGive all the same, or use -H.")
    if urls[0].authorization is not None:
        headers.setdefault("authorization", urls[0].authorization)
    settings = given.pick(**(_GRPC_TLS if protocol == "grpc" else _HTTPS), server_name="tls_server_name")
    tls = Tls(**settings | {name: settings[name] != "0" for name in ("verify_peer", "verify_host") if name in settings})
    if tls.server_name is not None and not re.fullmatch(r"([-\w:]{1,63}(\.|\Z))+", tls.server_name, re.ASCII):
        raise LoadgenError("--tls-server-name is not a host name.\nGive one such as triton.example.com.")
    if tls.key_file and not tls.certificate_file:
        raise LoadgenError("a private key is given with no client certificate.\nGive both.")
    return Connection(protocol, endpoints, tls, headers, **given.pick(timeout_s="timeout"))


def transport(given: Given, protocol: Protocol) -> Transport:
    if protocol == "http":
        if "streaming" in given:
            raise LoadgenError("--streaming needs gRPC.\nAdd -i grpc.")
        given.idle("over HTTP", "grpc_compression_algorithm")
        given.idle("over HTTP, which has a connection for each request in flight", "connections")
    else:
        given.idle("over gRPC", "input_tensor_format", "output_tensor_format")
    memory = given.get("shared_memory", "none")
    if memory == "none":
        given.idle("without --shared-memory", "output_shared_memory_size")
    else:
        given.idle("with --shared-memory", "input_tensor_format", "output_tensor_format")
    if memory != "cuda":
        given.idle("without --shared-memory cuda", "cuda_device")
    if given.get("client") == "tritonclient":
        given.idle("with --client tritonclient", "connections", "no_gather")
    named = given.pick(
        client="client",
        streaming="streaming",
        input_format="input_tensor_format",
        output_format="output_tensor_format",
        compression="grpc_compression_algorithm",
        connections="connections",
        cuda_device="cuda_device",
        output_bytes="output_shared_memory_size",
    )
    return Transport(**named, shared_memory=memory, gather="no_gather" not in given)


def metrics_url(given: Given, server: Endpoint) -> str | None:
    if "collect_metrics" not in given:
        given.idle("without --collect-metrics", "metrics_url", "metrics_interval")
        return None
    if "metrics_url" not in given:
        return f"http://{Endpoint(server.host, 8002)}/metrics"
    url = parse_url("--metrics-url", given["metrics_url"])
    if url.authorization is not None:
        raise LoadgenError("--metrics-url takes no credentials, since it is saved with the result.\nUse -H.")
    endpoint = url.endpoint("http", False)
    return f"{'https' if endpoint.secure else 'http'}://{endpoint}{'' if endpoint.prefix else '/metrics'}"


def variants(given: Given, plan: Plan) -> dict[str | None, Plan]:
    """The plan alone, or by name with the other target of --versus, which is held against it."""
    if "versus" not in given:
        return {None: plan}
    text = given["versus"]
    name, _, version = text.partition(":")
    # A version and a port look alike. No model has a thousand versions and a name like a host's.
    hostlike = name == "localhost" or "." in name or name.startswith("[")
    if re.search("://|[,@]", text) or (hostlike and version and not version.startswith("0") and len(version) > 3):
        given.setdefault("protocol", plan.connection.protocol)
        other = replace(plan, connection=connection(given, text))
        names = [",".join(map(str, each.connection.endpoints)) for each in (plan, other)]
    else:
        other = replace(plan, model=name or plan.model, version=version)
        names = [each.model + (f":{each.version}" if each.version else "") for each in (plan, other)]
    if names[0] == names[1]:
        names[1] += " again"
    return dict(zip(names, (plan, other), strict=True))
