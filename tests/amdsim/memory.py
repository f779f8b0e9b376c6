"""Global memory, with every access checked against the live allocations."""

import bisect

import numpy as np

from .errors import MemoryFault

# Linux maps nothing in this range, so host code that follows a device pointer crashes, as it would with a card.
ADDRESSES = range(0x1000_0000_0000, 0x5000_0000_0000)
# Allocations lie far apart and no address is used twice, so an overrun or a stale pointer hits no neighbour.
GAP_BYTES = 1 << 24
# What memory and registers hold before they are written.
POISON = 0xCD
# Larger allocations stay untouched zero pages, and cost nothing until they are used.
LARGEST_POISONED_BYTES = 1 << 24


class GlobalMemory:
    def __init__(self):
        self.used_bytes = 0
        self._starts = []
        self._blocks = {}
        self._next = ADDRESSES.start

    def allocate(self, size):
        start = self._next
        self._next += (size // GAP_BYTES + 2) * GAP_BYTES
        self._blocks[start] = np.zeros(size, np.uint8)
        if size <= LARGEST_POISONED_BYTES:
            self._blocks[start].fill(POISON)
        self._starts.append(start)
        self.used_bytes += size
        return start

    def store_new(self, data):
        """Allocates a copy of some bytes."""
        start = self.allocate(len(data))
        self._blocks[start][:] = np.frombuffer(data, np.uint8)
        return start

    def free(self, start):
        if start not in self._blocks:
            raise MemoryFault(f"{start:#x} is freed, but is not the start of a live allocation")
        self._starts.remove(start)
        self.used_bytes -= len(self._blocks.pop(start))

    def view(self, address, size):
        """The bytes at an address, writable."""
        below = bisect.bisect_right(self._starts, address)
        if not below:
            raise MemoryFault(f"{size} bytes at {address:#x} are not device memory")
        start = self._starts[below - 1]
        block = self._blocks[start]
        if address + size > start + len(block):
            raise MemoryFault(
                f"{size} bytes at {address:#x} are out of bounds: "
                f"offset {address - start} of the nearest live allocation, which has {len(block)} bytes"
            )
        return block[address - start : address - start + size]

    def gather(self, addresses, size):
        """One row of `size` bytes for each address. All must lie in one allocation."""
        span, index = self._locate(addresses, size)
        return span[index]

    def scatter(self, addresses, rows):
        span, index = self._locate(addresses, rows.shape[1])
        span[index] = rows

    def _locate(self, addresses, size):
        first = int(addresses.min())
        return self.view(first, int(addresses.max()) + size - first), (addresses - first)[:, None] + np.arange(size)
