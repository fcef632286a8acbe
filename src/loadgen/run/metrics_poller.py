"""Reads the server's metrics page while a level runs (--collect-metrics)."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from loadgen.errors import LoadgenError
from loadgen.plan import Plan
from loadgen.result import Level
from loadgen.run import engine, gpus
from loadgen.targets import traits_of
from loadgen.targets.engines import EngineReading
from loadgen.targets.metrics_page import MetricsPage, Sample

_WAIT_S = 2.0  # The longest that a level waits for its first reading, and for its last.


class MetricsPoller:
    """Polls for one level, and reads before and after it, so that even a short one has readings."""

    def __init__(self, plan: Plan, warn: Callable[[str, str], None]) -> None:
        self._plan, self._warn, self._engines = plan, warn, traits_of(plan).engines
        self._gpu_readings: list[tuple[float, gpus.GpuReading]] = []
        self._engine_readings: list[tuple[float, EngineReading]] = []
        self._engine_name = ""
        self._tried, self._ending = asyncio.Event(), asyncio.Event()
        self._polling: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Waits for the first reading, from which the server's counters are counted."""
        if url := self._plan.measurement.metrics_url:
            self._polling = asyncio.create_task(self._poll(MetricsPage(self._plan.connection, url)))
            with suppress(TimeoutError):
                await asyncio.wait_for(self._tried.wait(), _WAIT_S)

    async def _poll(self, page: MetricsPage) -> None:
        series = (*gpus.SERIES, *(name for each in self._engines for name in each.series))
        while True:
            last = self._ending.is_set()
            try:
                self._note(page.url, await page.read(series, self._plan.connection.timeout_s))
            except LoadgenError as error:
                self._warn("metrics", f"{error}{self._hint()}")
            self._tried.set()
            if last:
                return
            with suppress(TimeoutError):
                await asyncio.wait_for(self._ending.wait(), self._plan.measurement.metrics_interval_ms / 1000)

    def _note(self, url: str, page: list[Sample]) -> None:
        now_s = time.monotonic()
        self._gpu_readings.append((now_s, of_gpus := gpus.read(page)))
        for each in self._engines:
            if reading := each.read(page, self._plan.model):
                self._engine_name = each.name
                self._engine_readings.append((now_s, reading))
                return
        if not of_gpus and self._engines:
            names = ", ".join(each.name for each in self._engines)
            self._warn("metrics", f"{url} has no metrics of {names} or Triton's GPUs{self._hint()}")
        elif not of_gpus:
            self._warn("metrics", f"{url} has no GPU metrics, so the GPU figures stay empty")

    def _hint(self) -> str:
        needs = " and ".join(f"{each.name} needs {each.metrics_flag}" for each in self._engines if each.metrics_flag)
        return f". Check --metrics-url. To serve metrics, {needs}." if needs and not self._engine_readings else ""

    async def close(self) -> None:
        """Stops polling after one last reading, which an interrupted run does not wait for."""
        if self._polling is None or self._polling.done():
            return
        self._ending.set()
        if not ((task := asyncio.current_task()) and task.cancelling()):
            _, unanswered = await asyncio.wait([self._polling], timeout=_WAIT_S)
            # llama-server answers only between two steps of its model, so one late reading is no fault.
            if unanswered and len(self._gpu_readings) < 2:
                url = self._plan.measurement.metrics_url
                self._warn("metrics", f"cannot read the metrics at {url}: no answer within {_WAIT_S:g} s")
        self._polling.cancel()
        await asyncio.wait([self._polling])

    def add_figures(self, level: Level, since_s: float, until_s: float) -> Level:
        """The times are those between which the level was measured, on the monotonic clock."""
        readings = self._engine_readings
        return replace(
            level,
            # Triton refreshes its GPU figures only now and then, so the reading after the level still describes it.
            gpus=gpus.summarize(reading for at_s, reading in self._gpu_readings if at_s >= since_s),
            engine=engine.summarize(self._engine_name, readings, since_s, until_s) if readings else None,
        )
