"""A sender that only notes what it is asked, so that a test can answer each request when and how it likes."""

from collections import Counter


class ScriptedSender:
    reading = False

    def __init__(self, failure=None):
        self.sends, self.cancelled, self.unflushed = [], [], 0
        self.sink, self.closed, self._failure = None, False, failure

    async def open(self, slots, busy, sink):
        self.sink = sink
        return self._failure

    def send(self, slot, request, step):
        self.sends.append((slot, request))
        self.unflushed += 1

    def flush(self):
        self.unflushed = 0

    def cancel(self, slot):
        self.cancelled.append(slot)

    def tallies(self):
        return Counter(sent_bytes=10 * len(self.sends))

    async def close(self):
        self.closed = True
