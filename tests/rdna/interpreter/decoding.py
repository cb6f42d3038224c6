"""Turns a line of assembly into a function that executes it on a wave."""

import functools
import re

from . import lanes, matrix, memory, scalar, vector
from .assembly import parse_instruction
from .state import Fault

# The first pattern that matches the start of an instruction's name gives its decoder.
_VECTOR_DECODERS = {
    r"v_cmpx?_": vector.compare,
    r"v_cndmask_": vector.select,
    r"v_(add|sub|subrev)_co_": vector.with_carry,
    r"v_dot(2c?_f32_f16|4c?_i32_i8)$": vector.dot,
    r"v_fma_mix": vector.mixed_fma,
    r"v_pk_": vector.packed,
    r"[sv]_cvt_(hi_)?[fiu]\d+_([fiu]\d+|ubyte\d)$": vector.convert,
    r"v_|s_\w+_f(16|32)$": vector.arithmetic,
}


def _vector_parts(instruction):
    return _decoder_in(_VECTOR_DECODERS, instruction)(instruction)


def _vector(instruction):
    compute, write = _vector_parts(instruction)
    return lambda wave: write(wave, compute(wave))


def _dual(*halves):
    (compute_x, write_x), (compute_y, write_y) = map(_vector_parts, halves)

    def run(wave):
        x, y = compute_x(wave), compute_y(wave)
        write_x(wave, x)
        write_y(wave, y)

    return run


_DECODERS = {
    r"buffer_(load|store)_": memory.buffer_access,
    r"(global|scratch)_(load|store)_": memory.flat_access,
    r"global_atomic_": memory.atomic,
    r"ds_(load|store)": memory.shared_access,
    r"s_load_": memory.scalar_load,
    r"ds_bpermute_": lanes.permute_backward,
    r"ds_swizzle_": lanes.swizzle,
    r"v_permlanex?16_": lanes.permute_rows,
    r"v_readfirstlane_": lanes.read_first_lane,
    r"v_readlane_": lanes.read_lane,
    r"v_writelane_": lanes.write_lane,
    r"v_wmma_[fi]32_16x16x16_": matrix.multiply,
    r"s_cmp_": scalar.compare,
    r"v_|s_cvt_|s_\w+_f(16|32)$": _vector,  # RDNA 4's scalar floats are as the vector ones
    r"s_(mov|add|mul|cmp)k_": scalar.with_short_constant,
    r"s_(add|sub)c_": scalar.with_carry,
    r"s_(lshl|lshr|ashr)_": scalar.shift,
    r"s_\w+_saveexec_b32": scalar.save_exec,
    r"s_bfe_": scalar.bit_field,
    r"s_bitcmp": scalar.compare_bit,
    r"s_bitset[01]_b32": scalar.set_bit,
    r"s_cselect_": scalar.select,
    r"s_sext_": scalar.extend_sign,
    r"s_": scalar.arithmetic,
}


def _decoder_in(table, instruction):
    for pattern, decoder in table.items():
        if re.match(pattern, instruction.name):
            return decoder
    raise KeyError(instruction.name)


@functools.lru_cache(1 << 15)
def decode(line):
    halves = [parse_instruction(each) for each in line.split(" :: ")]
    try:
        run = _dual(*halves) if len(halves) == 2 else _decoder_in(_DECODERS, *halves)(*halves)
    except KeyError:
        raise Fault(f"the interpreter does not know {line.split()[0]}: add it") from None
    if unknown := [name for half in halves for name in half.modifiers]:
        raise Fault(f"the interpreter does not know the modifier {unknown[0]} here: add it")
    return run
