"""GPU figures from Triton's Prometheus endpoint."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from math import isfinite
from statistics import fmean
from urllib.parse import urlsplit

from loadgen.plan import Endpoint, Plan
from loadgen.result import Gpu
from loadgen.targets.connection import address
from loadgen.wire.link import describe

_SERIES = ("nv_gpu_utilization", "nv_gpu_power_usage", "nv_gpu_memory_used_bytes", "nv_gpu_memory_total_bytes")
_MAX_BYTES = 64 << 20
_LAST_READING_S = 2.0


class GpuMeter:
    """Polls for one level, and reads once more at its end, so that even a short one has a reading."""

    def __init__(self, plan: Plan, warn: Callable[[str, str], None]) -> None:
        self._plan, self._warn = plan, warn
        self._readings: list[tuple[float, dict[tuple[str, str], float]]] = []
        self._ending = asyncio.Event()
        url = plan.measurement.metrics_url
        self._polling = asyncio.create_task(self._poll(url)) if url else None

    async def _poll(self, url: str) -> None:
        import aiohttp

        connection = replace(self._plan.connection, protocol="http")
        parts = urlsplit(url)
        secure = parts.scheme == "https"
        tls = address(connection, Endpoint(secure=secure)).tls
        # Credentials meant for the server go to no other host, and never leave TLS.
        trusted = any(each.host == parts.hostname and secure >= each.secure for each in connection.endpoints)
        headers = connection.headers if trusted else {}
        timeout = aiohttp.ClientTimeout(connection.timeout_s)
        async with aiohttp.ClientSession(headers=headers, timeout=timeout, raise_for_status=True) as session:
            while True:
                last = self._ending.is_set()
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
                if last:
                    return
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._ending.wait(), self._plan.measurement.metrics_interval_ms / 1000)

    async def close(self) -> None:
        """Stops polling after one last reading, which an interrupted run does not wait for."""
        if self._polling is None or self._polling.done():
            return
        self._ending.set()
        if not ((task := asyncio.current_task()) and task.cancelling()):
            _, unanswered = await asyncio.wait([self._polling], timeout=_LAST_READING_S)
            if unanswered:
                url = self._plan.measurement.metrics_url
                self._warn("metrics", f"cannot read the metrics at {url}: no answer within {_LAST_READING_S:g} s")
        self._polling.cancel()
        await asyncio.wait([self._polling])

    def figures(self, since_s: float) -> dict[str, Gpu]:
        """Each GPU's figures from `since_s` on. Earlier readings show the warm-up or an idle GPU."""
        return summarize([series for at_s, series in self._readings if at_s >= since_s])


def parse(text: str) -> dict[tuple[str, str], float]:
    """The values on a metrics page, by GPU UUID and series name."""
    from prometheus_client.parser import text_string_to_metric_families

    lines = "\n".join(line for line in text.splitlines() if line.startswith(_SERIES))
    samples = (sample for family in text_string_to_metric_families(lines) for sample in family.samples)
    return {
        (sample.labels["gpu_uuid"], sample.name): sample.value
        for sample in samples
        if sample.name in _SERIES and "gpu_uuid" in sample.labels and isfinite(sample.value)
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
