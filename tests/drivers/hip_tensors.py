"""A tensor from each of torch's allocators on ROCm, with an address of its own. To free it is also
to empty torch's cache."""

from ctypes import byref, c_uint64

SEGMENT_BYTES = 4 << 20


class NativeTensor:
    ordered = False

    def __init__(self, torch, size):
        self.torch, address = torch, c_uint64()
        assert torch.torch_allocate(byref(address), size, self.ordered, None) == 0
        self.address = address.value

    def free(self):
        assert self.torch.torch_free(self.address, self.ordered, None) == 0


class AsyncTensor(NativeTensor):
    ordered = True

    def free(self):
        super().free()
        assert self.torch.torch_trim() == 0


class ExpandableTensor:
    """Its addresses stay reserved."""

    def __init__(self, torch, size):
        self.torch, self.handles, made = torch, {}, c_uint64()
        assert torch.torch_reserve(size, byref(made)) == 0
        self.address = made.value
        for address in range(self.address, self.address + size, SEGMENT_BYTES):
            assert torch.torch_create(SEGMENT_BYTES, byref(made)) == 0
            assert torch.torch_map(address, SEGMENT_BYTES, made) == 0
            self.handles[address] = made.value

    def free(self):
        for address, handle in self.handles.items():
            assert self.torch.torch_unmap(address, SEGMENT_BYTES) == 0
            assert self.torch.torch_release(handle) == 0
