"""Byte counts, as people write and read them."""

import math
import numbers
import re
from fractions import Fraction

from .errors import ArgumentTypeError, UsageError

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30
MAX_BYTES = 1 << 60

_UNITS = {"": 1, "b": 1}
for _power, _prefix in enumerate("kmgt", 1):
    _UNITS |= {f"{_prefix}b": 1000**_power, f"{_prefix}ib": 1024**_power, _prefix: 1024**_power}
_NUMBER = r"\s*([-+]?(?:\d{1,30}\.?\d{0,30}|\.\d{1,30}))\s*"
_SIZE = re.compile(rf"{_NUMBER}([a-z]*)\s*", re.IGNORECASE)
_FORMS = 'give a number of bytes, or text such as "12GiB" or "500MB"'


def parse_size(value: object, name: str) -> int:
    """`name` says in an error whose value this was."""
    if isinstance(value, str):
        match = _SIZE.fullmatch(value)
        if not match or match[2].lower() not in _UNITS:
            raise UsageError(f"{name}={value!r} is not a size: {_FORMS}")
        size = Fraction(match[1]) * _UNITS[match[2].lower()]
    elif isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise ArgumentTypeError(f"{name}={value!r} is not a size: {_FORMS}")
    elif isinstance(value, numbers.Integral):
        size = Fraction(int(value))
    elif math.isfinite(value):
        size = Fraction(float(value))
    else:
        raise UsageError(f"{name}={value!r} is not a size: {_FORMS}")

    if size < 0:
        raise UsageError(f"{name}={value!r} is negative: {_FORMS}")
    if 0 < size < 1:
        raise UsageError(f"{name}={value!r} is under a byte, and is not taken as a share: {_FORMS}")
    if size > MAX_BYTES:
        raise UsageError(f"{name}={value!r} is more than any machine has: {_FORMS}")
    return int(size)


def parse_percentage(text: str, name: str) -> Fraction:
    match = re.fullmatch(rf"{_NUMBER}%\s*", text)
    if not match or not 0 < Fraction(match[1]) <= 100:
        raise UsageError(
            f'{name}={text!r} is not a share of the device: give over "0%" and at most "100%", or '
            'a size such as "12GiB"'
        )
    return Fraction(match[1]) / 100


def format_size(size: int) -> str:
    for unit, scale in (("GiB", GIB), ("MiB", MIB), ("KiB", KIB)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size} bytes"


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step


def round_down(size: int, step: int) -> int:
    return size // step * step
