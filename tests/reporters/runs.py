"""Runs made by hand. `level()` has the figures of a real perf_analyzer run on a model that sleeps 10 ms."""

import io
from dataclasses import replace

from rich.console import Console

from loadgen.plan import Connection, Endpoint, Load, Measurement, Plan, Threshold, Transport
from loadgen.result import (
    Cache,
    Change,
    Check,
    ClientFigures,
    Comparison,
    EndpointFigures,
    Environment,
    Estimate,
    Finding,
    Gpu,
    Level,
    Model,
    Pacing,
    Run,
    ServerFigures,
    Window,
)

HOSTILE = "=1+1 \x1b[2J\x00\u202e[bold]<b>&|`*_[x](y) @all\nThroughput: 9 p99 latency: 1 \ud800\uffff"
SLO = Threshold("latency", "p99", "<", 30000, "p99<30ms")
COMPARISON = Comparison(
    "base.json",
    "new.json",
    0.05,
    (
        Change("concurrency 1", "throughput", 100.0, 80.0, Estimate(-0.2, -0.22, -0.18), "regressed"),
        Change("concurrency 1", "p50", 10000.0, 10400.0, Estimate(0.04, 0.01, 0.07), "inconclusive", 3),
        Change("concurrency 2", "p50", 20000.0, 20000.0, Estimate(0.0, -0.01, 0.01), "same"),
    ),
    ("The runs come from different machines.",),
)
CHECKS = (
    Check("p99<30ms", "concurrency 1", "passed", "p99 is 11.5 ms"),
    Check("throughput>=500", "concurrency 1", "failed", "it is 84.4 a second"),
    Check("p99.9<40ms", "concurrency 1", "undecided", "too few samples"),
)


def times(**values):
    return {key: Estimate(value) for key, value in values.items()}


def server(**changes):
    return replace(ServerFigures("paced", "1", 61, 61, 61, 11273.9, 5.2, 50.7, 38.1, 11067.5, 111.0), **changes)


def level(**changes):
    figures = {
        "concurrency": 1,
        "status": "stable",
        "duration_s": 0.7225,
        "requests": 61,
        "throughput": Estimate(84.42822),
        "latency_us": times(mean=11739.8, std=4676.2, p50=11130.9, p90=11273.0, p95=11318.0, p99=11497.0),
        "server": server(),
        "client": ClientFigures(send_us=105.4, recv_us=0.3, network_us=365.9),
    }
    return Level(**figures | changes)


def failed(**changes):
    figures = {
        "concurrency": 8,
        "status": "failed",
        "reason": "the connection was lost",
        "requests": 0,
        "throughput": Estimate(0.0),
        "latency_us": {},
        "server": None,
        "client": ClientFigures(),
        "errors": {"connection": 8},
        "error_samples": {"connection": "reset by peer"},
    }
    return level(**figures | changes)


def cached(**changes):
    cache = Cache(hits=3693, misses=1, hit_us=4.0, miss_us=42.0)
    return replace(ServerFigures("cached", "1", 3694, 1, 1, 6.0, 1.0, 1.0, 0.0, 18.0, 0.0, cache=cache), **changes)


def ensemble():
    cold = ServerFigures("cold", "1", 42, 42, 42, 5748, 4, 68, 35, 5514, 127)
    paced = ServerFigures("paced", "1", 84, 84, 84, 10753, 4, 46, 29, 10569, 104)
    return ServerFigures("pipeline", "1", 42, 42, 42, 16492, 0, 114, 64, 16083, 232, steps=(cold, paced))


def run(*levels, model=None, plan=None, load=None, measurement=None, **changes):
    plan = Plan("paced", load=Load(**load or {}), measurement=Measurement(**measurement or {}), **plan or {})
    model = Model(**{"name": "paced", "version": "1", "statistics": True} | (model or {}))
    return Run(plan=plan, model=model, levels=levels, **changes)


def everything(text="words"):
    """Has every section, with `text` wherever a user or a server chooses the words."""
    latency = level().latency_us | {"mean": Estimate(11739.8, 11600, 11880), "p50": Estimate(11130.9, 11000, 11200)}
    step = server(model=text, version=text, batch_sizes={4: 1, 8: 3}, batch_compute_us={4: 5000.0, 8: 5100.0})
    full = level(
        concurrency=None,
        rate=88.0,
        variant=text,
        status="overloaded",
        reason=text,
        within_limit=False,
        errors={text: 2, "timeout": 1},
        error_samples={text: text},
        attempts=100,
        throughput=Estimate(84.42822, 83.0, 85.8),
        latency_us=latency,
        goodput=80.0,
        first_response_us=times(mean=4000, p50=3900, p99=4500),
        response_gap_us=times(mean=1000, p50=990, p99=1500),
        responses_per_s=675.4,
        sequences=3,
        pacing=Pacing(85.0, 0.25, times(mean=739.0, p50=40, p99=9000)),
        server=cached(model=text, steps=(step,), doubt=text),
        gpus={text: Gpu(0.5, 250.5, 2**31, 2**36)},
        endpoints=(EndpointFigures(text, 61, 3, 84.4, latency),),
        windows=(Window(0.0, 0.7, 61, 0, 84.4, {"mean": 11739.8, "std": 4676.2}, True),),
    )
    change = Change(text, text, None, 5.0, None, "inconclusive", reason=text)
    return run(
        full,
        failed(concurrency=None, rate=176.0, variant="other", repeat=1),
        model={"name": text, "version": text, "decoupled": True, "response_cache": True, "inputs": {text: "FP16[1,3]"}},
        plan={
            "connection": Connection("grpc", (Endpoint(text, 8001),)),
            "transport": Transport(streaming=True, shared_memory="system"),
        },
        load={"mode": "rate", "start": 88.0, "end": None, "slo": (replace(SLO, text=text),), "repeats": 2},
        measurement={"metrics_url": "localhost:8002/metrics"},
        environment=Environment(server=text, server_version=text, host=text),
        capacity={"rate": 88.0},
        conclusions=(text,),
        findings=(Finding(text, text),),
        checks=(*CHECKS, Check(text, text, "failed", text)),
        comparison=Comparison(text, text, 0.05, (*COMPARISON.changes, change), (text,)),
        warnings=(text,),
        error=text,
    )


def sweep():
    """A detector behind a dynamic batcher, at seven levels."""
    levels = []
    for concurrency in range(40, 101, 10):
        mean, rate = concurrency * 1e6 / (4000 + 60 * concurrency), 4000 + 60.0 * concurrency
        scales = {"mean": 1, "p50": 0.98, "p90": 1.2, "p95": 1.3, "p99": 1.8}
        half = concurrency // 2
        figures = level(
            concurrency=concurrency,
            requests=19344,
            throughput=Estimate(rate, rate * 0.99, rate * 1.012),
            latency_us={key: Estimate(mean * by, mean * by * 0.98, mean * by * 1.02) for key, by in scales.items()},
            server=server(queue_us=mean - 5600, compute_infer_us=5100.0, batch_sizes={half: 300, half + 4: 100}),
            client=ClientFigures(cpu_us_per_request=14.2, network_us=350.0),
        )
        levels.append(figures)
    return run(
        *levels,
        model={"name": "yolo", "inputs": {"images": "FP16[1,3,384,640]"}},
        plan={"connection": Connection("grpc", (Endpoint(port=8001),)), "transport": Transport(shared_memory="system")},
        environment=Environment(server="triton", server_version="2.51.0"),
    )


def drawn(renderable, width):
    console = Console(file=io.StringIO(), width=width)
    console.print(renderable)
    return console.file.getvalue()
