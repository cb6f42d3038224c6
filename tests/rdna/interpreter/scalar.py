"""Scalar arithmetic, on Python's integers. Each decoder returns a function of a wave."""

import operator

from .arithmetic import COMPARISONS
from .operands import U32, U64, scalar_source, scalar_target, signed, vector_source
from .state import EXEC, MASK_32


def _is_not_zero(result, values, dtype):
    return result % (1 << 8 * dtype.itemsize) != 0


def _overflows(result, values, dtype):
    return result != (signed(result) if dtype.kind == "i" else result & MASK_32)


def _add_shifted(count):
    return lambda a, b: (a << count) + b


# By an instruction's verb: what it computes, and what it sets SCC to, if anything.
_OPERATIONS = {
    "mov": (lambda a: a, None),
    "not": (operator.inv, _is_not_zero),
    "and": (operator.and_, _is_not_zero),
    "or": (operator.or_, _is_not_zero),
    "xor": (operator.xor, _is_not_zero),
    "andn2": (lambda a, b: a & ~b, _is_not_zero),
    "orn2": (lambda a, b: a | ~b, _is_not_zero),
    "nand": (lambda a, b: ~(a & b), _is_not_zero),
    "nor": (lambda a, b: ~(a | b), _is_not_zero),
    "xnor": (lambda a, b: ~(a ^ b), _is_not_zero),
    "abs": (abs, _is_not_zero),
    "add": (operator.add, _overflows),
    "sub": (operator.sub, _overflows),
    "add_nc": (operator.add, None),
    "sub_nc": (operator.sub, None),
    **{f"lshl{count}_add": (_add_shifted(count), _overflows) for count in range(1, 5)},
    "mul": (operator.mul, None),
    "mul_hi": (lambda a, b: a * b >> 32, None),
    "min": (min, lambda result, values, dtype: values[0] < values[1]),
    "max": (max, lambda result, values, dtype: values[0] > values[1]),
    "bcnt1": (lambda a: (a & MASK_32).bit_count(), _is_not_zero),
    "ctz": (lambda a: (a & -a).bit_length() - 1, None),
    "brev": (lambda a: int(f"{a:032b}"[::-1], 2), None),
    "pack_ll": (lambda a, b: a & 0xFFFF | b << 16, None),
    "pack_lh": (lambda a, b: a & 0xFFFF | b >> 16 << 16, None),
    "pack_hl": (lambda a, b: a >> 16 | b << 16, None),
    "pack_hh": (lambda a, b: a >> 16 | b >> 16 << 16, None),
}


def _source(text, dtype):
    read, bits = scalar_source(text, U64 if dtype.itemsize == 8 else U32), 8 * dtype.itemsize
    return (lambda wave: signed(read(wave), bits)) if dtype.kind == "i" else read


def _read_scc(wave):
    return wave.scc


def _computing(instruction, function, condition, extra_sources=()):
    dtype, (target, *texts) = instruction.types[0], instruction.operands
    reads = [*(_source(text, dtype) for text in texts), *extra_sources]
    write = scalar_target(target)

    def run(wave):
        values = [read(wave) for read in reads]
        result = function(*values)
        if condition:
            wave.scc = condition(result, values, dtype)
        write(wave, result)

    return run


def _testing(test, read_a, read_b):
    def run(wave):
        wave.scc = bool(test(read_a(wave), read_b(wave)))

    return run


def arithmetic(instruction):
    return _computing(instruction, *_OPERATIONS[instruction.verb])


def with_carry(instruction):
    function, condition = _OPERATIONS[instruction.verb.removesuffix("c")]

    def carrying(a, b, carry):
        return function(a, b + carry)

    return _computing(instruction, carrying, condition, [_read_scc])


def select(instruction):
    return _computing(instruction, lambda a, b, scc: a if scc else b, None, [_read_scc])


def shift(instruction):
    function = operator.lshift if instruction.verb == "lshl" else operator.rshift
    bits = 8 * instruction.types[0].itemsize
    return _computing(instruction, lambda a, count: function(a, count % bits), _is_not_zero)


def extend_sign(instruction):
    bits = 8 * instruction.types[1].itemsize
    return _computing(instruction, lambda a: signed(a, bits), None)


def bit_field(instruction):
    (dtype,) = instruction.types

    def extract(a, field):
        low, size = field % (8 * dtype.itemsize), field >> 16 & 127
        bits = a >> low & (1 << size) - 1
        return signed(bits, size) if dtype.kind == "i" and size else bits

    return _computing(instruction, extract, _is_not_zero)


def set_bit(instruction):
    value, read_old = int(instruction.verb[-1]), scalar_source(instruction.operands[0])

    def change(bit, old):
        return old & ~(1 << bit % 32) | value << bit % 32

    return _computing(instruction, change, None, [read_old])


def save_exec(instruction):
    function, _ = _OPERATIONS[instruction.verb.removesuffix("_saveexec")]
    write, read = scalar_target(instruction.operands[0]), scalar_source(instruction.operands[1])

    def run(wave):
        before = wave.s[EXEC]
        wave.s[EXEC] = function(read(wave), before) & MASK_32
        wave.scc = wave.s[EXEC] != 0
        write(wave, before)

    return run


def compare(instruction):
    test, (dtype,) = COMPARISONS[instruction.verb.removeprefix("cmp_")], instruction.types
    source = vector_source if dtype.kind == "f" else _source
    reads = [source(text, dtype) for text in instruction.operands]
    return _testing((lambda a, b: test(a, b)[0]) if dtype.kind == "f" else test, *reads)


def compare_bit(instruction):
    wanted, bits = int(instruction.verb[-1]), 8 * instruction.types[0].itemsize
    reads = map(scalar_source, instruction.operands)
    return _testing(lambda a, bit: a >> bit % bits & 1 == wanted, *reads)


def with_short_constant(instruction):
    """As the usual form of the instruction, such as `s_add_i32 s0, s0, 1` for `s_addk_i32`."""
    register, text = instruction.operands
    value = signed(int(text, 0), 16) if instruction.types[0].kind == "i" else int(text, 0)
    repeats = 2 if instruction.verb in ("addk", "mulk") else 1
    usual = instruction._replace(
        name=instruction.name.replace("k_", "_"), operands=[*[register] * repeats, str(value)]
    )
    return compare(usual) if usual.verb.startswith("cmp") else arithmetic(usual)
