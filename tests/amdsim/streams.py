"""Streams and events. Work runs as late as HIP allows, so a missing wait shows as a wrong result."""

import time
from collections import deque


class Stream:
    def __init__(self):
        self._pending = deque()
        #: The work recorded so far while the stream is being captured, and otherwise None.
        self.capture = None

    def submit(self, work):
        (self._pending if self.capture is None else self.capture).append(work)

    def run(self, until=lambda: False):
        try:
            while self._pending and not until():
                self._pending.popleft()()
        except Exception:
            # What follows a fault would only fail for the same reason, in some later test.
            self._pending.clear()
            raise


class Mark:
    """One recording of an event: a place in a stream."""

    def __init__(self, stream):
        self._stream, self.reached_at = stream, None
        stream.submit(self._reach)

    def _reach(self):
        self.reached_at = time.perf_counter()

    def wait(self):
        self._stream.run(until=lambda: self.reached_at is not None)
