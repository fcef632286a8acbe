"""All that needs a real GPU, in one go: the GPU tests, the headline sweep, and CUDA regions beside perf_analyzer.

    python -m benchmarks.gpu [PART...]

It prints the tables for docs/performance.md, and exits with 1 if a part fails. A missed target is only reported.
"""

import argparse
import platform
import subprocess
import sys
import time
import traceback
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.rig import CORES, LOADGEN, alternate, cost, spread, table
from benchmarks.speed import theirs, tool
from benchmarks.tools import report
from loadgen.demo.fetch import MODELS, fetch
from loadgen.demo.server import serve
from loadgen.errors import LoadgenError
from loadgen.memory.cuda import select_gpu

HEADLINE = "-m yolo --shared-memory cuda --concurrency-range 40:100:10"
LOAD = "-i grpc --concurrency-range 64"
MOST_CPU_RATIO, LEAST_THROUGHPUT_RATIO = 0.1, 1.0
CORES_EACH = min(8, len(CORES) // 2)


def tests(rounds: int) -> None:
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", f"--numprocesses={min(4, len(CORES))}"]
    subprocess.run(command, cwd=Path(__file__).parents[1], check=True)


def sweep(rounds: int) -> None:
    with serve(fetch(report), MODELS, ["yolo"]) as server:
        arguments = [*HEADLINE.split(), "-u", server.http, "--max-duration", "8", "--format", "table"]
        print(f"\n$ loadgen {' '.join(arguments)}", flush=True)
        done = subprocess.run([*LOADGEN, *arguments])
    if done.returncode != 2:  # A level that is not stable after 8 s is no failure.
        done.check_returncode()


def compare(rounds: int) -> None:
    """perf_analyzer's cheapest mode need not be its fastest, and each is held against loadgen."""

    def row(kind: str) -> list[str]:
        flags = f"{LOAD} --shared-memory {kind}"
        commands = {"loadgen": tool(LOADGEN, "image", f"{flags} --workers 1"), **theirs("image", flags)}
        costs = alternate({name: partial(cost, each, "image", CORES_EACH) for name, each in commands.items()}, rounds)
        our_cpu, *their_cpu = ([each.cpu_us for each in trials] for trials in costs.values())
        our_rate, *their_rate = ([each.throughput for each in trials] for trials in costs.values())
        cheapest, fastest = min(their_cpu, key=median), max(their_rate, key=median)
        cpu_ratio, rate_ratio = median(our_cpu) / median(cheapest), median(our_rate) / median(fastest)
        met = cpu_ratio <= MOST_CPU_RATIO and rate_ratio >= LEAST_THROUGHPUT_RATIO
        target = (
            f"{MOST_CPU_RATIO} and {LEAST_THROUGHPUT_RATIO}: {'met' if met else 'MISSED'}" if kind == "cuda" else ""
        )
        cpu = spread(our_cpu, 1), spread(cheapest, 1), f"**{cpu_ratio:.2f}**"
        return [kind, *cpu, spread(our_rate), spread(fastest), f"**{rate_ratio:.2f}**", target]

    header = ["regions", "loadgen, CPU µs", "perf_analyzer", "ratio", "loadgen, requests/s", "perf_analyzer", "ratio"]
    table([*header, "target"], map(row, ("system", "cuda")))


def uses(rounds: int) -> None:
    def rows() -> Iterator[list[str]]:
        ways = [f"--shared-memory-use {use} --workers 1" for use in ("copy", "register")]
        for way in ways + [f"--workers {count}" for count in (2, 4) if count <= CORES_EACH]:
            measured = cost(tool(LOADGEN, "image", f"{LOAD} --shared-memory cuda {way}"), "image", CORES_EACH)
            yield [f"`{way}`", f"{measured.cpu_us:,.1f}", f"{measured.throughput:,.0f}"]

    table(["CUDA regions, one trial each", "CPU per request, µs", "requests/s"], rows())


def describe_machine() -> str:
    runtime = select_gpu(0)
    import cupy

    name, driver = runtime.getDeviceProperties(0)["name"].decode(), runtime.driverGetVersion()
    return (
        f"GPU: {name}, with a driver for CUDA {driver // 1000}.{driver % 1000 // 10}. CuPy {cupy.__version__}, "
        f"Python {platform.python_version()}. Cores for the server and for the client: {CORES_EACH} each."
    )


def main() -> int:
    parts = {part.__name__: part for part in (tests, sweep, compare, uses)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if len(CORES) < 2 or options.rounds < 1 or not set(options.parts) <= parts.keys():
        parser.error(f"this needs two cores, a round or more, and parts from: {', '.join(parts)}")
    try:
        print(describe_machine(), flush=True)
    except LoadgenError as error:
        sys.exit(f"error: {error}")
    began_s, failed = time.monotonic(), []
    for name in options.parts or parts:
        try:
            parts[name](options.rounds)
        except Exception:  # Time on a GPU may be short, so the other parts still run.
            traceback.print_exc()
            failed.append(name)
    print(f"\nIt took {time.monotonic() - began_s:.0f} s. Failed: {', '.join(failed) or 'nothing'}.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
