"""What instructions work on: a wave's registers, and the memory that it may touch."""

import ctypes
import functools

import numpy as np

LANES = 32
LANE = np.arange(LANES)
MASK_32, MASK_64 = 2**32 - 1, 2**64 - 1
# Special registers are numbered among the scalar ones.
VCC, TTMP, NULL, M0, EXEC = 106, 108, 124, 125, 126

_NOISE = np.random.default_rng(0).integers(2**32, size=(260, LANES), dtype=np.uint32)


class Fault(BaseException):
    """The kernel broke a rule, or needs something that the interpreter lacks.

    It is no `Exception`, or the product would take it for Triton's, and fall back.
    """


@functools.lru_cache(4096)
def lanes_of(mask):
    return (mask >> LANE & 1).astype(bool)


def mask_of(lanes):
    return int.from_bytes(np.packbits(lanes, bitorder="little"), "little")


def noise(size):
    return np.resize(_NOISE.view(np.uint8), size)


class Memory:
    """Some ranges of this process's addresses, each given as its start and its size."""

    def __init__(self, ranges):
        self._ranges = [
            (start, np.frombuffer((ctypes.c_char * size).from_address(start), np.uint8))
            for start, size in ranges
        ]

    def find(self, begin, end):
        """The start and the bytes of a range that holds all from `begin` to `end`."""
        for start, data in self._ranges:
            if start <= begin and end <= start + len(data):
                return start, data
        raise Fault(f"out of bounds: none of the kernel's tensors holds {begin:#x} to {end:#x}")


class Wave:
    def __init__(self, memory, shared, scratch_bytes):
        self.v = _NOISE[:256].copy()  # by register, and then by lane
        self.s = _NOISE[256:].ravel().tolist()
        self.scc = False
        self.memory, self.shared = memory, shared
        self.scratch, self.scratch_bytes = noise(LANES * scratch_bytes), scratch_bytes

    @property
    def active(self):
        return lanes_of(self.s[EXEC])
