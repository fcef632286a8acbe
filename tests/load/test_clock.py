import asyncio
import os
import time
from types import SimpleNamespace

import pytest
import uvloop

from loadgen.load import clock

NEVER = 2**62


@pytest.fixture(params=["linux", "darwin"])
def platform(request, monkeypatch):
    monkeypatch.setattr(clock, "sys", SimpleNamespace(platform=request.param))
    return request.param


def rings(*offsets_ms, close=False):
    """Sets each of these times in turn. When the alarm then rang, in milliseconds."""

    async def listen():
        rung, zero_ns = [], time.monotonic_ns()

        def ring():
            rung.append((time.monotonic_ns() - zero_ns) / 1e6)
            timer.set(NEVER)

        timer = clock.Clock().alarm(ring)
        for offset_ms in offsets_ms:
            timer.set(zero_ns + offset_ms * 10**6)
        if not close:
            while offsets_ms and not rung:
                await asyncio.sleep(0.01)
            await asyncio.sleep(0.03)  # Time to ring again.
        timer.close()
        await asyncio.sleep(0.02)
        return rung

    return uvloop.run(listen())


def test_it_rings_once_at_the_last_time_that_was_set(platform):
    (at_ms,) = rings(5, 30)
    assert at_ms >= (30 if platform == "linux" else 28)


def test_a_time_that_has_passed_rings(platform):
    assert len(rings(-100)) == 1


def test_a_closed_alarm_is_silent_and_keeps_no_descriptor(platform):
    rings()  # libuv keeps a few of its own from its first loop.
    before = len(os.listdir("/proc/self/fd"))  # noqa: PTH208
    assert rings(1, close=True) == []
    assert len(os.listdir("/proc/self/fd")) == before  # noqa: PTH208
