"""WMMA: a wave adds the product of two 16 x 16 matrices to a third."""

import numpy as np
import torch

from .assembly import TYPES
from .operands import U32, by_lane, registers, vector_source
from .state import LANE, Fault

_DTYPES = {
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "fp8": torch.float8_e4m3fn,
    "bf8": torch.float8_e5m2,
}
_SUM_REGISTERS = 8
# The row of the sums that each register has in each lane. The column is the lane's in its half.
_REGISTER = np.arange(_SUM_REGISTERS)[:, None]
_RDNA3_ROWS, _RDNA4_ROWS = 2 * _REGISTER + LANE // 16, _REGISTER + 8 * (LANE // 16)


def _factor_source(text, kind, is_signed):
    """It reads a row of float64 values for each lane."""
    _, at, count = registers(text)
    dtype = (torch.int8 if is_signed else torch.uint8) if kind == "iu8" else _DTYPES[kind]

    def read(wave):
        data = by_lane(wave.v[at : at + count], np.uint8)
        return torch.from_numpy(data).view(dtype).double().numpy()

    return read


def _whole_rows(x):
    """On RDNA 4 each half of the wave has half of every row. On RDNA 3 each has all."""
    low, high = x[:16], x[16:]
    if x.shape[1] == 8:
        return np.concatenate([low, high], 1)
    if not np.array_equal(low, high, equal_nan=True):
        raise Fault("the two halves of the wave have different factors")
    return low


def multiply(instruction):
    _, _, total, _, *kinds = instruction.name.split("_")
    target, a, b, addend = instruction.operands
    signs = instruction.modifiers.pop("neg_lo", [0, 0]) if kinds == ["iu8"] else [0, 0]
    read_a, read_b = _factor_source(a, kinds[0], signs[0]), _factor_source(b, kinds[-1], signs[1])
    dtype, at, place = TYPES[total], registers(target).first, registers(addend)

    def read_addend(wave):
        if not place:
            return vector_source(addend, dtype)(wave)
        return wave.v[place.first : place.first + _SUM_REGISTERS].view(dtype)

    def run(wave):
        left, right = read_a(wave), read_b(wave)
        product = _whole_rows(left) @ _whole_rows(right).T
        rows = _RDNA4_ROWS if left.shape[1] == 8 else _RDNA3_ROWS
        sums = product[rows, LANE & 15] + read_addend(wave)
        wave.v[at : at + _SUM_REGISTERS] = sums.astype(dtype).view(U32)

    return run
