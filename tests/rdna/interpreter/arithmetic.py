"""What vector instructions compute, as functions of arrays with a value for each lane."""

import operator

import numpy as np

from .operands import F32, U32, U64, by_lane
from .state import LANE, LANES

_WIDE = {"f": np.dtype("f8"), "u": U64, "i": np.dtype("i8")}


def wide(x):
    return x.astype(_WIDE[x.dtype.kind])


def fma(a, b, c):
    """The sum is rounded to odd in float64, so that narrowing it rounds only once."""
    product, c = wide(a) * b, wide(c)
    total = product + c
    from_c = total - product
    error = (product - (total - from_c)) + (c - from_c)
    if not error.any():
        return total
    odd = np.nextafter(total, np.copysign(np.inf, error))
    return np.where((abs(error) > 0) & (total.view(U64) & 1 == 0), odd, total)


def saturated(x, dtype):
    limits = np.iinfo(dtype)
    return np.nan_to_num(wide(x)).clip(limits.min, limits.max)


def pack_halves(low, high):
    return low.view(np.uint16) | high.view(np.uint16).astype(U32) << 16


def _larger(a, b):
    """A number wins over NaN, and 0 is larger than -0."""
    if a.dtype.kind != "f":
        return np.maximum(a, b)
    return np.where(a == b, np.where(np.signbit(a), b, a), np.fmax(a, b))


def _smaller(a, b):
    return -_larger(-a, -b) if a.dtype.kind == "f" else np.minimum(a, b)


def _median(a, b, c):
    least = _smaller(_smaller(a, b), c)
    middle = _larger(_smaller(a, b), _smaller(_larger(a, b), c))
    return np.where(np.isnan(a) | np.isnan(b) | np.isnan(c), least, middle)


def _flushed(x):
    return np.where(abs(x) < np.finfo(F32).tiny, x * 0, x) if x.dtype == F32 else x


def _approximation(function):
    """The hardware's take and give no subnormal float32."""
    return lambda x: _flushed(function(wide(_flushed(x))).astype(x.dtype))


def _shift(count, x):
    return count.astype(x.dtype) & 8 * x.itemsize - 1


def _low_24(x):
    return wide(x << 8 >> 8)


def _bit_field(x, low, size):
    size = size & 31
    rest = (32 - size) % 32
    return np.where(size, x >> _shift(low, x) << rest >> rest, 0)


def _permute_bytes(a, b, selectors):
    """0 to 7 select a byte, 8 to 11 the sign of a half, 12 zeros, and any other ones."""
    data = by_lane(np.stack([b, a]), np.uint8)
    signs = (data[:, 1::2] >> 7) * 255
    table = np.concatenate([data, signs, np.tile(np.uint8([0, 255]), (LANES, 1))], 1)
    picks = np.minimum(by_lane(selectors[None], np.uint8), 13)
    return table[LANE[:, None], picks].view(U32)[:, 0]


def is_of_class(x, classes):
    """From bit 1, `classes` has NaN, and then from -infinity to infinity the kinds of number."""
    rank = (x != 0).astype(int) + (abs(x) >= np.finfo(x.dtype).tiny) + np.isinf(x)
    bit = np.where(np.isnan(x), 1, np.where(np.signbit(x), 5 - rank, 6 + rank))
    return classes >> bit & 1 > 0


def _opposite(test):
    return lambda a, b: np.logical_not(test(a, b))


COMPARISONS = {name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")}
COMPARISONS |= {
    "lg": lambda a, b: (a < b) | (a > b),
    "o": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
    "u": lambda a, b: np.isnan(a) | np.isnan(b),
}
COMPARISONS |= {f"n{name}": _opposite(test) for name, test in COMPARISONS.items()}

# By an instruction's verb. The caller narrows the result.
OPERATIONS = {
    # Bits
    "mov": lambda a: a,
    "not": operator.inv,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "xnor": lambda a, b: ~(a ^ b),
    "or3": lambda a, b, c: a | b | c,
    "xor3": lambda a, b, c: a ^ b ^ c,
    "and_or": lambda a, b, c: a & b | c,
    "lshlrev": lambda count, x: x << _shift(count, x),
    "lshrrev": lambda count, x: x >> _shift(count, x),
    "ashrrev": lambda count, x: x >> _shift(count, x),
    "lshl_or": lambda a, count, c: a << (count & 31) | c,
    "alignbit": lambda a, b, count: (wide(a) << 32 | b) >> (count & 31),
    "bfe": _bit_field,
    "bfi": lambda mask, a, b: mask & a | ~mask & b,
    "bfrev": lambda a: sum((a >> bit & 1) << 31 - bit for bit in range(32)),
    "bcnt": lambda a, b: np.bitwise_count(a) + b,
    "mbcnt_lo": lambda a, b: np.bitwise_count(a & (1 << LANE) - 1) + b,
    "perm": _permute_bytes,
    "pack": pack_halves,
    # Integers, and floats too
    "add": operator.add,
    "sub": operator.sub,
    "subrev": lambda a, b: b - a,
    "add3": lambda a, b, c: a + b + c,
    "xad": lambda a, b, c: (a ^ b) + c,
    "lshl_add": lambda a, count, c: (a << (count & 31)) + c,
    "add_lshl": lambda a, b, count: a + b << (count & 31),
    "mul": operator.mul,
    "mul_lo": operator.mul,
    "mul_hi": lambda a, b: wide(a) * wide(b) >> 32,
    "mad": lambda a, b, c: wide(a) * wide(b) + c,
    "mul_24": lambda a, b: _low_24(a) * _low_24(b),
    "mul_hi_24": lambda a, b: _low_24(a) * _low_24(b) >> 32,
    "mad_24": lambda a, b, c: _low_24(a) * _low_24(b) + c,
    "max": _larger,
    "min": _smaller,
    "max3": lambda a, b, c: _larger(_larger(a, b), c),
    "min3": lambda a, b, c: _smaller(_smaller(a, b), c),
    "minmax": lambda a, b, c: _larger(_smaller(a, b), c),
    "maxmin": lambda a, b, c: _smaller(_larger(a, b), c),
    "med3": _median,
    # Floats
    **dict.fromkeys(("fma", "fmac", "fmaak", "fmamk"), fma),
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "rndne": np.rint,
    "ldexp": lambda a, power: np.ldexp(wide(a), power.clip(-999, 999)),
    "frexp_mant": lambda x: np.frexp(x)[0],
    "frexp_exp": lambda x: np.frexp(x)[1],
    "exp": _approximation(np.exp2),
    "log": _approximation(np.log2),
    "sqrt": _approximation(np.sqrt),
    "rcp": _approximation(np.reciprocal),
    "rsq": _approximation(lambda x: 1 / np.sqrt(x)),
    # A division's last step is given both its terms, so the estimates before it do not count.
    "div_scale": lambda a, below, above: a,
    "div_fmas": fma,
    "div_fixup": lambda estimate, below, above: above / below,
}
