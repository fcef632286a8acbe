"""Levels and runs with chosen figures."""

from loadgen.plan import Plan
from loadgen.result import Environment, Estimate, Level, Model, Run, Tokens


def around(value, share=0.01):
    return Estimate(value, value * (1 - share), value * (1 + share))


def level(throughput=100.0, latency_us=10_000.0, **fields):
    """A number stands for an estimate within 1%. Every latency figure is the same."""
    throughput, latency = (one if isinstance(one, Estimate) else around(one) for one in (throughput, latency_us))
    usual = {"concurrency": None if "rate" in fields else 1, "status": "stable", "duration_s": 20, "requests": 2000}
    return Level(**usual | fields, throughput=throughput, latency_us=dict.fromkeys(("mean", "p50", "p99"), latency))


def run(*levels, inputs=None, capacity=None, error=None, host="", **plan):
    return Run(
        plan=Plan(**{"model": "m"} | plan),
        environment=Environment(host=host),
        model=Model("m", inputs={"IN": "FP32[1,4]"} if inputs is None else inputs),
        levels=levels,
        capacity=capacity,
        error=error,
    )


def tokens(length, asked=None):
    """Of the 2,000 replies of a usual level."""
    return Tokens(
        "usage", 2000 * length, 2000, around(100 * length), None, {}, asked and 2000 * asked, 2000 * (not length)
    )
