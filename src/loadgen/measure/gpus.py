"""GPU figures from Triton's Prometheus endpoint."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from math import isfinite
from statistics import fmean
from urllib.parse import urlsplit

from loadgen.plan import Endpoint, Plan
from loadgen.result import Gpu
from loadgen.targets.tls import address
from loadgen.wire.link import describe

_SERIES = ("nv_gpu_utilization", "nv_gpu_power_usage", "nv_gpu_memory_used_bytes", "nv_gpu_memory_total_bytes")
_MAX_BYTES = 64 << 20


class GpuMeter:
    """Polls for one level."""

    def __init__(self, plan: Plan, warn: Callable[[str, str], None]) -> None:
        self._plan, self._warn = plan, warn
        self._readings: list[tuple[float, dict[tuple[str, str], float]]] = []
        url = plan.measurement.metrics_url
        self._polling = asyncio.create_task(self._poll(url)) if url else None

    async def _poll(self, url: str) -> None:
        import aiohttp

        connection = replace(self._plan.connection, protocol="http")
        parts = urlsplit(url)
        tls = address(connection, Endpoint(secure=parts.scheme == "https")).tls
        # Credentials meant for the server go to no other host.
        headers = connection.headers if parts.hostname in {each.host for each in connection.endpoints} else {}
        timeout = aiohttp.ClientTimeout(connection.timeout_s)
        async with aiohttp.ClientSession(headers=headers, timeout=timeout, raise_for_status=True) as session:
            while True:
                try:
                    async with session.get(url, ssl=tls or True, allow_redirects=False) as response:
                        text = bytearray()
                        async for chunk in response.content.iter_any():
                            text += chunk
                            if len(text) > _MAX_BYTES:
                                raise ValueError(f"more than {_MAX_BYTES:,} bytes")
                    self._readings.append((time.monotonic(), series := parse(text.decode())))
                    if not series:
                        self._warn("metrics", f"{url} has no GPU metrics, so the GPU figures stay empty")
                except (aiohttp.ClientError, OSError, ValueError) as error:
                    self._warn("metrics", f"cannot read the metrics at {url}: {describe(error)}")
                await asyncio.sleep(self._plan.measurement.metrics_interval_ms / 1000)

    async def close(self) -> None:
        if self._polling is not None:
            self._polling.cancel()
            await asyncio.wait([self._polling])

    def figures(self, since_s: float) -> dict[str, Gpu]:
        """A level shorter than the interval gets the last reading."""
        readings = [series for at_s, series in self._readings if at_s >= since_s]
        return summarize(readings or [series for _, series in self._readings[-1:]])


def parse(text: str) -> dict[tuple[str, str], float]:
    """By UUID and series."""
    from prometheus_client.parser import text_string_to_metric_families

    lines = "\n".join(line for line in text.splitlines() if line.startswith(_SERIES))
    samples = (sample for family in text_string_to_metric_families(lines) for sample in family.samples)
    return {
        (sample.labels["gpu_uuid"], sample.name): sample.value
        for sample in samples
        if "gpu_uuid" in sample.labels and isfinite(sample.value)
    }


def summarize(readings: list[dict[tuple[str, str], float]]) -> dict[str, Gpu]:
    values: defaultdict[tuple[str, str], list[float]] = defaultdict(list)
    for reading in readings:
        for key, value in reading.items():
            values[key].append(value)
    gpus = {}
    for uuid in sorted({uuid for uuid, _ in values}):
        utilization, power, used, total = (values[uuid, name] for name in _SERIES)
        gpus[uuid] = Gpu(
            fmean(utilization) if utilization else None,
            fmean(power) if power else None,
            int(max(used)) if used else None,
            int(max(total)) if total else None,
        )
    return gpus
