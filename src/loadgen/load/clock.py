"""The clock that a worker times requests by, and an alarm for the sends that are due."""

import asyncio
import ctypes
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

_ABSOLUTE = 1


class Alarm(Protocol):
    def set(self, at_ns: int) -> None:
        """Replaces any earlier time. The callback must set it again, or close it."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class Clock:
    """The machine's clock. A simulation gives its own."""

    now_ns: Callable[[], int] = time.monotonic_ns
    cpu_ns: Callable[[], int] = time.process_time_ns

    def alarm(self, callback: Callable[[], None]) -> Alarm:
        """uvloop's own timers fire up to 1.4 ms early or 0.8 ms late, and Linux's timerfd does not."""
        exact = sys.platform == "linux" and self.now_ns is time.monotonic_ns
        return _TimerFd(callback) if exact else _LoopTimer(callback, self.now_ns)


class _TimerFd:
    def __init__(self, callback: Callable[[], None]) -> None:
        libc = ctypes.PyDLL(None, use_errno=True)
        self._descriptor = libc.timerfd_create(time.CLOCK_MONOTONIC, os.O_NONBLOCK | os.O_CLOEXEC)
        if self._descriptor < 0:
            raise OSError(ctypes.get_errno(), "cannot create a timer")
        self._settime = libc.timerfd_settime
        self._setting = (ctypes.c_long * 4)()  # An interval, which stays 0, then the time: seconds and nanoseconds.
        asyncio.get_running_loop().add_reader(self._descriptor, callback)

    def set(self, at_ns: int) -> None:
        # Setting the timer also clears its expiry, so it is never read.
        self._setting[2], self._setting[3] = divmod(at_ns, 1_000_000_000)
        self._settime(self._descriptor, _ABSOLUTE, self._setting, None)

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._descriptor)
        os.close(self._descriptor)


class _LoopTimer:
    def __init__(self, callback: Callable[[], None], now_ns: Callable[[], int]) -> None:
        self._callback, self._now_ns = callback, now_ns
        self._handle: asyncio.TimerHandle | None = None

    def set(self, at_ns: int) -> None:
        self.close()
        self._handle = asyncio.get_running_loop().call_later((at_ns - self._now_ns()) / 1e9, self._callback)

    def close(self) -> None:
        if self._handle is not None:
            self._handle.cancel()
