"""Stand-ins for torch's three caching allocators. Each takes its own route to the driver."""

import ctypes

CHUNK_BYTES = 2 << 20


class Native:
    def __init__(self, runtime):
        self.runtime = runtime
        self.idle_bytes = 0

    def try_allocate(self, size):
        if size <= self.idle_bytes:
            self.idle_bytes -= size
            return True
        return self.runtime.torch.torch_malloc(size) == 0

    def free(self, size):
        self.idle_bytes += size

    def empty_cache(self):
        size, self.idle_bytes = self.idle_bytes, 0
        self.runtime.controls.fake_free(size)


class Async:
    """The driver keeps the cache, so every request reaches it."""

    def __init__(self, runtime):
        self.runtime, self.state = runtime, runtime.state

    @property
    def idle_bytes(self):
        return self.state.pool_reserved_bytes - self.state.pool_used_bytes

    def try_allocate(self, size):
        return self.runtime.torch.torch_malloc_async(size) == 0

    def free(self, size):
        self.state.pool_used_bytes -= size

    def empty_cache(self):
        size = self.idle_bytes
        self.state.pool_reserved_bytes -= size
        self.runtime.controls.fake_free(size)


class Expandable(Native):
    def __init__(self, runtime):
        super().__init__(runtime)
        self.handles = []

    def try_allocate(self, size):
        while self.idle_bytes < size:
            handle = ctypes.c_uint64()
            if self.runtime.torch.torch_create(CHUNK_BYTES, ctypes.byref(handle)):
                return False
            self.handles.append(handle.value)
            self.idle_bytes += CHUNK_BYTES
        return super().try_allocate(size)

    def empty_cache(self):
        while self.idle_bytes >= CHUNK_BYTES:
            assert self.runtime.torch.torch_release(self.handles.pop()) == 0
            self.idle_bytes -= CHUNK_BYTES


ALLOCATORS = {"native": Native, "async": Async, "expandable": Expandable}
