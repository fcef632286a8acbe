"""`loadgen burst`: which batches form of requests that are released at once. This must stay quick to import."""

from dataclasses import replace

import click

from loadgen.cli.explain import shared
from loadgen.cli.flags import Flag

_REQUESTS = _REPEATS = 5
_MOST_REQUESTS = 10_000


@click.command(
    params=[
        *shared("model", "model_version"),
        Flag("-n requests", "N", f"Requests in a burst. Default: {_REQUESTS}.", type=click.IntRange(1, _MOST_REQUESTS)),
        Flag("--repeat", "K", f"How many bursts. Default: {_REPEATS}.", type=shared("repeat")[0].type),
        *shared("url", "protocol", "header", "timeout", "streaming", "shared_memory", "output_shared_memory_size"),
        *shared("cuda_device", "no_gather", "Data", "max_error_rate", "output", "format", "TLS"),
    ],
    no_args_is_help=True,
    context_settings={"allow_extra_args": True, "max_content_width": 120},
)
@click.pass_context
def burst(ctx: click.Context, /, **_: object) -> int:
    """Release requests at once, and show the batches that form."""
    from loadgen.cli.experiments import run_experiment
    from loadgen.cli.given import Given
    from loadgen.cli.planning import make_plan
    from loadgen.run.explain import Bursts

    given = Given.from_context(ctx)
    count = given.get("requests", _REQUESTS)
    command = ["burst", *given.arguments(), "-n", str(count)]
    given.setdefault("repeat", _REPEATS)
    given.update(concurrency_range=str(count), request_count=count, workers="1")  # Several would not start together.
    plan = make_plan(given)
    plan = replace(plan, load=replace(plan.load, burst=True))
    return run_experiment(given, lambda observer: Bursts({None: plan}, observer, command=command))
