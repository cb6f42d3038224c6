"""Vector arithmetic. Each decoder returns a function that computes, and one that writes the result.

They are apart because both halves of a dual instruction read before either writes.
"""

import numpy as np

from . import lanes
from .arithmetic import COMPARISONS, OPERATIONS, fma, is_of_class, pack_halves, saturated, wide
from .operands import (
    F32,
    U32,
    WHOLE,
    by_lane,
    registers,
    scalar_source,
    scalar_target,
    vector_source,
    vector_target,
)
from .state import EXEC, LANE, lanes_of, mask_of

F16 = np.dtype("f2")


def _sources(instruction, texts, types):
    """With the part of each register that SDWA or `op_sel` selects."""
    modifiers = instruction.modifiers
    is_high = modifiers.get("op_sel", [0] * len(texts))
    return [
        vector_source(text, dtype, modifiers.pop(f"src{at}_sel", "WORD_1" if high else WHOLE))
        for at, (text, dtype, high) in enumerate(zip(texts, types, is_high, strict=False))
    ]


def _target(instruction, dtype):
    """A result of 16 bits leaves the other half of its register alone."""
    modifiers = instruction.modifiers
    half = modifiers.pop("op_sel", [0])[-1]
    part = modifiers.pop("dst_sel", f"WORD_{half}" if dtype.itemsize == 2 else WHOLE)
    keeps_rest = {"UNUSED_PRESERVE": True, "UNUSED_PAD": False}
    unused = modifiers.pop("dst_unused", "UNUSED_PRESERVE")
    return vector_target(instruction.operands[0], part, keeps_rest[unused])


def _clamped(function, dtype):
    if dtype.kind == "f":
        return lambda *values: np.nan_to_num(function(*values)).clip(0, 1)
    return lambda *values: saturated(function(*(x.astype(np.int64) for x in values)), dtype)


def _with_dpp(instruction, read, write):
    """The first source comes from other lanes, and some lanes keep their old value."""
    picks, exists, is_written = lanes.dpp(instruction.modifiers)
    at = registers(instruction.operands[0]).first

    def read_across(wave):
        x = read(wave)[picks]
        return np.where(exists & wave.active[picks], x, x.dtype.type(0))

    def write_some(wave, x):
        before = wave.v[at].copy()
        write(wave, x)
        np.copyto(wave.v[at], before, where=~is_written)

    return read_across, write_some


def _elementwise(instruction, function, texts, types, extra_sources=()):
    dtype = instruction.types[0]
    reads = [*_sources(instruction, texts, types), *extra_sources]
    write = _target(instruction, dtype)
    if "row_mask" in instruction.modifiers:
        reads[0], write = _with_dpp(instruction, reads[0], write)
    if instruction.modifiers.pop("clamp", False):
        function = _clamped(function, dtype)
    return lambda wave: function(*[read(wave) for read in reads]).astype(dtype), write


def _lane_mask_source(text):
    read = scalar_source(text)
    return lambda wave: lanes_of(read(wave))


def arithmetic(instruction):
    verb = instruction.verb + ("_24" if instruction.name.endswith("24") else "")
    function = OPERATIONS[verb]
    result, (target, *texts) = instruction.types[0], instruction.operands
    types = [instruction.types[-1]] * 3
    if verb == "fmac":
        texts.append(target)
    elif verb == "ldexp":
        types[1] = np.dtype(f"i{result.itemsize}")
    elif verb.endswith("rev") and result.itemsize == 8:
        types[0] = U32
    elif verb == "mad":
        types[2] = result
    if verb == "div_scale" or (verb == "mad" and result.itemsize == 8):
        del texts[0]  # a flag that they also write, and that nothing here reads
    return _elementwise(instruction, function, texts, types)


def convert(instruction):
    result, texts = instruction.types[0], instruction.operands[1:]
    if instruction.verb.startswith("cvt_ubyte"):
        shift = 8 * int(instruction.verb[-1])
        return _elementwise(instruction, lambda x: x >> shift & 255, texts, [U32])
    if instruction.verb == "cvt_hi":
        instruction.modifiers["src0_sel"] = "WORD_1"
    function = OPERATIONS["mov"] if result.kind == "f" else lambda x: saturated(x, result)
    return _elementwise(instruction, function, texts, instruction.types[1:])


def select(instruction):
    _, if_clear, if_set, *mask = instruction.operands
    condition = _lane_mask_source(mask[0] if mask else "vcc_lo")

    def choose(a, b, is_set):
        return np.where(is_set, b, a)

    return _elementwise(instruction, choose, [if_clear, if_set], instruction.types * 2, [condition])


def compare(instruction):
    kind, name = instruction.verb.split("_")
    target, *texts = ["exec_lo"] * (kind == "cmpx") + instruction.operands
    (dtype,) = instruction.types
    test, second = (is_of_class, U32) if name == "class" else (COMPARISONS[name], dtype)
    read_a, read_b = _sources(instruction, texts, [dtype, second])

    def compute(wave):
        return mask_of(test(read_a(wave), read_b(wave))) & wave.s[EXEC]

    return compute, scalar_target(target)


def with_carry(instruction):
    target, carry_out, a, b, *carry_in = instruction.operands
    verb = instruction.verb.partition("_")[0]
    function, sign = OPERATIONS[verb], 1 if verb == "add" else -1
    read_a, read_b = _sources(instruction, [a, b], [U32, U32])
    read_carry = scalar_source(carry_in[0] if carry_in else "0")
    write_sum, write_carry = vector_target(target), scalar_target(carry_out)

    def compute(wave):
        total = function(read_a(wave).astype(np.int64), read_b(wave))
        return total + sign * (read_carry(wave) >> LANE & 1)

    def write(wave, total):
        write_sum(wave, total.astype(U32))
        write_carry(wave, mask_of(total >> 32 != 0) & wave.s[EXEC])

    return compute, write


def dot(instruction):
    """With no third source, it adds to its target."""
    total, factor = instruction.types
    target, *texts = instruction.operands

    def add_products(a, b, c):
        return (wide(by_lane(a[None], factor)) * by_lane(b[None], factor)).sum(1) + c

    return _elementwise(instruction, add_products, [*texts, target][:3], [U32, U32, total])


def mixed_fma(instruction):
    """`op_sel_hi` says which sources are float16, and `op_sel` which half each of those is."""
    modifiers = instruction.modifiers
    types = [F16 if is_half else F32 for is_half in modifiers.pop("op_sel_hi", [0] * 3)]
    modifiers["op_sel"] = [*modifiers.get("op_sel", [0] * 3), int("mixhi" in instruction.name)]
    return _elementwise(instruction, fma, instruction.operands[1:], types)


def packed(instruction):
    function, (dtype,) = OPERATIONS[instruction.verb.removeprefix("pk_")], instruction.types
    (target, *texts), modifiers = instruction.operands, instruction.modifiers

    def half(picks, negations):
        reads = [
            vector_source(f"neg({text})" if is_negated else text, dtype, f"WORD_{pick}")
            for text, pick, is_negated in zip(texts, picks, negations, strict=False)
        ]
        return lambda wave: function(*[read(wave) for read in reads]).astype(dtype)

    low = half(modifiers.pop("op_sel", [0] * 3), modifiers.pop("neg_lo", [0] * 3))
    high = half(modifiers.pop("op_sel_hi", [1] * 3), modifiers.pop("neg_hi", [0] * 3))
    return lambda wave: pack_halves(low(wave), high(wave)), vector_target(target)
