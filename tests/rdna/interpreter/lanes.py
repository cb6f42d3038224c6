"""Instructions that move values between the lanes of a wave."""

import numpy as np

from .operands import registers, scalar_source, scalar_target, vector_source, vector_target
from .state import LANE, Fault

# A row is 16 lanes.
_ROW, _COLUMN = LANE & 16, LANE & 15
_DPP_COLUMNS = {
    "row_shr": lambda count: _COLUMN - count,
    "row_shl": lambda count: _COLUMN + count,
    "row_ror": lambda count: _COLUMN - count & 15,
    "row_xmask": lambda mask: _COLUMN ^ mask,
    "row_share": lambda column: np.full_like(_COLUMN, column),
    "row_mirror": lambda _: 15 - _COLUMN,
    "row_half_mirror": lambda _: _COLUMN ^ 7,
    "quad_perm": lambda picks: _COLUMN & 12 | np.array(picks)[_COLUMN & 3],
}


def _by_bits(pattern):
    """Each letter sets a bit of the lane's number to 0 or 1, preserves it, or inverts it."""
    choices = {"0": np.zeros_like(LANE), "1": np.full_like(LANE, 31), "p": LANE, "i": ~LANE}
    return sum(choices[letter] & 1 << bit for bit, letter in enumerate(reversed(pattern)))


_SWIZZLES = {
    "SWAP": lambda size: LANE ^ int(size),
    "REVERSE": lambda size: LANE ^ int(size) - 1,
    "BROADCAST": lambda size, lane: LANE & -int(size) | int(lane),
    "BITMASK_PERM": lambda pattern: _by_bits(pattern.strip('"')),
}


def dpp(modifiers):
    """The lane that each reads, whether there is such a lane, and whether each is written."""
    (name,) = _DPP_COLUMNS.keys() & modifiers.keys()
    columns = _DPP_COLUMNS[name](modifiers.pop(name))
    exists = (columns >= 0) & (columns < 16)
    rows, banks = modifiers.pop("row_mask"), modifiers.pop("bank_mask")
    is_enabled = rows >> _ROW // 16 & banks >> _COLUMN // 4 & 1 > 0
    reads_zero = bool(modifiers.pop("bound_ctrl", False))
    return _ROW + columns % 16, exists, is_enabled & (exists | reads_zero)


def read_first_lane(instruction):
    target, source = instruction.operands
    write, read = scalar_target(target), vector_source(source)
    return lambda wave: write(wave, int(read(wave)[wave.active.argmax()]))


def read_lane(instruction):
    target, source, lane = instruction.operands
    write, read, read_number = scalar_target(target), vector_source(source), scalar_source(lane)
    return lambda wave: write(wave, int(read(wave)[read_number(wave) & 31]))


def write_lane(instruction):
    target, source, lane = instruction.operands
    at, read, read_number = registers(target).first, scalar_source(source), scalar_source(lane)
    return lambda wave: wave.v[at].put(read_number(wave) & 31, read(wave))


def permute_rows(instruction):
    """Each lane has four bits that pick a column, of its own row or, with x16, of the other."""
    target, source, *selectors = instruction.operands
    write, read = vector_target(target), vector_source(source)
    read_low, read_high = map(scalar_source, selectors)
    rows = _ROW ^ 16 if "x16" in instruction.name else _ROW
    reads_inactive, _ = instruction.modifiers.pop("op_sel", (0, 0))

    def run(wave):
        picks = np.where(_COLUMN < 8, read_low(wave), read_high(wave)) >> 4 * (LANE & 7) & 15
        if not reads_inactive and (wave.active & ~wave.active[rows + picks]).any():
            raise Fault("it reads an inactive lane")
        write(wave, read(wave)[rows + picks])

    return run


def permute_backward(instruction):
    target, address, source = instruction.operands
    write, read_address, read = vector_target(target), vector_source(address), vector_source(source)
    offset = instruction.modifiers.pop("offset", 0)

    def run(wave):
        write(wave, (read(wave) * wave.active)[(read_address(wave) + offset) // 4 & 31])

    return run


def swizzle(instruction):
    target, source = instruction.operands
    write, read = vector_target(target), vector_source(source)
    mode, *arguments = instruction.modifiers.pop("offset")[len("swizzle(") : -1].split(",")
    picks = _SWIZZLES[mode](*arguments)
    return lambda wave: write(wave, (read(wave) * wave.active)[picks])
