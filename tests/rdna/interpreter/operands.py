"""Turns the text of an operand into a function that reads it from a wave, or writes it."""

import functools
import re
from typing import NamedTuple

import numpy as np

from .state import EXEC, LANES, M0, MASK_32, MASK_64, NULL, TTMP, VCC

U32, U64, F32 = np.dtype("u4"), np.dtype("u8"), np.dtype("f4")
WHOLE = "DWORD"  # the other parts of a register are BYTE_0 to BYTE_3, WORD_0 and WORD_1

_NAMED = {"vcc_lo": VCC, "vcc_hi": VCC + 1, "null": NULL, "m0": M0, "exec_lo": EXEC}
_UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}


class Registers(NamedTuple):
    is_vector: bool
    first: int
    count: int


@functools.cache
def registers(text):
    """None for a constant."""
    if text in _NAMED:
        return Registers(False, _NAMED[text], 1)
    if not (found := re.fullmatch(r"(v|s|ttmp)\[?(\d+):?(\d*)\]?", text)):
        return None
    file, first, last = found[1], int(found[2]), int(found[3] or found[2])
    return Registers(file == "v", first + (TTMP if file == "ttmp" else 0), last - first + 1)


def signed(value, bits=32):
    half = 1 << bits - 1
    return (value + half) % (2 * half) - half


def _constant(text, dtype):
    if text in ("null", "off"):
        return 0
    if "." in text:
        return int(np.array(float(text), f"f{dtype.itemsize}").view(_UNSIGNED[dtype.itemsize]))
    value = signed(int(text, 0)) if dtype == np.int64 else int(text, 0)
    return value & (MASK_64 if dtype.itemsize == 8 else MASK_32)


@functools.cache
def scalar_source(text, dtype=U32):
    """It reads the bits, as a Python integer."""
    if text == "null" or not (place := registers(text)):
        value = _constant(text, dtype)
        return lambda wave: value
    at = place.first
    if place.count == 1:
        return lambda wave: wave.s[at]
    return lambda wave: wave.s[at] | wave.s[at + 1] << 32


@functools.cache
def scalar_target(text):
    _, at, count = registers(text)

    def write(wave, value):
        for index in range(count):
            wave.s[at + index] = value >> 32 * index & MASK_32

    return write


def _bits_source(text, dtype):
    place = registers(text)
    if place and place.is_vector:
        at = place.first
        if place.count == 1:
            return lambda wave: wave.v[at]
        return lambda wave: wave.v[at + 1].astype(U64) << 32 | wave.v[at]
    read, bits = scalar_source(text, dtype), U64 if dtype.itemsize == 8 else U32
    if place:
        return lambda wave: np.full(LANES, read(wave), bits)
    values = np.full(LANES, read(None), bits)
    return lambda wave: values


def _place_of(part):
    """Its lowest bit, and how many it has."""
    size = 8 if part.startswith("BYTE") else 16
    return size * int(part[-1]), size


@functools.cache
def vector_source(text, dtype=U32, part=WHOLE):
    """It reads a value for each lane. The array may be the register itself."""
    is_negated = bool(re.match(r"-(?!\d)|neg\(", text))
    is_absolute, is_extended = "|" in text, "sext(" in text
    read_bits = _bits_source(re.sub(r"^-(?!\d)|\w+\(|[|)]", "", text), dtype)
    bits = _UNSIGNED[dtype.itemsize]
    sign = bits.type(1 << 8 * dtype.itemsize - 1)
    low, size = (0, 0) if part == WHOLE else _place_of(part)

    def read(wave):
        x = read_bits(wave)
        if size:
            x = (x.view(np.int32) if is_extended else x) << 32 - size - low >> 32 - size
        x = x.astype(bits, copy=False)
        if is_absolute:
            x = x & ~sign
        return (x ^ sign if is_negated else x).view(dtype)

    return read


@functools.cache
def vector_target(text, part=WHOLE, keeps_rest=False):
    """It writes the active lanes. A scalar register gets the first lane's value."""
    is_vector, at, count = registers(text)
    if not is_vector:
        write_scalar = scalar_target(text)
        return lambda wave, x: write_scalar(wave, int(x.view(_UNSIGNED[x.itemsize])[0]))
    low, size = (0, 0) if part == WHOLE else _place_of(part)
    ones = (1 << size) - 1 << low

    def write(wave, x):
        x = x.view(_UNSIGNED[x.itemsize])
        if size:
            x = x.astype(U32) << low & ones
            x = x | wave.v[at] & (MASK_32 - ones) if keeps_rest else x
        if count == 1 and wave.s[EXEC] == MASK_32:  # most writes, and far faster
            wave.v[at] = x
            return
        for index in range(count):
            np.copyto(wave.v[at + index], x >> 32 * index, "unsafe", wave.active)

    return write


def by_lane(words, dtype):
    """Several registers as a row of values for each lane."""
    return np.ascontiguousarray(words.T).view(dtype)
