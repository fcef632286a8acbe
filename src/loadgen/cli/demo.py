"""`loadgen demo`: a real Triton with two small models, measured or left running."""

import shlex
import signal
import sys
from collections.abc import Callable
from contextlib import suppress

import click

from loadgen.errors import LoadgenError

_SWEEP = "-m yolo -i grpc --shared-memory system --concurrency-range 40:100:10 --max-duration 5"


def make_demo(measure: Callable[[list[str]], int]) -> click.Command:
    @click.command()
    @click.option("--serve", is_flag=True, help="Leave the server up, on ports 8000 to 8002 when they are free.")
    def demo(serve: bool) -> int:
        """Start a real Triton and measure a small detector on it.

        The first time, this downloads NVIDIA's nvidia-pytriton wheel into ~/.cache/loadgen.
        """
        from loadgen.demo import server
        from loadgen.demo.fetch import fetch

        installation = fetch(_progress)
        _progress("Starting Triton")
        models, ports = (["yolo", "paced"], server.usual_ports()) if serve else (["yolo"], ())
        with server.serve(installation, server.MODELS, models, ports=ports) as triton:
            _progress("")
            if serve:
                return _wait(triton.http, triton.grpc, triton.process.wait)
            arguments = [*_SWEEP.split(), "-u", triton.grpc]
            click.echo(f"$ loadgen {shlex.join(arguments)}\n")
            return measure([*arguments, "--format", "table"])

    return demo


def _progress(line: str) -> None:
    if sys.stderr.isatty():
        click.echo(f"\r\x1b[K{line}", nl=False, err=True)
    elif line:
        click.echo(line, err=True)


def _wait(http: str, grpc: str, wait: Callable[[], int]) -> int:
    url = "" if http.endswith(":8000") else f" -u {http}"
    click.echo(
        f"Triton serves yolo and paced: HTTP at {http}, gRPC at {grpc}. Ctrl-C stops it.\n"
        "In another terminal, try:\n"
        f"  loadgen -m yolo{url} --shared-memory system --concurrency-range 40:100:10\n"
        f"  loadgen -m paced{url} --slo 'p99<30ms'"
    )
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        raise LoadgenError(f"Triton stopped by itself, with status {wait()}.")
    return 0
