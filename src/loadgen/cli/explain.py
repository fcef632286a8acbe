"""`loadgen explain`: one workload by every route. This must stay quick to import."""

from dataclasses import replace
from typing import TYPE_CHECKING

import click

from loadgen.cli.flags import FLAGS, GROUPS, Flag
from loadgen.errors import LoadgenError

if TYPE_CHECKING:
    from loadgen.cli.given import Given
    from loadgen.plan import Plan

_MAX_DURATION_S = 5.0
_C_API = ("triton_server_directory", "model_repository")
_HTTP_PORT, _GRPC_PORT = 8000, 8001


def shared(*names: str) -> list[Flag]:
    """Flags of the measuring command, by their own names or their groups'."""
    by_name = {flag.name: flag for flag in FLAGS}
    return [flag for name in names for flag in GROUPS.get(name) or [by_name[name]]]


def _like(name: str, text: str) -> Flag:
    (flag,) = shared(name)
    return Flag(" ".join(flag.opts), flag.metavar, text, type=flag.type)


@click.command(
    params=[
        *shared("model", "model_version"),
        _like("url", "The HTTP address. Default: localhost:8000, unless --grpc-url is given."),
        Flag("--grpc-url", "ADDRESS", "Default: port 8001, where HTTP is on port 8000."),
        *shared("header", "timeout", *_C_API),
        _like("concurrency_range", "One number: requests in flight. Default: 1."),
        _like("max_duration", f"The longest that a route is measured. Default: {_MAX_DURATION_S:g}."),
        *shared("precision", "duration", "warmup_request_count", "workers", "bls_composing_models", "Data"),
        *shared("sequence_length", "output_shared_memory_size", "cuda_device", "max_error_rate"),
        *shared("output", "format", "TLS"),
    ],
    no_args_is_help=True,
    context_settings={"allow_extra_args": True, "max_content_width": 120},
)
@click.pass_context
def explain(ctx: click.Context, /, **_: object) -> int:
    """Say what JSON, gRPC, copies and the SDK each cost.

    Runs one workload by every route that is available. With --triton-server-directory and --model-repository, that
    includes Triton's C API.
    """
    from loadgen.cli.experiments import run_experiment
    from loadgen.cli.given import Given
    from loadgen.reports.wording import timer
    from loadgen.run.explain import Explainer

    given = Given.from_context(ctx)
    plans, command = starts(given), ["explain", *given.arguments()]
    if "grpc_url" in given:  # Given knows only the measuring command's flags, and hides credentials as it spells them.
        command += ["--grpc-url", Given({"url": given["grpc_url"]}).arguments()[1]]
    return run_experiment(given, lambda observer: Explainer(plans, observer, timer, command))


def starts(given: "Given") -> "dict[str, Plan | str]":
    """The plan that each kind of route starts from, or why there is none."""
    from loadgen.cli.given import Given
    from loadgen.cli.planning import make_plan

    def plan(left_out: str, **more: object) -> "Plan":
        own = {name: value for name, value in given.items() if name not in _C_API and not name.startswith(left_out)}
        flags = Given(({} if "duration" in own else {"max_duration": _MAX_DURATION_S}) | own | more)
        memory = flags.pick(output_bytes="output_shared_memory_size", cuda_device="cuda_device")
        for name in ("output_shared_memory_size", "cuda_device"):
            flags.pop(name, None)
        made = make_plan(flags)
        if made.service.kind == "triton":  # With the C API, the network's flags are idle as a matter of course.
            given.warnings += [warning for warning in flags.warnings if warning not in given.warnings]
        return replace(made, transport=replace(made.transport, **memory))

    if ":" in given.get("concurrency_range", ""):
        raise LoadgenError("loadgen explain holds one load.\nGive --concurrency-range a single number.")
    plans: dict[str, Plan | str] = {
        "http": "give the HTTP address with -u",
        "grpc": "give the gRPC address with --grpc-url",
        "c-api": "give --triton-server-directory and --model-repository",
    }
    if "url" in given or "grpc_url" not in given:
        if given.get("url", "").lower().startswith("grpc"):
            raise LoadgenError("-u is the HTTP address here.\nGive the gRPC one with --grpc-url.")
        http = plans["http"] = plan("ssl_grpc")
        first, *others = http.connection.endpoints
        # Beside another port, or behind a proxy, 8001 may well be a different server.
        if "grpc_url" not in given and first.port == _HTTP_PORT and not (others or first.secure or first.prefix):
            grpc = plan("ssl_https", protocol="grpc", url=replace(first, port=_GRPC_PORT).authority)
            plans["grpc"] = replace(grpc, connection=replace(grpc.connection, headers=http.connection.headers))
    if "grpc_url" in given:
        plans["grpc"] = plan("ssl_https", protocol="grpc", url=given["grpc_url"])
    if paths := {name: given[name] for name in _C_API if name in given}:
        plans["c-api"] = plan("ssl", service_kind="triton_c_api", **paths)
    return plans
