"""How near `loadgen.Client` comes to the load generator, and what it saves against tritonclient.

    python -m benchmarks.client [--seconds 2] [--rounds 3]

The server and the client each have half of the cores. Every run is a new process, the two sides of a pair take turns,
and each request carries other data than the one before. Exits with 1 if a target is missed.
"""

import argparse
import asyncio
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from itertools import count
from typing import Any, Literal

import numpy as np
import tritonclient.grpc
import tritonclient.grpc.aio
import tritonclient.http
import tritonclient.http.aio

import loadgen
from benchmarks.tools import null_server, report

WARM_UP_S = 0.5
TENSORS = {"tiny": ("FP32", np.float32, (16,)), "image": ("FP16", np.float16, (3, 384, 640))}
LEAST_THROUGHPUT, MOST_CPU = 0.8, 0.5


@dataclass(frozen=True)
class Case:
    model: Literal["tiny", "image"]
    protocol: Literal["grpc", "http"]
    way: Literal["asyncio", "blocking"]
    in_flight: int
    url: str = ""
    seconds: float = 0


CASES = [
    Case("image", "grpc", "asyncio", 4),
    Case("image", "grpc", "blocking", 4),
    Case("image", "grpc", "blocking", 1),
    Case("tiny", "grpc", "asyncio", 32),
    Case("tiny", "grpc", "asyncio", 1),
    Case("tiny", "grpc", "blocking", 1),
    Case("tiny", "http", "asyncio", 32),
    Case("tiny", "http", "blocking", 1),
]


@cache
def source(model: str) -> np.ndarray:
    """All callers copy from one array, as the load generator's slots do, so that both sides fill as much cache."""
    _, dtype, shape = TENSORS[model]
    return np.random.default_rng(0).random(shape).astype(dtype)


def fresh_arrays(case: Case, seconds: float) -> Iterator[np.ndarray]:
    """The array, changed for each request until the time is up."""
    array = source(case.model)
    words, end = array.reshape(-1).view(np.uint32), time.monotonic() + seconds
    for number in count():
        if time.monotonic() >= end:
            return
        words[0] = number
        yield array


def figure(case: Case, requests: int, wall_s: float, cpu_s: float) -> float:
    """Requests a second for `image`, and CPU microseconds of all threads for each request for `tiny`."""
    return requests / wall_s if case.model == "image" else cpu_s / requests * 1e6


def block(case: Case, infer: Callable[[np.ndarray], Any]) -> float:
    def caller(seconds: float) -> int:
        return sum(infer(array).size > 0 for array in fresh_arrays(case, seconds))

    with ThreadPoolExecutor(case.in_flight) as threads:
        spread = threads.map if case.in_flight > 1 else map
        sum(spread(caller, [WARM_UP_S] * case.in_flight))
        wall, cpu = time.monotonic(), time.process_time()
        requests = sum(spread(caller, [case.seconds] * case.in_flight))
        return figure(case, requests, time.monotonic() - wall, time.process_time() - cpu)


async def gather(case: Case, infer: Callable[[np.ndarray], Any]) -> float:
    async def caller(seconds: float) -> int:
        return sum([(await infer(array)).size > 0 for array in fresh_arrays(case, seconds)])

    await asyncio.gather(*(caller(WARM_UP_S) for _ in range(case.in_flight)))
    wall, cpu = time.monotonic(), time.process_time()
    requests = sum(await asyncio.gather(*(caller(case.seconds) for _ in range(case.in_flight))))
    return figure(case, requests, time.monotonic() - wall, time.process_time() - cpu)


def ours(case: Case) -> float:
    memory = "system" if case.model == "image" else None
    with loadgen.Client(case.model, url=case.url, protocol=case.protocol, shared_memory=memory) as client:

        async def infer(array: np.ndarray) -> Any:
            return (await client.infer_async({"IN": array}))["OUT"]

        if case.way == "asyncio":
            return asyncio.run(gather(case, infer))
        return block(case, lambda array: client.infer({"IN": array})["OUT"])


def sdk(case: Case) -> float:
    """At its cheapest: one InferInput, refilled for each request, and no timeout."""
    module = getattr(tritonclient, case.protocol)
    datatype, _, shape = TENSORS[case.model]
    tensor = module.InferInput("IN", list(shape), datatype)

    async def on_loop() -> float:
        async def infer(array: np.ndarray) -> Any:
            return (await client.infer(case.model, [tensor.set_data_from_numpy(array)])).as_numpy("OUT")

        async with module.aio.InferenceServerClient(case.url) as client:
            return await gather(case, infer)

    if case.way == "asyncio":
        return asyncio.run(on_loop())
    with module.InferenceServerClient(case.url) as client:
        return block(case, lambda array: client.infer(case.model, [tensor.set_data_from_numpy(array)]).as_numpy("OUT"))


def generator(case: Case) -> float:
    flags = {"shared_memory": "system", "shared_memory_use": "copy", "workers": 1, "duration": case.seconds}
    run = loadgen.run(case.model, url=case.url, protocol=case.protocol, concurrency_range=case.in_flight, **flags)
    if run.plan.transport.memory_use != "copy":
        raise SystemExit("the load generator did not copy its tensors, so there is nothing to compare with")
    return run.levels[0].throughput.value


def in_new_process(side: Callable[[Case], float], case: Case) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(side, case).result()


def spread_of(values: list[float], form: str) -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def compare(case: Case, rounds: int) -> tuple[str, bool]:
    """A row of the table, and whether it meets its target."""
    other = generator if case.model == "image" else sdk
    figures: dict[Callable[[Case], float], list[float]] = {ours: [], other: []}
    for number in range(rounds):
        for side in list(figures)[:: -1 if number % 2 else 1]:
            figures[side].append(in_new_process(side, case))
    ratios = [mine / theirs for mine, theirs in zip(*figures.values(), strict=True)]
    if case.model == "image":
        words = "requests/s", "`--shared-memory-use copy`", f"at least {LEAST_THROUGHPUT}"
        met = statistics.median(ratios) >= LEAST_THROUGHPUT
    else:
        words = "CPU µs/request", "tritonclient", f"at most {MOST_CPU}"
        met = statistics.median(ratios) <= MOST_CPU
    cells = [f"`{case.model}`", case.protocol, case.way, case.in_flight, words[0], spread_of(figures[ours], ",.0f")]
    cells += [words[1], spread_of(figures[other], ",.0f"), spread_of(ratios, ".2f")]
    return f"| {' | '.join(map(str, cells))} | {words[2]}: {'met' if met else 'MISSED'} |", met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=2, help="of each run")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each side")
    parser.add_argument("--model", choices=TENSORS, help="only this one's rows")
    options = parser.parse_args()
    cores = sorted(os.sched_getaffinity(0))
    theirs, mine = cores[: len(cores) // 2] or cores, cores[len(cores) // 2 :]
    rows = []
    with null_server(theirs) as server:
        os.sched_setaffinity(0, mine)
        for case in (case for case in CASES if options.model in (None, case.model)):
            rows.append(
                compare(replace(case, url=getattr(server, case.protocol), seconds=options.seconds), options.rounds)
            )
            report(rows[-1][0])
    print(f"Median (least to most) of {options.rounds} runs of {options.seconds:g} s. ", end="")
    print(f"Cores: {len(theirs)} for the server, {len(mine)} for the client.\n")
    print("| model | protocol | way | in flight | figure | Client | against | its figure | ratio | target |")
    print("|---" * 10 + "|")
    print("\n".join(row for row, _ in rows))
    return 0 if all(met for _, met in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
