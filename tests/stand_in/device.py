"""The stand-in's memory: it counts what happens, and fails on request."""

import weakref

import numpy as np

RUBBISH = 0xA5


class Device:
    def __init__(self):
        self.used = 0
        self.allocator = None  # that CuPy has been given
        self.reset()

    def reset(self):
        self.allocations = self.launches = self.syncs = self.uploads = self.peak = 0
        self.bytes_to_host = self.bytes_to_device = 0
        self.capacity = float("inf")
        self.fail_at, self.error = set(), MemoryError

    def step(self):
        """Anything that may allocate, if only work space."""
        self.allocations += 1
        if self.allocations in self.fail_at:
            raise self.error("std::bad_alloc: out_of_memory (injected)")

    def allocate(self, size):
        self.step()
        if self.used + size > self.capacity:
            raise MemoryError("std::bad_alloc: out_of_memory")
        memory = np.full(size, RUBBISH, np.uint8)
        self.used += size
        self.peak = max(self.peak, self.used)
        weakref.finalize(memory, self._free, size)
        return memory

    def _free(self, size):
        self.used -= size

    def upload(self, values):
        values = np.asarray(values)
        memory = self.allocate(values.nbytes).view(values.dtype).reshape(values.shape)
        memory[...] = values
        return memory

    def to_device(self, size):
        self.uploads += 1
        self.bytes_to_device += size

    def to_host(self, size):
        self.syncs += 1
        self.bytes_to_host += size


device = Device()
