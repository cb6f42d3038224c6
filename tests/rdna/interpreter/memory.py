"""Loads, stores and atomics.

An addressing function takes a wave and the size of the access. It returns the lanes that take
part, the bytes of the memory that they reach, and where in those each of them begins.
"""

import ctypes
import re

import numpy as np

from .arithmetic import OPERATIONS
from .assembly import TYPES
from .operands import (
    U32,
    U64,
    by_lane,
    registers,
    scalar_source,
    scalar_target,
    signed,
    vector_source,
)
from .state import LANE, LANES, MASK_32, Fault

_NOTHING = np.empty(0, np.uint8)


def _element_of(instruction):
    """Its size in bytes, and whether it is signed."""
    letter, bits = re.search(r"_([bui])(\d+)", instruction.name).groups()
    return int(bits) // 8, letter == "i"


def _address_source(text):
    read = vector_source(text, U64)
    return lambda wave: read(wave).view(np.int64)


def _add_offset(offsets, lanes, constant):
    """We know of no statement by AMD that this sum wraps, so no kernel may rely on it."""
    offsets = offsets + constant
    if constant and (offsets[lanes] > MASK_32).any():
        raise Fault("its offset wraps at 32 bits")
    return offsets


def _in_tensors(wave, lanes, addresses, size):
    addresses = addresses[lanes]
    if not len(addresses):
        return lanes, _NOTHING, addresses
    start, data = wave.memory.find(int(addresses.min()), int(addresses.max()) + size)
    return lanes, data, addresses - start


def _in_scratch(wave, offsets, size):
    lanes = wave.active
    if ((offsets < 0) | (offsets + size > wave.scratch_bytes))[lanes].any():
        raise Fault("out of bounds of its scratch memory")
    return lanes, wave.scratch, (offsets + LANE * wave.scratch_bytes)[lanes]


def _global_addressing(vector, scalar, constant):
    read, read_base = _address_source(vector), scalar_source(scalar)
    return lambda wave, size: _in_tensors(
        wave, wave.active, read(wave) + (read_base(wave) + constant), size
    )


def _scratch_addressing(vector, scalar, constant):
    read, read_base = _address_source(vector), scalar_source(scalar)
    return lambda wave, size: _in_scratch(wave, read(wave) + (read_base(wave) + constant), size)


def _buffer_addressing(vector, descriptor, scalar, constant):
    read, read_more = _address_source(vector), scalar_source(scalar)
    at = registers(descriptor).first

    def locate(wave, size):
        low, high, buffer_bytes = wave.s[at : at + 3]
        offsets = _add_offset(read(wave), wave.active, constant)
        if high >> 31:  # swizzled, which is how RDNA 2 reaches scratch memory
            return _in_scratch(wave, offsets + read_more(wave) // LANES, size)
        # Triton masks a lane by giving it an offset beyond the buffer.
        lanes = wave.active & (offsets + size <= buffer_bytes)
        base = low | (high & 0xFFFF) << 32
        return _in_tensors(wave, lanes, offsets + (base + read_more(wave)), size)

    return locate


def _shared_addressing(vector, constant):
    read = _address_source(vector)

    def locate(wave, size):
        lanes = wave.active
        offsets = _add_offset(read(wave), lanes, constant)[lanes]
        if (offsets + size > len(wave.shared)).any():
            raise Fault("out of bounds of its shared memory")
        return lanes, wave.shared, offsets

    return locate


def _loader(instruction, locate):
    """It returns the words that it read, by register and lane. A masked lane gets zeros."""
    size, is_signed = _element_of(instruction)
    dtype, each_byte = np.dtype(f"{'i' if is_signed else 'u'}{min(size, 4)}"), np.arange(size)

    def read(wave):
        lanes, data, offsets = locate(wave, size)
        loaded = np.zeros((LANES, size), np.uint8)
        loaded[lanes] = data[offsets[:, None] + each_byte]
        return loaded.view(dtype).T.astype(U32)

    return read


def _load(instruction, target, *addressings):
    reads = [_loader(instruction, locate) for locate in addressings]
    _, at, count = registers(target)

    def run(wave):
        words, old = np.concatenate([read(wave) for read in reads]), wave.v[at : at + count]
        if "_d16_hi" in instruction.name:
            words = words << 16 | old & 0xFFFF
        elif "_d16" in instruction.name:
            words = words & 0xFFFF | old & 0xFFFF0000
        np.copyto(old, words, where=wave.active)

    return run


def _store(instruction, source, locate):
    (size, _), (_, at, count) = _element_of(instruction), registers(source)
    shift, each_byte = 16 if "_d16_hi" in instruction.name else 0, np.arange(size)

    def run(wave):
        lanes, data, offsets = locate(wave, size)
        values = by_lane(wave.v[at : at + count] >> shift, np.uint8)
        data[offsets[:, None] + each_byte] = values[lanes, :size]

    return run


def buffer_access(instruction):
    data, *address = instruction.operands
    instruction.modifiers.pop("offen", None)  # without it, the vector operand is "off"
    locate = _buffer_addressing(*address, instruction.modifiers.pop("offset", 0))
    return (_load if "load" in instruction.name else _store)(instruction, data, locate)


def flat_access(instruction):
    first, second, scalar = instruction.operands
    addressing = _global_addressing if "global" in instruction.name else _scratch_addressing
    constant = instruction.modifiers.pop("offset", 0)
    if "load" in instruction.name:
        return _load(instruction, first, addressing(second, scalar, constant))
    return _store(instruction, second, addressing(first, scalar, constant))


def shared_access(instruction):
    modifiers, (first, *rest) = instruction.modifiers, instruction.operands
    if found := re.match(r"ds_[a-z]+2(st64)?_", instruction.name):  # at two addresses
        step = _element_of(instruction)[0] * (64 if found[1] else 1)
        constants = [step * modifiers.pop(name, 0) for name in ("offset0", "offset1")]
    else:
        constants = [modifiers.pop("offset", 0)]
    if "load" in instruction.name:
        return _load(instruction, first, *(_shared_addressing(*rest, each) for each in constants))
    stores = [
        _store(instruction, source, _shared_addressing(first, constant))
        for source, constant in zip(rest, constants, strict=True)
    ]
    return lambda wave: [store(wave) for store in stores]


def atomic(instruction):
    """With a fourth operand, the first gets the old value."""
    *target, vector, source, scalar = instruction.operands
    verb, (dtype,) = instruction.verb.removeprefix("atomic_"), instruction.types or [TYPES["u32"]]
    function = _compare_and_swap if verb == "cmpswap" else OPERATIONS[verb]
    locate = _global_addressing(vector, scalar, instruction.modifiers.pop("offset", 0))
    _, at, count = registers(source)

    def run(wave):
        lanes, data, offsets = locate(wave, dtype.itemsize)
        given = by_lane(wave.v[at : at + count], dtype)
        for lane, offset in zip(LANE[lanes], offsets, strict=True):
            cell = data[offset : offset + dtype.itemsize].view(dtype)
            old = cell.copy()
            cell[:] = function(old, *given[lane])
            for _, first, words in map(registers, target):
                wave.v[first : first + words, lane] = old.view(U32)

    return run


def _compare_and_swap(old, new, expected):
    return np.where(old == expected, new, old)


def scalar_load(instruction):
    target, base, *more = instruction.operands
    size, is_signed = _element_of(instruction)
    write, read_base = scalar_target(target), scalar_source(base)
    read_more = scalar_source(more[0] if more else "0")
    constant = instruction.modifiers.pop("offset", 0)

    def run(wave):
        address = read_base(wave) + signed(read_more(wave)) + constant
        # The compiler reads a lone byte or half as the whole aligned word around it.
        wave.memory.find(address, address + (1 if size == 4 and address % 4 == 0 else size))
        write(wave, int.from_bytes(ctypes.string_at(address, size), "little", signed=is_signed))

    return run
