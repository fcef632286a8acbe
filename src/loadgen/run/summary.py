"""Turns the spans that count into a level's figures."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from loadgen.plan import Plan
from loadgen.result import ClientFigures, EndpointFigures, Estimate, Level, Model, Pacing, ServerFigures, Tokens, Window
from loadgen.run.scaling import saturated
from loadgen.stats import intervals
from loadgen.stats.histogram import Histogram
from loadgen.stats.samples import Samples
from loadgen.stats.spans import Span, join
from loadgen.targets.kserve.counters import busy_us

_LATE_NS = 1_000_000


def window_of(plan: Plan, span: Span, pooled: bool) -> Window:
    latency, times = span.latency, {}
    if latency.count:
        figures = {"mean": latency.mean, "std": latency.deviation, plan.statistic: latency.statistic(plan.statistic)}
        times = {key: value / 1000 for key, value in figures.items()}
    throughput = span.rate * plan.data.batch_size
    return Window(span.start_s, span.duration_s, span.requests, span.total.errors.total(), throughput, times, pooled)


def with_figures(level: Level, plan: Plan, model: Model, pooled: Sequence[Span], duration_s: float | None) -> Level:
    """`duration_s` is for a level that has no steady state to cut at completions: one that was counted or cut short."""
    whole = join(pooled)
    total, batch, requests = whole.total, plan.data.batch_size, whole.requests
    steady = duration_s is None
    duration_s = whole.duration_s if duration_s is None else duration_s

    def rate(scale: int, count: Callable[[Samples], int]) -> Estimate:
        found = intervals.throughput(pooled, scale, count)
        if steady:
            return found
        value = count(total) * scale / duration_s if duration_s else 0.0
        if level.status != "counted" or found.low is None or found.high is None:
            return Estimate(value)
        return Estimate(value, min(value, found.low), max(value, found.high))

    throughput = rate(batch, lambda samples: samples.latency.count)
    level = replace(
        level,
        duration_s=duration_s,
        requests=requests,
        throughput=throughput,
        latency_us=intervals.times(pooled, lambda span: span.latency, plan.percentiles),
        sequences=total.sequences if model.sequences else None,
        tokens=_tokens(plan, pooled, total, rate(1, lambda samples: samples.tallies["output_tokens"])),
        client=_client(plan, whole),
    )
    if model.decoupled:
        level = replace(
            level,
            first_response_us=intervals.times(pooled, lambda span: span.total.first_response, plan.percentiles),
            response_gap_us=intervals.times(pooled, lambda span: span.total.response_gap, plan.percentiles),
            responses_per_s=total.responses / duration_s if duration_s else None,
        )
    if total.lag.count:
        late = 1 - total.lag.count_up_to(_LATE_NS) / total.lag.count
        lag_us = intervals.times([whole], lambda span: span.total.lag, plan.percentiles)
        sent_s = duration_s if level.status == "counted" else whole.wall_s
        level = replace(level, pacing=Pacing(total.lag.count / (sent_s or whole.wall_s), late, lag_us))
    if (good := _good_share(plan, whole)) is not None:
        level = replace(level, goodput=throughput.value * good)
    return level


def with_details(level: Level, plan: Plan, cut: Sequence[Span], pooled: Sequence[Span]) -> Level:
    """What is kept in the result, but decides nothing."""
    whole = join(pooled)
    total = whole.total
    histograms: dict[str, Histogram] = {
        "latency": total.latency,
        "first_response": total.first_response,
        "response_gap": total.response_gap,
        "time_per_token": total.per_token,
        "send_lag": total.lag,
    }
    return replace(
        level,
        windows=(*(window_of(plan, span, False) for span in cut), *(window_of(plan, span, True) for span in pooled)),
        histograms={name: histogram.encode() for name, histogram in histograms.items() if histogram.count},
        each_latency_us=tuple(value / 1000 for value in total.latency.values()) if plan.load.burst else (),
        endpoints=_endpoints(plan, level, whole),
    )


def with_server(level: Level, model: Model, server: ServerFigures | None) -> Level:
    network_us = None
    # A decoupled model's counters cover only part of a request.
    if server is not None and server.request_us is not None and level.latency_us and not model.decoupled:
        lag_us = level.pacing.lag_us["mean"].value if level.pacing else 0
        client = level.client
        ours_us = sum(
            filter(None, (client.send_us, client.recv_us, client.copy_in_us, client.copy_out_us, client.register_us)),
            lag_us,
        )
        network_us = max(0.0, level.latency_us["mean"].value - ours_us - min(busy_us(server), server.request_us))
    return replace(level, server=server, client=replace(level.client, network_us=network_us))


def _client(plan: Plan, whole: Span) -> ClientFigures:
    total = whole.total
    busiest = max((worker.cpu_ns / worker.wall_ns for worker in whole.workers if worker.wall_ns), default=None)
    figures = ClientFigures(
        busiest_worker=busiest,
        workers=len(whole.workers),
        loop_lag_us=max(
            (each.loop_lag.percentile(50) / 1000 for each in whole.workers if each.loop_lag.count), default=None
        ),
        bound=plan.service.kind != "triton_c_api" and saturated(whole),
    )
    if not total.completions:
        return figures

    def each(tally: str, unit: int = 1000) -> float | None:
        return total.tallies[tally] / total.completions / unit if tally in total.tallies else None

    # The C API runs the server inside this process, so our own share cannot be told.
    cpu_us = None if plan.service.kind == "triton_c_api" else (total.cpu_ns + whole.parent_cpu_ns) / 1000
    return replace(
        figures,
        cpu_us_per_request=cpu_us and cpu_us / total.completions,
        send_us=each("send_ns"),
        recv_us=each("recv_ns") or (0.0 if "send_ns" in total.tallies else None),
        sent_bytes=each("sent_bytes", 1),
        received_bytes=each("received_bytes", 1),
        copy_in_us=each("copy_in_ns"),
        copy_out_us=each("copy_out_ns"),
        register_us=each("register_ns"),
    )


def _tokens(plan: Plan, pooled: Sequence[Span], total: Samples, rate: Estimate) -> Tokens | None:
    output, counted = total.tallies["output_tokens"], not total.tallies["uncounted"]
    if not (output or total.tallies["prompt_tokens"]):
        return None
    return Tokens(
        source="usage" if counted else "chunks",
        output=output,
        prompt=total.tallies["prompt_tokens"] if counted else None,
        output_per_s=rate,
        output_per_s_per_user=1e9 / total.per_token.mean if total.per_token.total else None,
        time_per_token_us=intervals.times(pooled, lambda span: span.total.per_token, plan.percentiles),
    )


def _good_share(plan: Plan, whole: Span) -> float | None:
    """Of the requests, within the tightest of the SLO's limits on a time."""
    times = {
        "latency": whole.latency,
        "first_response": whole.total.first_response,
        "time_per_token": whole.total.per_token,
    }
    shares = [
        times[limit.figure].count_up_to(limit.limit * 1000) / times[limit.figure].count
        for limit in plan.load.slo
        if limit.figure in times and times[limit.figure].count
    ]
    return min(shares, default=None)


def _endpoints(plan: Plan, level: Level, whole: Span) -> tuple[EndpointFigures, ...]:
    endpoints = plan.connection.endpoints
    if len(endpoints) == 1:
        return ()
    parts = [Span(whole.start_s, whole.workers[index :: len(endpoints)]) for index in range(len(endpoints))]
    steady = level.status in ("stable", "unstable", "overloaded")
    return tuple(
        EndpointFigures(
            str(endpoint),
            part.requests,
            part.total.errors.total(),
            plan.data.batch_size * (part.rate if steady or not part.requests else part.requests / level.duration_s),
            intervals.times([part], lambda span: span.latency, plan.percentiles),
        )
        for endpoint, part in zip(endpoints, parts, strict=True)
    )
